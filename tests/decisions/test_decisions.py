"""P-values, label sets and intervals hold their levels; and the rest of a prediction."""

import math
import pickle

import pytest
import torch
from scipy import integrate, stats
from torch import nn

import rgpr
from tests import cases


@pytest.mark.parametrize("kind", ["classification", "regression"])
def test_over_all_choices_of_the_new_row_the_levels_are_exact(kind):
    model, (x, y) = cases.extended("kron", None, kind, taps="radial"), cases.data(kind, 40, seed=1)
    covered, p_values = [], []
    for new in range(40):
        others = torch.arange(40) != new
        found = model.calibrate((x[others], y[others])).predict(x[new : new + 1])
        p_values.append(found.p_value.item())
        if kind == "classification":
            covered.append(found.sets(0.9)[0, y[new]])
        else:
            lower, upper = found.interval(0.9)
            covered.append((lower[0] <= y[new]) & (y[new] <= upper[0]))
    assert (torch.stack(covered).sum(dim=0) == 36).all()
    assert sorted(p_values) == pytest.approx([rank / 40 for rank in range(1, 41)])


@pytest.mark.parametrize(("name", "kind"), cases.EVERY)
def test_every_base_can_be_calibrated_and_keeps_that_when_saved(name, kind, tmp_path):
    model = cases.fitted(name, None, kind).calibrate(cases.data(kind, 1000, seed=1))
    model.save(tmp_path / "model")
    x, y = cases.data(kind, 1000, seed=2)
    found = rgpr.load(tmp_path / "model", cases.networks(name, None, kind)).predict(x)
    if kind == "classification":
        right = found.sets(0.9).gather(1, y[:, None])
    else:
        lower, upper = found.interval(0.9)
        right = (lower <= y) & (y <= upper)
    assert right.double().mean() == pytest.approx(0.9, abs=0.04)
    with pytest.raises(AttributeError, match="no p-values.*RGPR"):
        _ = found.p_value
    assert found.mutual_information.min() >= 0


def test_ties_count_in_a_rows_favour_and_a_set_may_be_empty():
    x = torch.tensor([[2.0, 0, 0]]).repeat(30, 1)
    model = rgpr.RGPR(rgpr.PointEstimate(nn.Identity()), ["input"], 0.0).fit(torch.randn(9, 3))
    model.calibrate((x, torch.zeros(30).long()))
    found = model.predict(torch.tensor([[2.0, 0, 0], [0, 1.0, 0]]))
    assert found.p_value.tolist() == [1, 1 / 31]
    assert found.sets(0.9).tolist() == [[True, False, False], [False] * 3]
    assert found.sets(0.9, allow_empty=False)[1].tolist() == [False, True, False]
    assert model.module()(x[:1])["p_value"].item() == 1


def test_a_level_that_cannot_be_held_is_refused():
    model, x = cases.fitted("kron"), cases.data()[0]
    with pytest.raises(RuntimeError, match=r"calibrate\(held_out\)"):
        model.predict(x).sets()
    found = model.calibrate(cases.data(rows=18, seed=1)).predict(x)
    with pytest.raises(ValueError, match="0.95 needs at least 19 held-out rows.*on 18"):
        found.sets(0.95)
    with pytest.raises(ValueError, match="such as 0.9, not 90"):
        found.sets(90)
    with pytest.raises(AttributeError, match="for regression"):
        found.interval()
    assert model.calibrate(cases.data(rows=19, seed=1)).predict(x).sets(0.95).shape == (96, 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.tune(cases.data(seed=2)),
        lambda model: model.fit(cases.data(seed=2)),
        lambda model: model.base.tune(cases.data(seed=2)),
        lambda model: setattr(model, "variance", 3.0),
        lambda model: setattr(model.base, "prior_precision", 3.0),
        lambda model: setattr(model.base, "temperature", 3.0),
    ],
)
def test_any_change_undoes_the_calibration(change, tmp_path):
    model, x = cases.extended("kron").calibrate(cases.data(seed=1)), cases.data()[0]
    change(model)
    with pytest.raises(AttributeError, match="has changed since it was calibrated"):
        _ = model.predict(x).p_value
    model.save(tmp_path / "model")
    assert not hasattr(rgpr.load(tmp_path / "model", cases.network()).predict(x), "p_value")
    assert "p_value" not in model.module()(x)


def test_a_prediction_has_rows_and_each_tap_its_part():
    model = cases.extended("kron", taps="whitened").calibrate(cases.data(seed=1))
    found = model.predict(cases.data()[0], batch_size=40)
    assert (len(found), len(found[7]), len(found[:0]), len([*found[:3]])) == (96, 1, 0, 3)
    torch.testing.assert_close(sum(found.by_tap.values()), found.residual_variance)
    assert list(found.by_tap) == model.layers
    for rows in (slice(50, 60), [90, 3], found.labels == 1):
        part = pickle.loads(pickle.dumps(found[rows]))[1:]  # noqa: S301
        torch.testing.assert_close(part.mutual_information, found.mutual_information[rows][1:])
        for name in ("probs", "labels", "novelty", "p_value"):
            assert getattr(part, name).equal(getattr(found, name)[rows][1:])
        assert part.by_tap["input"].equal(found.by_tap["input"][rows][1:])


class Given(rgpr.BaseMethod):
    def outputs(self, x, samples, seed):
        return self.make(self.forward(x))


def given(make, likelihood="classification"):
    model = Given(nn.Identity(), likelihood)
    model.make = make
    return model


def test_mutual_information_agrees_with_quadrature_and_ignores_a_common_shift():
    def entropy(p):
        return stats.entropy([p, 1 - p])

    def expected(f):  # over the logits' difference, N(1, 4)
        return integrate.quad(
            lambda d: f(1 / (1 + math.exp(-d))) * stats.norm.pdf(d, 1, 2), -20, 20
        )[0]

    covariance, x = 2 * torch.eye(2) + 50, torch.tensor([[1.0, 0.0]]).repeat(20, 1)
    found = given(lambda mean: rgpr.Gaussian(mean, covariance.expand(len(mean), 2, 2))).predict(x)
    right = entropy(expected(lambda p: p)) - expected(entropy)
    assert found.mutual_information.mean() == pytest.approx(right, rel=0.03)
    found = given(lambda mean: rgpr.Samples(torch.stack([mean, -mean]))).predict(x)
    assert found.mutual_information[0] == pytest.approx(math.log(2) - entropy(1 / (1 + math.e)))


def test_a_regressions_mutual_information_sees_the_correlations():
    covariance, x = torch.tensor([[3.0, 3.0], [3.0, 3.0]]), torch.zeros(2, 2)
    model = given(
        lambda mean: rgpr.Gaussian(mean, covariance.expand(len(mean), 2, 2)), "regression"
    )
    found = model.fit((x, torch.tensor([[1.0, 1], [-1, -1]]))).predict(x)  # a noise of 1
    assert found.mutual_information[0] == pytest.approx(math.log(1 + 6) / 2)


def test_rounding_breaks_no_tie_where_inputs_take_few_values():
    x = cases.data(rows=6, seed=1)[0].repeat(100, 1)
    data = x, torch.arange(600) % 3
    data[1][::7] = 0
    model = rgpr.fit(cases.network(), cases.data(rows=300), data)
    for p_value in (model.predict(x).p_value, model.module()(x)["p_value"]):
        assert p_value.min() > 0.1  # the strangest of six values is a sixth of the inliers
