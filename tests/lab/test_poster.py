from dataclasses import replace

import pytest
import torch

from rgpr import metrics
from rgpr_lab import results
from rgpr_lab.data import datasets
from rgpr_lab.methods import poster
from rgpr_lab.networks import noise, poster_recipes

PLAIN = poster.PosterRecipe("shallow", 2, epochs=4, features=8, lr=1e-2, watched=True)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "cache"))
    pair = torch.rand(30, 1, 16, 16), torch.arange(30) % 3
    data = datasets.Splits("noise", "noise", pair, pair, pair)
    run = results.Run("check", str(tmp_path), profile="quick", device="cpu", seed=0)

    def fit(method, recipe=PLAIN, keep=None):
        model, curve = poster.fitted(method, recipe, data, run, keep=keep)
        probs = model.predict(pair[0], samples=poster_recipes.CURVE_MASKS).probs
        return metrics.nll(probs, pair[1]), curve

    return fit


@pytest.mark.parametrize("method", ["CNN", "CNN+GP (SORF)", "SVDKL", "GPDNN", "ConvGP"])
def test_a_learning_curve_ends_at_the_model_and_does_not_change_it(method, fit):
    nll, curve = fit(method)
    assert len(set(curve)) == PLAIN.epochs
    assert curve[-1] == pytest.approx(nll, rel=1e-3)  # networks are stored in half precision
    assert fit(method) == (nll, curve), "from the cache"
    assert fit(method, replace(PLAIN, watched=False)) == (nll, [])


def test_an_interrupted_training_keeps_its_curve(fit, tmp_path, monkeypatch):
    expected, steps = fit("MC dropout"), []

    def interrupted(x, *_):
        steps.append(1)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return x

    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr(noise, "augment", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit("MC dropout")
    assert fit("MC dropout") == expected
    assert len(steps) == 3 + 2


@pytest.mark.parametrize("method", poster.WITH_DROPOUT)
def test_each_keep_probability_has_a_network_of_its_own(method, fit):
    assert fit(method) == fit(method, keep=0.5) != fit(method, keep=0.8)


def test_the_bootstrap_interval_of_an_error_rate_is_the_binomial_one():
    labels = (torch.arange(2500) < 500).long()
    probs = torch.tensor([0.9, 0.1]).expand(2500, 2)
    margins = poster.margins(probs, labels, seed=0)
    assert margins["ERR"] == pytest.approx(1.96 * (0.2 * 0.8 / 2500) ** 0.5, rel=0.15)
    assert margins["MMC"] == pytest.approx(0, abs=1e-6)
