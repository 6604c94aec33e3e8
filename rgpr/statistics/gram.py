"""The sum of xxᵀ over rows, and its eigenvectors, at a cost that is linear in the width of x.

Up to 1,024 columns the sum is exact. Of wider rows only its product with 768 fixed directions is
kept, from which the leading eigenvectors follow (the Nyström method). All other eigenvalues are
taken to be equal, and 256 random directions stand for their eigenvectors.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rgpr._core.precision import double, eigen, working
from rgpr._core.rare import without_products

EXACT, _LEADING = 1024, 768
_LARGE = 2**19  # numbers, from which a fitted matrix is kept in float32


class Eigen(NamedTuple):
    """For any function f, xᵀf(matrix)x is about Σⱼ f(values[j]) · (x · vectors[:, j])²."""

    values: Tensor  # (k,)
    vectors: Tensor  # (d, k)
    left_out: Tensor  # the d − k other eigenvalues


class Gram:
    """Takes rows in large blocks, of which the first chooses the fixed directions.

    Args:
        exact: Whether to keep the whole sum at any width.
    """

    _products: Tensor | None = None
    _probes: Tensor | None = None  # the fixed directions, (d, 768)

    def __init__(self, *, exact: bool) -> None:
        self._exact = exact

    def add(self, rows: Tensor) -> None:
        """Take in one block."""
        size = rows.shape[1]
        if self._products is None:
            if not self._exact and size > EXACT:
                first = double(rows[:_LEADING]).cpu().T.nan_to_num(0, 0, 0)
                start = torch.cat([first, _random(size, _LEADING - first.shape[1], 0)], dim=1)
                self._probes = working(torch.linalg.qr(start).Q.float().to(rows.device))
            width = size if self._probes is None else _LEADING
            self._products = double(rows[:1]).new_zeros(size, width)
            self._trace = self._products.new_zeros(())
        if self._probes is None:
            self._products.addmm_(double(rows).T, double(rows))
        else:
            rows = rows.to(self._probes.dtype)
            self._products += double(rows.T @ (rows @ self._probes))
            self._trace += double(rows.square().sum(dim=1)).sum()

    def decomposed(
        self,
        rows: float,
        units: Tensor | None,
        less: Tensor | None = None,
        rare: Tensor | None = None,
    ) -> Eigen:
        """Of the mean of xxᵀ.

        Args:
            rows: Their number.
            units: Of each column, if there are few.
            less: Rows, (n, d), whose own sum of xxᵀ is first taken away.
            rare: The columns whose products with the others would give rows away.
        """
        assert self._products is not None
        products, size = self._products.cpu(), len(self._products)
        less = products.new_zeros(0, size) if less is None else less
        probes = None if self._probes is None else self._probes.cpu().double()
        products = (products - less.T @ (less if probes is None else less @ probes)) / rows
        if not products.isfinite().all():  # the caller refuses that
            return Eigen(products[0], products, products[0, :0])
        rare = torch.zeros(size, dtype=torch.bool) if rare is None else rare
        if probes is None:
            products = without_products(products, rare)
            values, vectors = eigen(products if units is None else products / units.outer(units))
            return Eigen(values, vectors, values[:0])
        core, basis = eigen(probes.T @ products)
        root = products @ (basis * core.where(core > 1e-6 * core.max(), torch.inf).rsqrt())
        root[rare] = 0
        values, rotation = eigen(root.T @ root)
        known = values > 1e-12 * values.max()
        values, vectors = values[known], root @ (rotation[:, known] * values[known].rsqrt())
        others, drawn = size - len(values), min(EXACT - _LEADING, size - len(values))
        rest = ((self._trace.cpu() - less.square().sum()) / rows - values.sum()).clamp(
            min=0
        ) / others
        random = _random(size, drawn, 1)
        random = torch.linalg.qr(random - vectors @ (vectors.T @ random)).Q
        vectors = torch.cat([vectors, random * (others / drawn) ** 0.5], dim=1)
        return Eigen(torch.cat([values, rest.expand(drawn)]), vectors, rest.expand(others - drawn))


def compact(matrix: Tensor) -> Tensor:
    """In float32 if it is large. Predictions multiply by it in that type anyway."""
    return matrix.float() if matrix.numel() >= _LARGE else matrix


def _random(rows: int, columns: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, columns, generator=generator).double()
