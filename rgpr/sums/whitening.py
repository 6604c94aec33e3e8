"""Whitening: the linear map after which the rows' scatter about their centres is round."""

import math

import torch
from torch import Tensor

from rgpr.precision import double, eigen
from rgpr.records import Record
from rgpr.sums.gram import Eigen, Gram, compact
from rgpr.sums.rare import FEWEST, Support, keys_of

_RIDGE = 0.001  # The least ridge, as a share of the mean eigenvalue.
_DIMENSIONS_PER_ROW = 0.1  # The most effective dimensions that whitening may keep.
_OWN_CENTRE = 8  # A class needs so many rows for a centre of its own.


class Whitening(Record):
    """Takes a row to its offset from its class's centre, in units of the classes' own spread."""

    matrix: Tensor  # (d, k)
    centres: Tensor  # They are whitened already, (classes, k).

    def __call__(self, values: Tensor, classes: Tensor | None) -> Tensor:
        centres = self.centres if classes is None else self.centres.index_select(0, classes)
        return torch.addmm(centres, values, self.matrix, beta=-1)


class Scatter:
    """Running sums from which rows can be whitened.

    Args:
        classes: Their number, or 0 if the rows have none.
        exact: Whether whitened rows must keep their width and axes, and not only their length.
    """

    def __init__(self, classes: int, *, exact: bool) -> None:
        self._classes, self._exact = max(classes, 1), exact
        self._gram = Gram(exact=exact)

    def add(self, values: Tensor, classes: Tensor | None) -> None:
        """Take in one block of rows, with their classes."""
        if not self._gram.rows:
            self._origin = values[0].clone()
            self._counts = double(self._origin).new_zeros(self._classes, 1)
            self._sums = self._counts.new_zeros(self._classes, values.shape[1])
            self._in_class, self._in_column = Support(self._classes), Support(values.shape[1])
        if classes is None:
            classes = torch.zeros(len(values), dtype=torch.long)
        keys = keys_of(values)
        self._in_class.add(classes.cpu()[:, None] == torch.arange(self._classes), keys)
        self._in_column.add(values != 0, keys)
        values = values - self._origin
        self._gram.add(values)
        values, classes = double(values), classes.to(self._sums.device)
        self._counts.index_add_(0, classes, torch.ones_like(values[:, :1]))
        self._sums.index_add_(0, classes, values)

    def whitenings(self, units: Tensor | None, *, overall: bool = False) -> list[Whitening]:
        """Within the classes and, if `overall`, also as if all rows were of one class."""
        counts, sums, own = self._by_class()
        rows, size = self._gram.rows, sums.shape[1]
        mean = sums.sum(dim=0, keepdim=True) / rows
        if units is not None:  # A channel's mean and its deviation share the channel's unit.
            units = units.repeat(size // len(units))
        # The sum of xxᵀ is the scatter within the classes, plus that between them and the mean's.
        between = (sums[own] / counts[own] - mean) * counts[own].sqrt()
        explained = torch.cat([between, mean * math.sqrt(rows)])
        within = self._gram.decomposed(units, self._in_column.rare, less=explained)
        centre = mean + self._origin.cpu()

        root = self._root(within, units)
        centres = (centre @ root).repeat(len(counts), 1)
        centres[own] += between @ root / counts[own].sqrt()
        found = [Whitening(compact(root), compact(centres))]
        if overall:
            between = (between if units is None else between / units) @ within.vectors
            values, rotation = eigen(within.values.diag() + between.T @ between / rows)
            root = self._root(Eigen(values, within.vectors @ rotation, within.left_out), units)
            found.append(Whitening(compact(root), centre @ root))
        return found

    def _by_class(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's count and sum, and whether it gets a centre of its own.

        The sum of all rows less those of these classes is the sum of the other rows. So if those
        are very few, they join the largest class.
        """
        counts, sums = self._counts.cpu().clone(), self._sums.cpu().clone()
        own = (counts[:, 0] >= _OWN_CENTRE) & ~self._in_class.rare
        if own.any() and self._in_class.counts[~own].sum() < FEWEST:
            largest = (counts[:, 0] * own).argmax()
            for totals in (counts, sums):
                totals[largest] += totals[~own].sum(dim=0)
                totals[~own] = 0
        return counts, sums, own

    def _root(self, scatter: Eigen, units: Tensor | None) -> Tensor:
        ridge = _ridge(torch.cat([scatter.values, scatter.left_out]), self._gram.rows)
        root = scatter.vectors * (scatter.values + ridge).rsqrt()
        if self._exact:  # The kernel is not invariant to rotations, and this root is unique.
            root = root @ scatter.vectors.T
        return root if units is None else root / units[:, None]


def _ridge(eigenvalues: Tensor, rows: int) -> float:
    """The least shrinkage that leaves Σ λ/(λ + ridge) at most a tenth of the rows.

    With that sum at a share s of the rows, held-out inliers have about 1/(1 − s) times the
    squared whitened distance of the fitted ones. It is found precisely, because a relative distance
    is a small difference of two large ones, each with its own ridge.
    """
    ridge = _RIDGE * eigenvalues.mean().item() or 1.0
    for factor in (2, 1.1, 1.01, 1.001, 1.0001):
        while (eigenvalues / (eigenvalues + factor * ridge)).sum() > _DIMENSIONS_PER_ROW * rows:
            ridge *= factor
    return ridge
