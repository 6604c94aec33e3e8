"""Whitening: the linear map after which the rows' scatter about their centres is round."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._core.precision import eigen
from rgpr._core.rare import FEWEST, Support, keys_of
from rgpr._passes.record import Pass
from rgpr.likelihoods.outputs import class_logits
from rgpr.statistics.gram import Eigen, Gram, compact

_RIDGE = 0.001  # times the mean eigenvalue, at least
_DIMENSIONS_PER_EXAMPLE = 0.1  # the most effective dimensions that whitening may keep
_OWN_CENTRE = 8  # examples that a class needs for a centre of its own


class Scatter:
    """Running sums from which rows can be whitened, within their classes and overall.

    Args:
        exact: Whether whitened rows must keep their width and axes, and not only their length.
    """

    _counts: Tensor | None = None

    def __init__(self, *, exact: bool) -> None:
        self._exact, self._gram = exact, Gram(exact=exact)

    def add(self, values: Tensor, seen: Pass) -> None:
        """Take in one batch of float64 rows, with the pass that has their classes."""
        size, predicted = values.shape[1], seen.predicted
        classes = 1 if predicted is None else class_logits(seen.outputs).shape[1]
        predicted = torch.zeros(len(values)).long() if predicted is None else predicted
        if self._counts is None:
            self._origin, self._counts = values[0].clone(), values.new_zeros(classes)
            self._sums = values.new_zeros(classes, size)
            self._in_class, self._in_column = Support(classes), Support(size)
        keys = keys_of(values)
        self._in_class.add(predicted.cpu()[:, None] == torch.arange(classes), keys)
        self._in_column.add(values != 0, keys)
        values, predicted = values - self._origin, predicted.to(values.device)
        self._counts.index_add_(0, predicted, torch.ones_like(values[:, 0]))
        self._sums.index_add_(0, predicted, values)
        self._gram.add(values)

    def whitenings(self, units: Tensor | None, *, overall: bool = False) -> dict[str, Tensor]:
        """The "whitening" of what the classes leave, and their whitened "centres".

        With `overall` there is also "overall_whitening" and "overall_centres", as for one class.
        """
        counts, sums, own = self._by_class()
        rows, origin = counts.sum().item(), self._origin.cpu()
        mean = sums.sum(dim=0, keepdim=True) / rows
        units = None if units is None else units.repeat(len(origin) // len(units))
        # The sum of xxᵀ is the scatter within the classes, plus that between them and the mean's.
        between = (sums[own] / counts[own] - mean) * counts[own].sqrt()
        explained = torch.cat([between, mean * math.sqrt(rows)])
        within = self._gram.decomposed(rows, units, explained, self._in_column.rare)
        if not within.vectors.isfinite().all():
            return {"whitening": within.vectors}  # which the caller refuses
        root = self._root(within, rows, units)
        centres = ((mean + origin) @ root).repeat(len(counts), 1)
        centres[own] += between @ root / counts[own].sqrt()
        found = {"centres": centres, "whitening": root}
        if overall:
            between = (between if units is None else between / units) @ within.vectors
            values, rotation = eigen(within.values.diag() + between.T @ between / rows)
            root = self._root(
                Eigen(values, within.vectors @ rotation, within.left_out), rows, units
            )
            found |= {"overall_centres": (mean + origin) @ root, "overall_whitening": root}
        return {name: compact(tensor) for name, tensor in found.items()}

    def _by_class(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's count (classes, 1) and sum, and whether it gets a centre of its own.

        The sum of all rows less those of these classes is the sum of the other rows. So if those
        are very few, they join the largest class.
        """
        assert self._counts is not None
        counts, sums = self._counts.cpu()[:, None].clone(), self._sums.cpu().clone()
        own = (counts[:, 0] >= _OWN_CENTRE) & ~self._in_class.rare
        if own.any() and self._in_class.counts[~own].sum() < FEWEST:
            largest = (counts[:, 0] * own).argmax()
            for totals in (counts, sums):
                totals[largest] += totals[~own].sum(dim=0)
                totals[~own] = 0
        return counts, sums, own

    def _root(self, scatter: Eigen, rows: float, units: Tensor | None) -> Tensor:
        values, vectors, left_out = scatter
        root = vectors * (values + _ridge(torch.cat([values, left_out]), rows)).rsqrt()
        # The symmetric root, since the kernel is not invariant to rotations and this one is unique.
        root = root @ vectors.T if self._exact else root
        return root if units is None else root / units[:, None]


def whitened(fixed: Constants, values: Tensor, classes: Tensor | None, prefix: str = "") -> Tensor:
    """Each row less its class's centre, whitened by the buffers that a `Scatter` gave."""
    centres = fixed.like(prefix + "centres", values)
    centres = centres if classes is None else centres.index_select(0, classes.to(values.device))
    return fixed.multiply(values, prefix + "whitening", less=centres)


def _ridge(eigenvalues: Tensor, rows: float) -> float:
    """The least shrinkage that leaves Σ λ/(λ + ridge) at most a tenth of the examples.

    With that sum at a share s of the examples, held-out inliers have about 1/(1 − s) times the
    squared whitened distance of the fitted ones. It is found precisely, because a relative distance
    is a small difference of two large ones, each with its own ridge.
    """
    ridge = _RIDGE * eigenvalues.mean().item() or 1.0
    for factor in (2, 1.1, 1.01, 1.001, 1.0001):
        while (eigenvalues / (eigenvalues + factor * ridge)).sum() > _DIMENSIONS_PER_EXAMPLE * rows:
            ridge *= factor
    return ridge
