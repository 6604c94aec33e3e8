import laplace
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from tests import cases, dense

PROBLEMS = [("classification", 3), ("classification", 1), ("regression", 1), ("regression", 3)]


def problem(likelihood, outputs, bias=True):
    net = cases.network(likelihood, outputs, dtype=torch.float64)
    if not bias:
        net[-1].bias = None
    names = [f"6.{name}" for name, _ in net[-1].named_parameters()]
    return net, names, cases.data(likelihood, outputs=outputs, dtype=torch.float64)


def dense_curvature(model, net, names, x):
    exact = dense.ggn(net, names, x, model.noise_std)
    if model.structure != "kron":
        return exact if model.structure == "full" else exact.diag().diag()
    g, features = dense.hessian(net(x), model.noise_std).sum(dim=0), net[:-1](x).detach()
    blocks = torch.kron(g.contiguous(), features.T @ features / len(x)), g
    return torch.block_diag(*blocks[: len(names)])


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("structure", ["kron", "full", "diag"])
@pytest.mark.parametrize(("likelihood", "outputs"), PROBLEMS)
def test_variance_matches_a_dense_ggn(likelihood, outputs, structure, bias):
    net, names, (x, y) = problem(likelihood, outputs, bias)
    model = rgpr.LastLayerLaplace(net, likelihood, 0.7, structure).fit((x, y))
    new = 3 * torch.randn(8, 4).double()
    covariance = dense.covariance(net, names, dense_curvature(model, net, names, x), 0.7, new)
    prediction = model.predict(new)
    torch.testing.assert_close(prediction.variance, covariance.diagonal(dim1=1, dim2=2))
    if likelihood == "classification":
        torch.testing.assert_close(prediction.probs, dense.probit(net(new), covariance))
    else:
        torch.testing.assert_close(prediction.noise_std, (net(x) - y).square().mean(0).sqrt())


@pytest.mark.parametrize("structure", ["kron", "full", "diag"])
@pytest.mark.parametrize(("likelihood", "outputs"), [("classification", 3), ("regression", 1)])
def test_variance_matches_laplace_torch(likelihood, outputs, structure):
    net, _, (x, y) = problem(likelihood, outputs)
    ours = rgpr.LastLayerLaplace(net, likelihood, 0.7, structure).fit((x, y))
    noise = 1.0 if ours.noise_std is None else ours.noise_std.item()
    theirs = laplace.Laplace(
        net, likelihood, "last_layer", structure, prior_precision=0.7, sigma_noise=noise
    )
    theirs.fit(DataLoader(TensorDataset(x, y), 32))
    expected = theirs._glm_predictive_distribution(x)[1].diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(ours.predict(x).variance, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("structure", ["kron", "full", "diag"])
@pytest.mark.parametrize(("likelihood", "outputs"), PROBLEMS)
def test_the_evidence_prior_maximises_the_marginal_likelihood(likelihood, outputs, structure):
    net, names, (x, y) = problem(likelihood, outputs)
    model = rgpr.LastLayerLaplace(net, likelihood, "evidence", structure).fit((x, y))
    curvature = dense_curvature(model, net, names, x)
    spread = y.std(dim=0) if likelihood == "regression" else torch.ones(outputs).double()
    relative = spread / spread.log().mean().exp()  # each output's weights are in its own unit
    units = torch.cat([relative.repeat_interleave(net[-1].in_features), relative])
    curvature = curvature * units.outer(units)
    norm = (nn.utils.parameters_to_vector(net[-1].parameters()) / units).square().sum()

    def evidence(prior):
        return -(curvature / prior + torch.eye(len(curvature))).logdet() - prior * norm

    best = model.prior_precision
    assert evidence(best) > max(evidence(1.01 * best), evidence(best / 1.01))


def test_tuning_picks_the_prior_with_the_best_validation_nll():
    x, y = cases.data(seed=1, rows=200)
    y[:15] = 0  # makes the network overconfident, so that the best prior is a finite one
    model = cases.fitted("kron").tune((x, y))
    chosen, losses = model.prior_precision, []
    for factor in (1, 10**-0.5, 10**0.5, 1e-2, 1e4):
        model.prior_precision = factor * chosen
        losses.append(rgpr.metrics.nll(model.predict(x).probs, y))
    assert losses[0] < min(losses[1:])


def test_a_full_matrix_that_is_too_large_is_refused_at_once():
    with pytest.raises(ValueError, match=r"513,000 would need about 8,421.4 GB.*'kron'"):
        rgpr.LastLayerLaplace(nn.Linear(512, 1000), structure="full")
    hidden = rgpr.LastLayerLaplace(
        nn.Sequential(nn.Linear(4, 100), nn.Linear(100, 100)), structure="full"
    )
    with pytest.raises(ValueError, match="limited to 8,192"):
        hidden.fit(cases.data())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": "kronecker"}, "Did you mean 'kron'"),
        ({"likelihood": "regresion"}, "Did you mean 'regression'"),
        ({"prior_precision": 0}, "positive"),
        ({"prior_precision": float("nan")}, "finite"),
    ],
)
def test_bad_options_are_refused_when_the_model_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        rgpr.LastLayerLaplace(cases.network(), **options)
