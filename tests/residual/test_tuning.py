import pytest
import torch

import rgpr
from rgpr_lab.data import outliers as experiments
from tests import cases

VALIDATION = cases.data(seed=1, rows=200)
OUTLIERS = 2.5 * torch.randn(200, 4, generator=torch.Generator().manual_seed(2))


def nll(model, data=VALIDATION):
    prediction = model.predict(data[0])
    if model.likelihood == "classification":
        return rgpr.metrics.nll(prediction.probs, data[1])
    std = (prediction.variance + prediction.noise_std**2).sqrt()
    return -torch.distributions.Normal(prediction.mean, std).log_prob(data[1]).sum(1).mean().item()


def assert_no_nearby_variances_are_better(model, loss):
    best, found = loss(), torch.tensor(model.variance)
    for factor in torch.cat(
        [1 + 0.5 * torch.eye(3), 1 - 0.3 * torch.eye(3), torch.full((1, 3), 50)]
    ):
        model.variance = found * factor
        assert best <= loss() + 1e-5


@pytest.mark.parametrize("name", ["kron", "ensemble"])
@pytest.mark.parametrize(("objective", "weight"), [(None, None), ("entropy", 0.75), ("ood", None)])
def test_tuning_minimises_the_objective_as_predict_measures_it(name, objective, weight):
    model = cases.extended(name)
    before = model.base.predict(OUTLIERS)

    def loss():
        far = model.predict(OUTLIERS)
        if objective == "ood":
            return nll(model) - 0.5 * far.probs.log().mean()
        return model.predict(VALIDATION[0]).entropy.mean() - (weight or 1) * far.entropy.mean()

    start = loss()
    model.tune(VALIDATION, OUTLIERS, objective, trade_off=weight, nll_tolerance=None)
    assert loss() < start - 0.01
    assert_no_nearby_variances_are_better(model, loss)
    cases.assert_same(model.base.predict(OUTLIERS), before)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_the_nll_objective_mends_overconfidence(likelihood):
    x, y = cases.data(likelihood, seed=1, rows=200)
    y[:70] = 0
    model = cases.extended("point", None, likelihood)
    model.tune((x, y), objective="nll" if likelihood == "classification" else None)
    assert nll(model, (x, y)) < nll(model.base, (x, y)) - 0.05
    assert_no_nearby_variances_are_better(model, lambda: nll(model, (x, y)))


def test_the_guard_shrinks_all_variances_by_one_factor_to_the_tolerance():
    free = cases.extended("kron").tune(VALIDATION, OUTLIERS, nll_tolerance=None)
    guarded = cases.extended("kron").tune(VALIDATION, OUTLIERS)
    assert nll(free) > nll(free.base) + 0.02
    assert 0.0099 < nll(guarded) - nll(guarded.base) <= 0.01
    ratios = torch.tensor(guarded.variance) / torch.tensor(free.variance)
    torch.testing.assert_close(ratios, ratios[:1].expand(3))


def test_tuning_never_switches_the_residual_off():
    model = cases.extended("kron").tune(VALIDATION, objective="nll")
    assert model.predict(1e15 * OUTLIERS).confidence.max() < 1 / 3 + 1e-3


def test_each_row_passes_through_the_network_once():
    model, rows = cases.extended("kron"), []
    model.base.network.register_forward_hook(lambda _, args, out: rows.append(len(out)))
    model.tune(VALIDATION)
    assert sum(rows) == 2 * 200


def synthetic_outliers(x, seed=0):
    """Those that `tune` shows a base method after the validation rows."""

    class Noting(rgpr.BaseMethod):
        def outputs(self, x, samples, seed):
            shown.append(x)
            return rgpr.Gaussian(self.forward(x), torch.ones(len(x), 2))

    shown, network = [], torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(x[0].numel(), 2))
    rgpr.RGPR(Noting(network)).fit(x).tune((x, network(x).argmax(dim=1)), seed=seed)
    return torch.cat(shown)[-len(x) :]


def test_the_experiments_noise_set_is_that_of_tuning():
    x = torch.rand(150, 3, 8, 9)
    torch.testing.assert_close(experiments.noise(x, 4), synthetic_outliers(x, seed=4))


@pytest.mark.parametrize("shape", [(5,), (2, 9), (3, 12, 10)])
def test_default_outliers_stay_within_the_inputs_range(shape):
    offsets = 100 * torch.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    x = torch.randn(50, *shape) + offsets
    outliers = synthetic_outliers(x)
    assert outliers.shape == x.shape
    for channel in range(shape[0]):
        assert x[:, channel].min() <= outliers[:, channel].min()
        assert outliers[:, channel].max() <= x[:, channel].max()
    assert torch.equal(outliers, synthetic_outliers(x))
    assert not torch.equal(outliers, synthetic_outliers(x, seed=1))


def test_noise_images_lose_the_layout_and_are_smooth():
    x = torch.zeros(200, 1, 20, 20)
    x[..., :10] = 1  # bright on the left
    noise = synthetic_outliers(x)
    assert (noise[..., :10].mean() - noise[..., 10:].mean()).abs() < 0.03
    neighbours = torch.stack([noise[..., 1:].flatten(), noise[..., :-1].flatten()])
    assert neighbours.corrcoef()[0, 1] > 0.8


def test_objectives_that_do_not_apply_are_refused():
    with pytest.raises(ValueError, match="Did you mean 'entropy'"):
        cases.extended("kron").tune(VALIDATION, objective="entropi")
    with pytest.raises(ValueError, match="regression, the objective must be 'nll'"):
        cases.extended("kron", None, "regression").tune(cases.data("regression"), objective="ood")
    with pytest.raises(ValueError, match=r"for RGPR\(base\).tune"):
        cases.fitted("kron").tune(VALIDATION, OUTLIERS)
