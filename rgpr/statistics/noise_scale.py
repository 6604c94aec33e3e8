"""How much larger or smaller than usual a regression's error is at each input.

It is a ridge regression, from the features to the root of the absolute error. The training rows
join in because they are many. The held-out rows decide how far the result is trusted.
"""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from rgpr._core import wild
from rgpr._core.precision import double, eigen, result
from rgpr._passes.record import Pass
from rgpr.statistics.sample import RowSample
from rgpr.statistics.statistic import Statistic

_KEPT, _NUMBERS = 2048, 2**22  # training rows, and errors in all
_WIDEST = 512  # features; of more, every second or third is read
_RIDGES = [10 ** (step / 2) for step in range(8, -7, -1)]  # for each row
_NARROWEST = 0.4  # of the mean root, so that no row gets much less than a sixth of the usual noise
_POWER, _DOUBT = 1.5, 0.4  # a prior on the power of the root: 2 trusts it fully, and 0 not at all


class NoiseScale(Statistic):
    """The scale is (1 + (features − "centre") · "weights") ^ "power", within two bounds."""

    def __init__(self, tap: str) -> None:
        super().__init__()
        self.tap = tap
        self._sample: RowSample | None = None

    def update(self, seen: Pass) -> None:
        """Keep a sample of the features and the errors."""
        if seen.targets is not None:
            rows = max(1, min(_KEPT, _NUMBERS // seen.outputs.shape[1]))
            self._sample = self._sample or RowSample(rows)
            self._sample.add(self._rows(seen))

    def tuned(self, held_out: Pass) -> Self:
        """Fit it to that sample and these rows together, and forget the sample."""
        new, outputs = self._rows(held_out), held_out.outputs.shape[1]
        parts, self._sample = [new] if self._sample is None else [self._sample.take(), new], None
        features = torch.cat([each[:, :-outputs] for each in parts])
        roots = torch.cat([_relative(each[:, -outputs:]).sqrt() for each in parts])
        roots = roots / roots.mean(dim=0).clamp(min=1e-30)
        centre, features = features.median(dim=0).values, wild.clipped(features)
        mean, spread = features.mean(dim=0), features.std(dim=0)
        spread = spread.where(spread > 1e-6 * centre.abs(), torch.inf)
        weights, left_out = _ridge((features - mean) / spread, roots - 1)
        ordered = (1 + left_out).sort(dim=0).values.clamp(min=_NARROWEST)
        lowest, highest = (ordered[round(share * (len(ordered) - 1))] for share in (0.02, 0.98))
        expected = (1 + left_out[-len(new) :]).clamp(lowest, highest)
        power = _power(expected, _relative(new[:, -outputs:]))
        self.store(centre=centre + mean, weights=weights / spread[:, None], power=power)
        self.store(lowest=lowest, highest=highest)
        return self

    def forward(self, seen: Pass) -> Tensor:
        """The factor on each output's noise, (n, outputs)."""
        features = _narrowed(seen.taps[self.tap])
        roots = 1 + self.multiply(features - self.like("centre", features), "weights")
        bounds = (self.like(name, roots) for name in ("lowest", "highest"))
        return result(roots.nan_to_num(1).clamp(*bounds).pow(self.like("power", roots)))

    def _rows(self, seen: Pass) -> Tensor:
        errors = (seen.known_targets - double(seen.outputs).cpu()).abs()
        return torch.cat([double(_narrowed(seen.taps[self.tap])).cpu(), errors], dim=1)


def _narrowed(features: Tensor) -> Tensor:
    return features[:, :: -(-features.shape[1] // _WIDEST)]


def _relative(errors: Tensor) -> Tensor:
    """Over their mean, since a network's errors on its training rows are smaller than elsewhere."""
    errors = errors.minimum(wild.ceiling(errors))
    return errors / errors.mean(dim=0).clamp(min=1e-300)


def _ridge(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The weights that best predict rows which are left out one by one, and those predictions."""
    values, vectors = eigen(x.T @ x)
    x, best = x @ vectors, (torch.inf, y.new_zeros(x.shape[1], y.shape[1]), torch.zeros_like(y))
    products, squares = x.T @ y, x.square()
    for ridge in _RIDGES:
        inverse = 1 / (values + ridge * len(x))[:, None]
        errors = (y - x @ (inverse * products)) / (1 - 1 / len(x) - squares @ inverse)
        if (loss := errors.square().sum().item()) < best[0]:
            best = loss, vectors @ (inverse * products), y - errors
    return best[1:]


def _power(roots: Tensor, errors: Tensor) -> Tensor:
    """The most probable power, if errors have a Laplace distribution of the size root ^ power."""
    powers, logs = torch.linspace(0, 3, 31, dtype=torch.float64), roots.log()

    def loss(power: Tensor) -> Tensor:
        sizes = (errors * (-power * logs).exp()).mean(dim=0).clamp(min=1e-300)
        nll = (sizes.log() + power * logs.mean(dim=0)).mean()
        return len(errors) * nll + ((power - _POWER) / _DOUBT) ** 2 / 2

    return powers[torch.stack([*map(loss, powers)]).argmin()]
