"""Intervals from `rgpr.fit` and from MAPIE, on one network and the same validation rows."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn

import rgpr
from rgpr_lab.data.datasets import Splits


class _Trained(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A network in the form that MAPIE takes."""

    def __init__(self, model: rgpr.RGPR) -> None:
        self.model, self.fitted_ = model, True

    def fit(self, *_: object) -> _Trained:
        return self

    def predict(self, x: Any) -> Any:
        return self.model.predict(x).mean[:, 0].numpy()


def of_each_method(
    network: nn.Module, data: Splits, level: float, seed: int
) -> dict[str, tuple[Tensor, ...]]:
    """The lower and the upper ends for the test rows. MAPIE takes part if it is installed."""
    model = rgpr.fit(network, data.train, data.validation, "regression", seed=seed)
    # These are the steps of `rgpr.fit`, apart from the one in which it learns how the noise varies.
    order = torch.randperm(len(data.validation[0]), generator=torch.Generator().manual_seed(seed))
    tuning, calibration = (tuple(part[rows] for part in data.validation) for rows in order.chunk(2))
    base = rgpr.LastLayerLaplace(network, "regression").fit(data.train).tune(tuning)
    even = rgpr.RGPR(base, taps="radial").fit(data.train).tune(tuning).calibrate(calibration)
    found = {
        name: tuple(end[:, 0] for end in each.predict(data.test[0]).interval(level))
        for name, each in {"rgpr.fit": model, "the same with one noise for all": even}.items()
    }
    if find_spec("mapie") is None:
        return found
    from mapie.conformity_scores import ResidualNormalisedScore
    from mapie.regression import SplitConformalRegressor

    ridge = RidgeCV(alphas=[10.0**power for power in range(-1, 5)])
    for name, score in {
        "MAPIE, one width": "absolute",
        "MAPIE, normalised": ResidualNormalisedScore(random_state=seed),
        "MAPIE, normalised by a ridge": ResidualNormalisedScore(ridge, False, 0.5, seed),
    }.items():
        theirs = SplitConformalRegressor(_Trained(model), level, score)
        theirs.conformalize(*(part.double().numpy() for part in data.validation))
        ends = theirs.predict_interval(data.test[0].double().numpy(), allow_infinite_bounds=True)[1]
        found[name] = torch.from_numpy(ends[..., 0]).unbind(dim=1)
    return found
