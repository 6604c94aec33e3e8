"""How much larger or smaller than usual a regression's error is at each input.

It is a ridge regression, from the features to the root of the absolute error. The training rows
join in because they are many. The held-out rows decide how far the result is trusted.
"""

import torch
from torch import Tensor

from rgpr.extension.detectors import thinned
from rgpr.intake.passes import Pass
from rgpr.precision import EXACT, eigen, sorted_columns
from rgpr.records import Record
from rgpr.sums import wild
from rgpr.sums.sample import RowSample

_ROWS, _ERRORS = 2048, 2**22  # So many training rows are kept, with so many errors in all.
_WIDEST = 512  # features
_TRIED = 32  # So many of the outputs choose the ridge and the power for all.
_RIDGES = [10 ** (step / 2) for step in range(8, -7, -1)]  # for each row
_NARROWEST = 0.4  # With this share of the mean root, a row still gets a sixth of the usual noise.
_POWER, _DOUBT = 1.5, 0.4  # A prior on the power of the root: 2 trusts it fully, and 0 not at all.


class NoiseScale(Record):
    """The factor on each output's noise is (1 + (features − centre)·weights)^power, in bounds."""

    centre: Tensor
    weights: Tensor
    lowest: Tensor
    highest: Tensor
    power: float

    def __call__(self, features: Tensor) -> Tensor:
        roots = 1 + (thinned(features, _WIDEST) - self.centre) @ self.weights
        roots = roots.nan_to_num(1).clamp(self.lowest, self.highest)
        return (roots.log() * self.power).exp()  # This is several times as fast as `pow`.


class NoiseSums:
    """Keeps a sample of the training rows' features at one tap, with their errors."""

    def __init__(self, tap: str, outputs: int) -> None:
        self._tap, self._outputs = tap, outputs
        self._sample = RowSample(max(1, min(_ROWS, _ERRORS // outputs)))

    def add(self, seen: Pass) -> None:
        if seen.targets is not None:
            self._sample.add(self._rows(seen))

    def finished(self, held_out: Pass) -> NoiseScale:
        """Fit it to that sample and these rows together."""
        parts = [*self._sample.blocks(), self._rows(held_out)]
        features = torch.cat([part[:, : -self._outputs] for part in parts])
        errors = [_relative(part[:, -self._outputs :]) for part in parts]
        roots = torch.cat(errors).sqrt()
        roots = roots / roots.mean(dim=0).clamp(min=1e-30)
        centre, features = features.median(dim=0).values, wild.clipped(features)
        mean, spread = features.mean(dim=0), features.std(dim=0)
        spread = spread.where(spread > 1e-6 * centre.abs(), torch.inf)
        weights, left_out = _ridge((features - mean) / spread, roots - 1)
        ordered = sorted_columns(1 + left_out).clamp(min=_NARROWEST)
        lowest, highest = (ordered[round(p * (len(ordered) - 1))].clone() for p in (0.02, 0.98))
        expected = (1 + left_out[-len(errors[-1]) :]).clamp(lowest, highest)
        power = _power(thinned(expected, _TRIED), thinned(errors[-1], _TRIED))
        return NoiseScale(centre + mean, weights / spread[:, None], lowest, highest, power)

    def _rows(self, seen: Pass) -> Tensor:
        assert seen.targets is not None
        errors = (seen.targets - EXACT(seen.outputs)).abs()
        return torch.cat([EXACT(thinned(seen.taps[self._tap], _WIDEST)), errors], dim=1)


def _relative(errors: Tensor) -> Tensor:
    """Over their mean, since a network's errors on its training rows are smaller than elsewhere."""
    errors = errors.minimum(wild.ceiling(errors))
    return errors / errors.mean(dim=0).clamp(min=1e-300)


def _ridge(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The weights that best predict rows which are left out one by one, and those predictions."""
    values, vectors = eigen(x.T @ x)
    x = x @ vectors
    squares, products = x.square(), x.T @ y

    def solved(ridge: float, outputs: int) -> tuple[Tensor, Tensor]:
        inverse = 1 / (values + ridge * len(x))[:, None]
        weights = inverse * thinned(products, outputs)
        errors = thinned(y, outputs) - x @ weights
        return weights, errors / (1 - 1 / len(x) - squares @ inverse)

    best = min(_RIDGES, key=lambda ridge: solved(ridge, _TRIED)[1].square().sum().item())
    weights, errors = solved(best, y.shape[1])
    return vectors @ weights, y - errors


def _power(roots: Tensor, errors: Tensor) -> float:
    """The most probable power, if errors have a Laplace distribution of the size root^power."""
    logs = roots.log()

    def loss(power: float) -> float:
        sizes = (errors * (-power * logs).exp()).mean(dim=0).clamp(min=1e-300)
        nll = (sizes.log() + power * logs.mean(dim=0)).mean().item()
        return len(errors) * nll + ((power - _POWER) / _DOUBT) ** 2 / 2

    return min((step / 10 for step in range(31)), key=loss)
