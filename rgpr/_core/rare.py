"""Finding the columns that only a few rows use, since a sum over those would give the rows away."""

from __future__ import annotations

import torch
from torch import Tensor

FEWEST = 5  # distinct rows, from which anything in a saved file may be computed
_ROUNDING = 1e-5  # of a key, which one row may get in different batches


class Support:
    """Counts the distinct rows that use each column, up to `FEWEST`."""

    def __init__(self, columns: int) -> None:
        self._keys = torch.full((FEWEST, columns), -1.0, dtype=torch.float64)  # the largest ones

    @property
    def counts(self) -> Tensor:
        """For each column."""
        return (self._keys >= 0).sum(dim=0)

    @property
    def rare(self) -> Tensor:
        """Whether each column has fewer than `FEWEST`."""
        return self._keys[-1] < 0

    def add(self, used: Tensor, keys: Tensor) -> None:
        """Take in which columns each row uses, (n, columns), and a key that its copies share."""
        if not self.rare.any():
            return
        used = used.cpu()
        columns = self.rare & used.any(dim=0)
        new = keys.cpu().double()[:, None].where(used[:, columns], -1.0)
        candidates = torch.cat([self._keys[:, columns], new])
        for place in range(FEWEST):
            largest = candidates.amax(dim=0)
            self._keys[place, columns] = largest
            candidates = candidates.where(candidates < (1 - _ROUNDING) * largest, -1.0)


def keys_of(rows: Tensor) -> Tensor:
    """A number for each row of a matrix, which only its copies are likely to share."""
    weights = torch.arange(2, 2 + rows.shape[1], device=rows.device).to(rows.dtype).sqrt()
    return rows.abs() @ weights


def without_products(products: Tensor, rare: Tensor) -> Tensor:
    """A sum of xxᵀ in which the rare columns keep only their own squares.

    If one row alone uses a column, that column of the sum is a multiple of the whole row.
    """
    kept = (~rare).outer(~rare).fill_diagonal_(True)
    return products.where(kept, 0.0)
