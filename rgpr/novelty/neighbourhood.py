"""The distance to the nearest of many small clusters of the training rows' features.

It needs no classes and no head, and nearly matches a search for the nearest neighbour. Unlike that
search it stores no row, since each centre is the mean of several.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core.precision import eigen
from rgpr._core.rare import FEWEST, without_products
from rgpr._passes.data.seen import first_copies
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap
from rgpr.novelty.detector import DISTANCE, Detector, Place
from rgpr.statistics.sample import RowSample

_KEPT = 4096  # rows that are clustered
_CENTRES = 256  # the most clusters
_WIDEST = 4096  # features; of more, every second or third is read
_ROUNDS = 10  # of k-means


class Neighbourhood(Detector):
    """Its buffers are the "whitening" of what the clusters leave, and their whitened "centres"."""

    ROLES = (DISTANCE,)
    WITHOUT_CLASSES = True

    def __init__(self, tap: Tap) -> None:
        super().__init__(tap)
        self._sample = RowSample(_KEPT)

    @classmethod
    def at(cls, place: Place) -> Self | None:
        """The last tap, if that is inside the network."""
        return cls(place.tap) if place.last and place.tap.site is not None else None

    def update(self, seen: Pass) -> None:
        """Keep a random sample."""
        self._sample.add(_directions(seen.taps[self.tap.name]))

    def finalize(self) -> None:
        """Cluster the sample, and forget it."""
        rows = self._sample.take().nan_to_num(0, 0, 0)
        # Rounding errors must change neither which rows are distinct nor their order.
        rows = rows[first_copies(rows.round(decimals=4))]
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_KEPT]]
        centres, members = _clusters(rows)
        rest = rows - centres[members]
        rare = rows.count_nonzero(dim=0) < FEWEST
        values, vectors = eigen(without_products(rest.T @ rest / len(rest), rare))
        whitening = vectors * (values + (values.mean().item() or 1.0)).rsqrt()
        centres = centres @ whitening
        self.store(whitening=whitening, centres=centres.T, squares=centres.square().sum(dim=1))

    def forward(self, seen: Pass) -> Sequence[Tensor]:
        """The whitened distance to the nearest centre."""
        z = self.multiply(_directions(seen.taps[self.tap.name]), "whitening")
        nearest = (self.like("squares", z) - 2 * self.multiply(z, "centres")).argmin(dim=1)
        away = z - self.like("centres", z).T.index_select(0, nearest)
        return [torch.linalg.vector_norm(away, dim=1, keepdim=True)]


def _directions(features: Tensor) -> Tensor:
    return functional.normalize(features[:, :: -(-features.shape[1] // _WIDEST)])


def _clusters(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of k-means on shuffled rows, and each row's. Too small clusters are dissolved."""

    def means(members: Tensor) -> tuple[Tensor, Tensor]:
        members = members.unique(return_inverse=True)[1]
        sizes = members.bincount()[:, None]
        return rows.new_zeros(len(sizes), rows.shape[1]).index_add(
            0, members, rows
        ) / sizes, members

    centres = rows[: max(1, min(_CENTRES, len(rows) // FEWEST))]
    for _ in range(_ROUNDS):
        centres, members = means(torch.cdist(rows, centres).argmin(dim=1))
    distances = torch.cdist(rows, centres)
    while True:
        sizes = members.bincount(minlength=len(centres)).double()
        smallest = sizes.where(sizes > 0, torch.inf).argmin()
        if sizes[smallest] >= min(FEWEST, len(rows)):
            return means(members)
        distances[:, (sizes == 0).index_fill(0, smallest, True)] = torch.inf
        members = members.where(members != smallest, distances.argmin(dim=1))
