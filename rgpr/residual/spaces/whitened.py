"""This project's extension: each tap's summary, whitened within the predicted class."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rgpr import kernels
from rgpr._core.constants import Constants
from rgpr._core.precision import double, eigen
from rgpr._network.running import TapError
from rgpr.residual.spaces.space import Space, Statistics, wrong_size
from rgpr.residual.taps import Tap
from rgpr.residual.views import Activations

_RIDGE = 0.001  # times the mean eigenvalue, at least
_DIMENSIONS_PER_EXAMPLE = 0.1  # the most effective dimensions that whitening may keep
_OWN_CENTRE = 8  # examples that a class needs for a centre of its own
_LIMIT = 8192  # features


class _Scatter(Statistics):
    _counts: Tensor | None = None

    def add(self, h: Activations) -> None:
        self.note_units(h)
        self._latest = double(h.summary()).clone()
        if (size := self._latest.shape[1]) > _LIMIT:
            raise TapError(
                f"The tap {self.tap.name!r} has {size:,} features, and whitening is limited to "
                f"{_LIMIT:,}: leave it out of layers, or use taps='standardized'."
            )

    def end_batch(self, predicted: Tensor, classes: int) -> None:
        values, size = self._latest, self._latest.shape[1]
        if self._counts is None:
            self._origin, self._counts = values[0].clone(), values.new_zeros(classes)
            self._sums, self._scatter = (
                values.new_zeros(classes, size),
                values.new_zeros(size, size),
            )
        if size != len(self._origin):
            raise wrong_size(self.tap, size, len(self._origin))
        values, predicted = values - self._origin, predicted.to(values.device)
        self._counts.index_add_(0, predicted, torch.ones_like(values[:, 0]))
        self._sums.index_add_(0, predicted, values)
        self._scatter.addmm_(values.T, values)

    def constants(self) -> Constants:
        assert self._counts is not None
        counts, sums = self._counts.cpu()[:, None], self._sums.cpu()
        rows, own = counts.sum().item(), counts >= _OWN_CENTRE
        centres = torch.where(own, sums / counts, sums.sum(dim=0) / rows)
        cross = centres.T @ sums
        scatter = self._scatter.cpu() - cross - cross.T + centres.T @ (counts * centres)
        if not scatter.isfinite().all():
            return Constants({"whitening": scatter})  # which the caller refuses
        units = self.units()
        units = (
            torch.ones_like(sums[0]) if units is None else units.repeat(len(scatter) // len(units))
        )
        values, vectors = eigen(scatter / rows / units.outer(units))
        # The symmetric root, since the kernel is not invariant to rotations and this one is unique.
        root = (vectors * (values + _ridge(values, rows)).rsqrt()) @ vectors.T
        return Constants(
            {"centres": centres + self._origin.cpu(), "whitening": root / units[:, None]}
        )


def _ridge(eigenvalues: Tensor, rows: float) -> float:
    """The least shrinkage that leaves Σ λ/(λ + ridge) at most a tenth of the examples.

    With that sum at a share s of the examples, held-out inliers have about 1/(1 − s) times the
    squared whitened distance of the fitted ones.
    """
    ridge = _RIDGE * eigenvalues.mean().item() or 1.0
    while (eigenvalues / (eigenvalues + ridge)).sum() > _DIMENSIONS_PER_EXAMPLE * rows:
        ridge *= 1.05
    return ridge


class Whitened(Space):
    """(summary − the class's centre)·W, computed as summary·W less the centre's own product."""

    statistics, needs_class = _Scatter, True

    def __init__(
        self, taps: Sequence[Tap], constants: Sequence[Constants], variances: Sequence[float]
    ) -> None:
        self._taps, self._sizes = taps, [len(each["whitening"]) for each in constants]
        gains = map(kernels.gain, variances, self._sizes)
        roots = [gain * each["whitening"] for gain, each in zip(gains, constants, strict=True)]
        centres = [each["centres"] @ root for each, root in zip(constants, roots, strict=True)]
        self._names = [f"root{index}" for index in range(len(roots))]
        self._fixed = Constants(
            dict(zip(self._names, roots, strict=True)) | {"centres": torch.cat(centres, dim=1)}
        )

    def read(self, index: int, h: Activations) -> Tensor:
        """The summary, whitened."""
        summary = h.summary()
        if summary.shape[1] != self._sizes[index]:
            raise wrong_size(self._taps[index], summary.shape[1], self._sizes[index])
        return self._fixed.multiply(summary, self._names[index])

    def terms(self, parts: list[Tensor], predicted: Tensor | None) -> Tensor:
        """σₗ²·k(hₗ, hₗ) for each tap, (n, taps)."""
        each = self._centred(parts, predicted).split(self._sizes, dim=1)
        return torch.cat([kernels.sum_of_cubes(z) for z in each], dim=1)

    def total(self, parts: list[Tensor], predicted: Tensor | None) -> Tensor:
        """Their sum, (n, 1)."""
        return kernels.sum_of_cubes(self._centred(parts, predicted))

    def _centred(self, parts: list[Tensor], predicted: Tensor | None) -> Tensor:
        z = torch.cat(parts, dim=1)
        centres = self._fixed.like("centres", z)
        return z.sub_(
            centres if predicted is None else centres.index_select(0, predicted.to(z.device))
        )
