"""Whitening: the linear map after which the rows' scatter about their centres is round."""

from __future__ import annotations

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._core.precision import eigen
from rgpr._passes.record import Pass
from rgpr.likelihoods.outputs import class_logits

_RIDGE = 0.001  # times the mean eigenvalue, at least
_DIMENSIONS_PER_EXAMPLE = 0.1  # the most effective dimensions that whitening may keep
_OWN_CENTRE = 8  # examples that a class needs for a centre of its own


class Scatter:
    """Running sums from which rows can be whitened, within their classes or overall."""

    _counts: Tensor | None = None

    def add(self, values: Tensor, seen: Pass) -> None:
        """Take in one batch of float64 rows, with the pass that has their classes."""
        size, predicted = values.shape[1], seen.predicted
        classes = 1 if predicted is None else class_logits(seen.outputs).shape[1]
        predicted = torch.zeros(len(values)).long() if predicted is None else predicted
        if self._counts is None:
            self._origin, self._counts = values[0].clone(), values.new_zeros(classes)
            self._sums = values.new_zeros(classes, size)
            self._products = values.new_zeros(size, size)
        values, predicted = values - self._origin, predicted.to(values.device)
        self._counts.index_add_(0, predicted, torch.ones_like(values[:, 0]))
        self._sums.index_add_(0, predicted, values)
        self._products.addmm_(values.T, values)

    def within_classes(self, units: Tensor | None) -> dict[str, Tensor]:
        """The "whitening" of what the classes leave, and their whitened "centres"."""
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
        root = root / units[:, None]
        return {"centres": (centres + self._origin.cpu()) @ root, "whitening": root}


def whitened(fixed: Constants, values: Tensor, classes: Tensor | None, prefix: str = "") -> Tensor:
    """Each row less its class's centre, whitened by the buffers that a `Scatter` gave."""
    centres = fixed.like(f"{prefix}centres", values)
    centres = centres if classes is None else centres.index_select(0, classes.to(values.device))
    return fixed.multiply(values, f"{prefix}whitening").sub_(centres)


def _ridge(eigenvalues: Tensor, rows: float) -> float:
    """The least shrinkage that leaves Σ λ/(λ + ridge) at most a tenth of the examples.

    With that sum at a share s of the examples, held-out inliers have about 1/(1 − s) times the
    squared whitened distance of the fitted ones.
    """
    ridge = _RIDGE * eigenvalues.mean().item() or 1.0
    while (eigenvalues / (eigenvalues + ridge)).sum() > _DIMENSIONS_PER_EXAMPLE * rows:
        ridge *= 1.05
    return ridge
