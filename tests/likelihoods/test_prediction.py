import dataclasses
import math

import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit
from scipy.stats import norm

import rgpr
from rgpr import Gaussian, Samples
from tests import cases, dense


def probit(outputs, residual, **options):
    """The probabilities of a base method with these outputs, to which RGPR adds `residual`."""

    class Given(rgpr.BaseMethod):
        def outputs(self, x, samples, seed):
            return outputs

    base = Given(torch.nn.Linear(1, outputs.mean.shape[1]).double())
    x = residual.double()[:, None] ** (1 / 3)
    model = rgpr.RGPR(base, ["input"], variance=3.0, taps="raw").fit(x)
    return model.predict(x, batch_size=len(x), **options).probs


def monte_carlo(outputs, residual, samples):
    return probit(outputs, residual, link="mc", samples=samples)


def gaussians():
    mean, spectrum = torch.randn(5, 4).double(), 3 * torch.rand(5, 4).double()
    basis = torch.linalg.qr(torch.randn(4, 4).double())[0]
    full = basis @ spectrum.diag_embed() @ basis.T
    return [
        (Gaussian(mean, spectrum), spectrum.diag_embed()),
        (Gaussian(mean, full), full),
        (Gaussian(mean, spectrum, basis=basis), full),
    ]


def test_every_form_of_covariance_gives_the_projected_probit():
    residual = torch.rand(5).double()
    for gaussian, covariance in gaussians():
        expected = dense.probit(gaussian.mean, covariance, residual[:, None])
        torch.testing.assert_close(probit(gaussian, residual), expected)
        torch.testing.assert_close(gaussian.variance, covariance.diagonal(dim1=1, dim2=2))


def test_a_shift_common_to_all_logits_changes_nothing():
    gaussian, covariance = gaussians()[1]
    shifted = Gaussian(gaussian.mean + 30, covariance + 100)
    torch.testing.assert_close(probit(shifted, torch.ones(5)), probit(gaussian, torch.ones(5)))


def test_monte_carlo_draws_from_the_full_covariance_plus_the_residual():
    for gaussian, covariance in gaussians():
        normal = torch.distributions.MultivariateNormal(
            gaussian.mean, covariance + 2 * torch.eye(4)
        )
        expected = normal.sample((100_000,)).softmax(dim=-1).mean(dim=0)
        actual = monte_carlo(gaussian, torch.full((5,), 2.0), 100_000)
        torch.testing.assert_close(actual, expected, atol=0.008, rtol=0)


def test_a_single_logit_approximates_the_integral_of_the_sigmoid():
    exact = quad(lambda f: expit(f) * norm.pdf(f, 1.5, 2), -30, 30)[0]
    gaussian, residual = Gaussian(torch.tensor([[1.5]]), torch.tensor([[1.0]])), torch.tensor([3.0])
    expected = pytest.approx([1 - exact, exact], abs=0.006)
    assert probit(gaussian, residual)[0].tolist() == expected
    assert monte_carlo(gaussian, residual, 100_000)[0].tolist() == expected


def test_samples_average_their_shrunken_softmaxes():
    values, residual = torch.randn(3, 5, 4).double(), torch.rand(5).double()
    shrunk = values / (1 + math.pi / 8 * residual[:, None]).sqrt()
    torch.testing.assert_close(probit(Samples(values), residual), shrunk.softmax(-1).mean(0))
    equally_weighted = monte_carlo(Samples(values), 0 * residual, 4)
    torch.testing.assert_close(equally_weighted, values.softmax(-1).mean(0))


@pytest.mark.parametrize(("samples", "floor"), [(10, 0.275), (100, 0.151)])
def test_algorithm_1_stalls_at_the_floor_of_one_hot_draws(samples, floor):
    far = Gaussian(torch.zeros(2000, 10)), torch.full((2000,), 1e12)
    confidence = monte_carlo(*far, samples).amax(dim=1).mean().item()
    assert confidence == pytest.approx(floor, abs=0.005)


def test_a_prediction_is_frozen_and_says_what_it_lacks():
    x = cases.data()[0]
    classes = cases.fitted("kron").predict(x)
    numbers = cases.fitted("kron", likelihood="regression").predict(x)
    torch.testing.assert_close(
        classes.entropy, torch.distributions.Categorical(classes.probs).entropy()
    )
    torch.testing.assert_close(numbers.std**2, numbers.variance)
    with pytest.raises(dataclasses.FrozenInstanceError):
        classes.mean = None
    with pytest.raises(AttributeError, match="for regression"):
        _ = classes.std
    with pytest.raises(AttributeError, match="no probabilities"):
        _ = numbers.confidence


ASKED = {
    "labels": lambda p: p.labels,
    "probs": lambda p: p.probs,
    "std": lambda p: p.std,
    "reason": lambda p: p.reason,
    "p_value": lambda p: p.p_value,
    "drift": lambda p: p.drift,
    "sets(level)": lambda p: p.sets(0.8),
    "interval(level)": lambda p: p.interval(0.8),
    "accept(max_error)": lambda p: p.accept(0.5),
}


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_a_repr_offers_just_what_a_prediction_can_give(likelihood):
    def works(ask, prediction):
        try:
            ask(prediction)
        except (AttributeError, RuntimeError):
            return False
        return True

    net = cases.network(likelihood)
    train, validation = (cases.data(likelihood, seed=seed) for seed in range(2))
    base = rgpr.LastLayerLaplace(net, likelihood)
    assert "needs fit(train)" in repr(base)
    models = [base.fit(train), rgpr.RGPR(base).fit(train).calibrate(validation)]
    models += [rgpr.fit(net, train, held, likelihood) for held in (validation, validation[0])]
    for model in models:
        prediction = model.predict(validation[0][:7])
        first, described = repr(prediction).split("\n", 1)
        assert first == "Prediction for 7 rows"
        assert repr(model).endswith(described)
        offered = described.partition("has:")[2].replace(",", " ").split()
        assert {name for name in ASKED if name in offered} == {
            name for name, ask in ASKED.items() if works(ask, prediction)
        }
