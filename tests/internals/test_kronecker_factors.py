"""The stored Kronecker factors against dense matrices."""

import pytest
import torch

import rgpr
from rgpr.bases.laplace import all_layers, factors
from tests import dense
from tests.bases.test_kronecker import BODIES, problem


def stored_curvature(model):
    """The dense matrix that the stored factors stand for, and its parameters' names."""
    blocks, names = [], []
    for name, part in model.predictor.posterior.factors.items():
        g = part.output_basis @ part.output_values.diag_embed() @ part.output_basis.mT
        a = part.input_basis @ part.input_values.diag_embed() @ part.input_basis.mT
        blocks += [*map(torch.kron, g, a), *(g if part.has_bias else [])]
        names += [n for n, _ in model.network.get_submodule(name).named_parameters(name)]
    return torch.block_diag(*blocks), names


@pytest.mark.parametrize("chunk", [2**21, 1])
@pytest.mark.parametrize("body", BODIES)
def test_linearised_variance_matches_a_dense_jacobian(body, chunk, monkeypatch):
    monkeypatch.setattr(factors, "_AT_ONCE", chunk)
    monkeypatch.setattr(all_layers, "_GRADIENTS_AT_ONCE", chunk)
    net, (x, y) = problem(body)
    model = rgpr.KroneckerLaplace(net, prior_precision=30.0).fit((x, y))
    curvature, names = stored_curvature(model)
    assert names == [name for name, _ in net.named_parameters()]
    covariance = dense.covariance(net, names, curvature, 30.0, x[:5])
    prediction = rgpr.RGPR(model, variance=0.0).fit(x).predict(x[:5])
    torch.testing.assert_close(prediction.variance, covariance.diagonal(dim1=1, dim2=2))
    torch.testing.assert_close(prediction.probs, dense.probit(net(x[:5]), covariance))


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_for_one_example_the_factors_are_the_ggn_of_each_layer(likelihood, outputs):
    net, (x, y) = problem("linear", likelihood, outputs, rows=1)
    model = rgpr.KroneckerLaplace(net, likelihood, 1e4, curvature="ggn").fit((x, y * 0))
    curvature, names = stored_curvature(model)
    expected = torch.block_diag(*(dense.ggn(net, [name], x, model.noise_std) for name in names))
    torch.testing.assert_close(curvature, expected)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_tuning_scores_each_prior_as_predict_would(likelihood):
    net, (x, y) = problem("conv", likelihood)
    model = rgpr.KroneckerLaplace(net, likelihood, 30.0).fit((x, y))
    for prior, cached in zip(
        [5.0, 50.0],
        model._under_priors(lambda: model.examples((x, y)))(model.predictor, [5.0, 50.0]),
        strict=True,
    ):
        model.prior_precision = prior
        p = model.predict(x)
        if likelihood == "classification":
            expected = rgpr.metrics.nll(p.probs, y)
        else:
            normal = torch.distributions.Normal(p.mean, (p.variance + p.noise_std**2).sqrt())
            expected = -normal.log_prob(y).sum(dim=1).mean().item()
        assert cached.nll().item() == pytest.approx(expected)
