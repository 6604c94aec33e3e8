"""A regression's intervals follow the noise."""

import pytest
import torch
from sklearn.base import BaseEstimator, RegressorMixin

import rgpr
from tests.decisions.simulation import trained


def fitted(uneven, rows=(1500, 1500), steps=200):
    x = 4 * torch.rand(sum(rows) + 4000, 3) - 2
    noise = 0.05 + 0.5 * ((x[:, :2] + 2) / 4).square() if uneven else torch.full((len(x), 2), 0.3)
    y = x[:, :2].sin() + noise * torch.randn(len(x), 2)
    train, validation, test = zip(*(t.split([*rows, 4000]) for t in (x, y)), strict=True)
    network = trained(*train, 2, steps)
    return rgpr.fit(network, train, validation, "regression"), network, test, noise[-4000:]


def test_each_outputs_width_follows_its_own_noise_and_survives_saving(tmp_path):
    model, network, (x, y), noise = fitted(uneven=True)
    lower, upper = model.predict(x).interval(0.9)
    inside, width = ((lower <= y) & (y <= upper)).double(), upper - lower
    for output in range(2):
        quietest, *_, noisiest = noise[:, output].argsort().chunk(5)
        assert inside[:, output].mean() == pytest.approx(0.9, abs=0.03)
        assert inside[noisiest, output].mean() > 0.84
        assert width[noisiest, output].mean() > 3 * width[quietest, output].mean()
    model.save(tmp_path / "model")
    loaded = rgpr.load(tmp_path / "model", network)
    assert loaded.predict(x).interval(0.9)[1].equal(upper)
    torch.testing.assert_close(loaded.module(0.9)(x)["upper"].double(), upper, rtol=0, atol=1e-4)
    lower, upper = model.predict(100 * x).interval(0.9)
    assert (upper - lower).median() > 100 * width.max()


@pytest.mark.parametrize("rows", [(1500, 1500), (100, 60)])
def test_even_noise_gives_nearly_even_widths(rows):
    model, _, (x, _), _ = fitted(uneven=False, rows=rows)
    lower, upper = model.predict(x).interval(0.9)
    widths = (upper - lower)[:, 0]
    assert widths.quantile(0.9) < (1.25 if rows[0] > 100 else 1.8) * widths.quantile(0.1)


class Given(RegressorMixin, BaseEstimator):
    """Predicts one column of its input."""

    def __init__(self, column=0):
        self.column, self.fitted_ = column, True

    def fit(self, x, y):
        return self

    def predict(self, x):
        return x[:, self.column]


@pytest.mark.filterwarnings("ignore")
def test_with_the_same_mean_and_scale_the_intervals_are_mapies():
    from mapie.conformity_scores import ResidualNormalisedScore
    from mapie.regression import SplitConformalRegressor

    model, _, (x, y), _ = fitted(uneven=True, rows=(500, 500), steps=50)
    found = model.calibrate((x[:499], y[:499])).predict(x)
    lower, upper = found.interval(0.5)  # whose width is a multiple of the scale, as at any level
    columns = torch.stack([found.mean[:, 0], (upper - lower)[:, 0]], dim=1).numpy()
    score = ResidualNormalisedScore(Given(1), prefit=True)
    theirs = SplitConformalRegressor(Given(0), 0.9, score, prefit=True)
    ends = theirs.conformalize(columns[:499], y[:499, 0].numpy()).predict_interval(columns)[1]
    ours = torch.stack(found.interval(0.9), dim=1)[..., :1]
    torch.testing.assert_close(ours, torch.from_numpy(ends), rtol=0, atol=1e-4)
