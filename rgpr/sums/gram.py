"""The sum of xxᵀ over rows, and its eigenvectors, at a cost that is linear in the width of x.

Up to 1,024 columns the sum is exact. Of wider rows only its product with 768 fixed directions is
kept, from which the leading eigenvectors follow (the Nyström method). All other eigenvalues are
taken to be equal, and 256 random directions stand for their eigenvectors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rgpr.checks import OVERFLOW
from rgpr.precision import EXACT, double, eigen
from rgpr.sums.rare import without_products

WIDEST, _LEADING = 1024, 768
_LARGE = 2**19  # A fitted matrix of so many numbers is kept in float32.


class Eigen(NamedTuple):
    """For any function f, xᵀf(matrix)x is about Σⱼ f(values[j]) · (x · vectors[:, j])²."""

    values: Tensor  # (k,)
    vectors: Tensor  # (d, k)
    left_out: Tensor  # The d − k other eigenvalues.


class Gram:
    """Takes rows in large blocks. If it need not be `exact`, the first chooses the directions."""

    _directions: Tensor | None = None  # (d, 768)

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact
        self.rows = 0

    def add(self, rows: Tensor) -> None:
        """Take in one block, in the type in which its large products are to be computed."""
        if not self.rows:
            self._start(rows)
        if self._directions is None:
            rows = double(rows)
            self._products.addmm_(rows.T, rows)
        else:
            self._products += double(rows.T @ (rows @ self._directions.to(rows)))
            self._trace += double(rows.square().sum(dim=1)).sum()
        self.rows += len(rows)

    def _start(self, rows: Tensor) -> None:
        size = width = rows.shape[1]
        if not self._exact and size > WIDEST:
            first = EXACT(rows[:_LEADING]).T.nan_to_num(0, 0, 0)
            start = torch.cat([first, _random(size, _LEADING - first.shape[1], seed=0)], dim=1)
            self._directions = torch.linalg.qr(start).Q.float().to(rows.device)
            width = _LEADING
        self._products = double(rows[:1]).new_zeros(size, width)
        self._trace = self._products.new_zeros(())

    def decomposed(
        self, units: Tensor | None, rare: Tensor | None, less: Tensor | None = None
    ) -> Eigen:
        """Of the mean of xxᵀ.

        Args:
            units: Of each column, if there are few.
            rare: The columns whose products with the others would give rows away.
            less: Rows, (n, d), whose own sum of xxᵀ is first taken away.
        """
        products = self._products.cpu()
        if not products.isfinite().all():
            raise ValueError(OVERFLOW)
        if less is None:
            less = products.new_zeros(0, len(products))
        if rare is None:
            rare = torch.zeros(len(products), dtype=torch.bool)
        if self._directions is not None:
            directions = EXACT(self._directions)
            products = (products - less.T @ (less @ directions)) / self.rows
            trace = (self._trace.cpu() - less.square().sum()) / self.rows
            return _nystrom(products, directions, trace, rare)
        products = without_products((products - less.T @ less) / self.rows, rare)
        if units is not None:
            products = products / units.outer(units)
        values, vectors = eigen(products)
        return Eigen(values, vectors, values[:0])


def _nystrom(products: Tensor, directions: Tensor, trace: Tensor, rare: Tensor) -> Eigen:
    core, basis = eigen(directions.T @ products)
    root = products @ (basis * core.where(core > 1e-6 * core.max(), torch.inf).rsqrt())
    root[rare] = 0
    values, rotation = eigen(root.T @ root)
    known = values > 1e-12 * values.max()
    values = values[known]
    vectors = root @ (rotation[:, known] * values.rsqrt())

    others = len(products) - len(values)
    drawn = min(WIDEST - _LEADING, others)
    rest = (trace - values.sum()).clamp(min=0) / others
    random = _random(len(products), drawn, seed=1)
    random = torch.linalg.qr(random - vectors @ (vectors.T @ random)).Q
    vectors = torch.cat([vectors, random * (others / drawn) ** 0.5], dim=1)
    return Eigen(torch.cat([values, rest.expand(drawn)]), vectors, rest.expand(others - drawn))


def compact(matrix: Tensor) -> Tensor:
    """In float32 if it is large. Predictions multiply by it in that type anyway."""
    return matrix.float() if matrix.numel() >= _LARGE else matrix


def _random(rows: int, columns: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, columns, generator=generator).double()
