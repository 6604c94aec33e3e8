"""This project's extension: each tap's summary, whitened within the predicted class."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rgpr import kernels
from rgpr._core.constants import Constants
from rgpr._core.precision import double, eigen
from rgpr._network.running import TapError
from rgpr.residual.spaces.space import Scores, Space, Statistics, wrong_size
from rgpr.residual.taps import Tap
from rgpr.residual.views import Activations

_RIDGE = 0.001  # times the mean eigenvalue, at least
_DIMENSIONS_PER_EXAMPLE = 0.1  # the most effective dimensions that whitening may keep
_OWN_CENTRE = 8  # examples that a class needs for a centre of its own
_LIMIT = 8192  # features


class Scatter:
    """Running sums from which rows can be whitened, within their classes or overall."""

    _counts: Tensor | None = None

    def add(self, values: Tensor, predicted: Tensor, classes: int) -> None:
        """Take in one batch of float64 rows, each with its class."""
        size = values.shape[1]
        if self._counts is None:
            self._origin, self._counts = values[0].clone(), values.new_zeros(classes)
            self._sums = values.new_zeros(classes, size)
            self._products = values.new_zeros(size, size)
        values, predicted = values - self._origin, predicted.to(values.device)
        self._counts.index_add_(0, predicted, torch.ones_like(values[:, 0]))
        self._sums.index_add_(0, predicted, values)
        self._products.addmm_(values.T, values)

    def within_classes(self, units: Tensor | None) -> dict[str, Tensor]:
        """The "centres" of the classes, and the "whitening" of what is left."""
        assert self._counts is not None
        return self._whitening(self._counts.cpu()[:, None], self._sums.cpu(), units)

    def overall(self, units: Tensor | None) -> dict[str, Tensor]:
        """The same, as if there were one class."""
        assert self._counts is not None
        sums = self._sums.cpu().sum(dim=0, keepdim=True)
        return self._whitening(self._counts.cpu().sum().view(1, 1), sums, units)

    def _whitening(self, counts: Tensor, sums: Tensor, units: Tensor | None) -> dict[str, Tensor]:
        rows, own = counts.sum().item(), counts >= _OWN_CENTRE
        centres = torch.where(own, sums / counts, sums.sum(dim=0) / rows)
        cross = centres.T @ sums
        scatter = self._products.cpu() - cross - cross.T + centres.T @ (counts * centres)
        if not scatter.isfinite().all():
            return {"whitening": scatter}  # which the caller refuses
        size = len(scatter)
        units = torch.ones_like(sums[0]) if units is None else units.repeat(size // len(units))
        values, vectors = eigen(scatter / rows / units.outer(units))
        # The symmetric root, since the kernel is not invariant to rotations and this one is unique.
        root = (vectors * (values + _ridge(values, rows)).rsqrt()) @ vectors.T
        return {"centres": centres + self._origin.cpu(), "whitening": root / units[:, None]}


class _Learning(Statistics):
    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._scatter, self._size = Scatter(), 0

    def add(self, h: Activations) -> None:
        self.note_units(h)
        self._latest = double(h.summary()).clone()
        size = self._latest.shape[1]
        if size > _LIMIT:
            raise TapError(
                f"The tap {self.tap.name!r} has {size:,} features, and whitening is limited to "
                f"{_LIMIT:,}: leave it out of layers, or use taps='standardized'."
            )
        if self._size not in (0, size):
            raise wrong_size(self.tap, size, self._size)
        self._size = size

    def end_batch(self, predicted: Tensor, classes: int) -> None:
        self._scatter.add(self._latest, predicted, classes)

    def constants(self) -> Constants:
        return Constants(self._scatter.within_classes(self.units()))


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

    statistics, needs_class = _Learning, True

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

    def scores(
        self, parts: list[Tensor], predicted: Tensor | None, mean: Tensor, *, by_tap: bool
    ) -> Scores:
        """Their sum, which takes fewer operations if they are not wanted one by one."""
        if by_tap:
            return super().scores(parts, predicted, mean, by_tap=True)
        return Scores(kernels.sum_of_cubes(self._centred(parts, predicted)))

    def _centred(self, parts: list[Tensor], predicted: Tensor | None) -> Tensor:
        z = torch.cat(parts, dim=1)
        centres = self._fixed.like("centres", z)
        return z.sub_(
            centres if predicted is None else centres.index_select(0, predicted.to(z.device))
        )
