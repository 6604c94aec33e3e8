"""Finding the columns that only a few rows use, since a sum over those would give the rows away."""

import torch
from torch import Tensor

FEWEST = 5  # Whatever a saved file holds is computed from at least so many distinct rows.
_ROUNDING = 1e-5  # One row may get keys that differ by this much in different batches.


class Support:
    """Counts the distinct rows that use each column, up to `FEWEST`.

    Attributes:
        counts: For each column.
        rare: Whether each column has fewer than that.
    """

    def __init__(self, columns: int) -> None:
        self._keys = torch.full((FEWEST, columns), -1.0, dtype=torch.float64)  # The largest ones.
        self.counts = torch.zeros(columns, dtype=torch.long)
        self.rare = torch.ones(columns, dtype=torch.bool)

    def add(self, used: Tensor, keys: Tensor) -> None:
        """Take in which columns each row uses, (n, columns), and a key that its copies share."""
        if not self.rare.any():
            return
        used = used.cpu()
        columns = self.rare & used.any(dim=0)
        new = keys.cpu().double()[:, None].where(used[:, columns], -1.0)
        candidates = torch.cat([self._keys[:, columns], new])
        for rank in range(FEWEST):
            largest = candidates.amax(dim=0)
            self._keys[rank, columns] = largest
            candidates = candidates.where(candidates < (1 - _ROUNDING) * largest, -1.0)
        self.counts = (self._keys >= 0).sum(dim=0)
        self.rare = self.counts < FEWEST


def keys_of(rows: Tensor) -> Tensor:
    """A number for each row of a matrix, which only its copies are likely to share."""
    weights = torch.arange(2, 2 + rows.shape[1], device=rows.device).to(rows.dtype).sqrt()
    return rows.abs() @ weights


def first_copies(rows: Tensor) -> Tensor:
    """The number of each distinct row's first copy in a matrix, in order."""
    distinct, kinds = rows.unique(dim=0, return_inverse=True)
    first = torch.full((len(distinct),), len(rows))
    return first.scatter_reduce(0, kinds, torch.arange(len(rows)), "amin").sort().values


def distinct(rows: Tensor) -> Tensor:
    """True for the first of each row's copies, even if rounding has changed their last digits."""
    rows = rows - rows.median(dim=0).values
    sizes = rows.abs().where(rows != 0, torch.nan).nanquantile(0.9, dim=0).nan_to_num(1)
    first = torch.zeros(len(rows), dtype=torch.bool)
    first[first_copies((rows / sizes).round(decimals=4))] = True
    return first


def without_products(products: Tensor, rare: Tensor) -> Tensor:
    """A sum of xxᵀ in which the rare columns keep only their own squares.

    If one row alone uses a column, that column of the sum is a multiple of the whole row.
    """
    kept = (~rare).outer(~rare).fill_diagonal_(True)
    return products.where(kept, 0.0)
