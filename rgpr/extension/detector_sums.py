"""Learning each detector from the training passes."""

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.extension.detectors import Clusters, Direction, Fence, direction, length, thinned
from rgpr.precision import double, eigen
from rgpr.sums.moments import ColumnUnits
from rgpr.sums.rare import FEWEST, first_copies, without_products
from rgpr.sums.sample import RowSample
from rgpr.sums.whitening import Scatter, Whitening

_FLOOR = 0.01  # A hidden unit's variance is at least this share of the mean one.
_CANDIDATES = 2**19  # numbers, of the examples that may turn out to be the farthest
_CLUSTERED = 4096  # rows
_CENTRES = 256
_ROUNDS = 10  # of k-means


class DirectionSums:
    """The scatter of the directions within their classes."""

    def __init__(self, classes: int, *, is_table: bool) -> None:
        self._scatter = Scatter(classes, exact=False)
        self._columns = ColumnUnits() if is_table else None
        self._shortest = 0.0

    def add(self, summary: Tensor, classes: Tensor | None) -> None:
        if self._columns is not None:
            self._columns.add(summary)
        elif not self._shortest:  # It is a power of two, so that rounding cannot change it.
            usual = length(double(summary)).mean().nan_to_num(0, 0).clamp(min=1e-20)
            self._shortest = (usual / 16).log2().round().exp2().item()
        self._scatter.add(direction(summary, self._shortest), classes)

    def finished(self, *, overall: bool) -> tuple[Direction, list[Whitening]]:
        """With the whitening for one class too, if that is wanted."""
        units = None if self._columns is None else self._columns.units
        within, *more = self._scatter.whitenings(units, overall=overall)
        return Direction(within, self._shortest), more


class FenceSums:
    """Finds the centre and the farthest example in one pass, with a fixed amount of memory.

    The centre is known only at the end. So whenever the store is full, it keeps the half that is
    farthest from the centre so far.
    """

    def __init__(self, *, pooled: bool, is_input: bool) -> None:
        self._pooled, self._is_input = pooled, is_input
        self.columns = ColumnUnits()
        self._stored = 0

    def add(self, summary: Tensor) -> None:
        if not self.columns.rows:
            size = summary.shape[1]
            self._store = double(summary[:1]).new_empty(max(256, _CANDIDATES // size), size)
        self.columns.add(summary)
        half = len(self._store) // 2
        for rows in summary.to(self._store.device).split(half):
            if self._stored + len(rows) > len(self._store):
                self._store[:half] = self._store[self._lengths().topk(half).indices]
                self._stored = half
            self._store[self._stored : self._stored + len(rows)] = rows
            self._stored += len(rows)

    def finished(self) -> Fence:
        centre, spread = self._centre_and_spread()
        scale = 1 / spread / (self._lengths().max().item() or 1.0)
        return Fence(scale, -scale * centre)

    def _lengths(self) -> Tensor:
        centre, spread = (each.to(self._store.device) for each in self._centre_and_spread())
        return length((self._store[: self._stored] - centre).div_(spread))[:, 0]

    def _centre_and_spread(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.columns.mean, self.columns.variance
        if self._pooled:  # The summary has each channel's mean, and then each one's deviation.
            (mean, deviation), (of_mean, of_deviation) = mean.chunk(2), variance.chunk(2)
            variance = (of_mean + deviation.square() + of_deviation).repeat(2)
            mean = torch.cat([mean, torch.zeros_like(mean)])
        elif self._is_input:
            return mean, self.columns.units
        if not self._is_input:
            variance = variance + _FLOOR * variance.mean()
        return mean, variance.sqrt().where(variance > 1e-60, 1.0)


class ClusterSums:
    """A random sample of the features, which is clustered at the end."""

    def __init__(self) -> None:
        self._sample = RowSample(_CLUSTERED)

    def add(self, summary: Tensor) -> None:
        self._sample.add(functional.normalize(thinned(summary)))

    def finished(self) -> Clusters:
        rows = self._sample.blocks()[0].nan_to_num(0, 0, 0)
        # Rounding errors must change neither which rows are distinct nor their order.
        rows = rows[first_copies(rows.round(decimals=4))]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        rows = rows[order[:_CLUSTERED]]
        centres, members = _k_means(rows)
        rest = rows - centres[members]
        rare = rows.count_nonzero(dim=0) < FEWEST
        values, vectors = eigen(without_products(rest.T @ rest / len(rest), rare))
        # Few rows leave most directions unseen, so the mean variance is added in each.
        whitening = vectors * (values + (values.mean().item() or 1.0)).rsqrt()
        return Clusters(whitening, centres @ whitening)


def _k_means(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The centres for shuffled rows, and each row's. Clusters that are too small are dissolved."""
    centres = rows[: max(1, min(_CENTRES, len(rows) // FEWEST))]
    for _ in range(_ROUNDS):
        centres, members = _means(rows, torch.cdist(rows, centres).argmin(dim=1))
    distances = torch.cdist(rows, centres)
    while True:
        sizes = members.bincount(minlength=len(centres)).double()
        smallest = sizes.where(sizes > 0, torch.inf).argmin()
        if sizes[smallest] >= min(FEWEST, len(rows)):
            return _means(rows, members)
        distances[:, sizes == 0] = distances[:, smallest] = torch.inf
        members = members.where(members != smallest, distances.argmin(dim=1))


def _means(rows: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Of the clusters that have members, and each row's number among those."""
    members = members.unique(return_inverse=True)[1]
    sizes = members.bincount()[:, None]
    sums = rows.new_zeros(len(sizes), rows.shape[1]).index_add(0, members, rows)
    return sums / sizes, members
