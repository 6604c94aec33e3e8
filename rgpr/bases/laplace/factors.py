"""One layer's Kronecker-factored Gaussian.

The curvature of the weights is G ⊗ A and that of the bias is G, where A is the mean of aaᵀ and G
the sum of ggᵀ over rows and positions. See `layers` for a and g.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from rgpr.precision import double, eigen
from rgpr.records import Record

_AT_ONCE = 2**21  # elements of the Jacobian
# A part of the Jacobian in the eigenbasis, (n, k, p), and its p posterior variances given a prior.
_Block: TypeAlias = tuple[Tensor, Callable[[float], Tensor]]


class Factors(Record):
    """The eigenvalues and the eigenvectors of A and G, for each group of channels."""

    input_values: Tensor
    input_basis: Tensor
    output_values: Tensor
    output_basis: Tensor
    has_bias: bool

    def eigenvalues(self) -> list[Tensor]:
        """Of the curvature of the weights, and of any bias."""
        weights = self.output_values[:, :, None] * self.input_values[:, None]
        return [weights, self.output_values] if self.has_bias else [weights]

    def draw(self, prior: float, generator: torch.Generator) -> dict[str, Tensor]:
        """A sample of the weight's and the bias's deviation from their means."""
        weight, *bias = (
            torch.randn(values.shape, generator=generator).to(values) * (values + prior).rsqrt()
            for values in self.eigenvalues()
        )
        noise = {"weight": self.output_basis @ weight @ self.input_basis.mT}
        if self.has_bias:
            noise["bias"] = self.output_basis @ bias[0][..., None]
        return noise

    def covariance(self, a: Tensor, g: Tensor, prior: float) -> Tensor:
        """The layer's share of JΣJᵀ (eq. 1), (n, k, k) in float64."""
        total = torch.zeros(())
        for jacobian, variances in self._blocks(a, g):
            total = total + double((jacobian * variances(prior)) @ jacobian.mT)
        return total

    def variances(self, a: Tensor, g: Tensor, priors: list[float]) -> Tensor:
        """The diagonal of `covariance` under each prior, (n, k, priors)."""
        total = torch.zeros(())
        for jacobian, variances in self._blocks(a, g):
            each = torch.cat([variances(prior) for prior in priors], dim=-2)
            total = total + double(jacobian.square() @ each.mT)
        return total

    def _blocks(self, a: Tensor, g: Tensor) -> Iterator[_Block]:
        """Cut the layer's Jacobian into blocks of bounded size, in which Σ is diagonal."""
        n, groups, k, outputs, positions = g.shape
        left, right = self.output_basis, self.input_basis

        def inverse(rows: slice, prior: float) -> Tensor:  # (groups, rows, inputs)
            values = self.output_values[:, rows, None] * self.input_values[:, None]
            return (values + prior).reciprocal_()

        summed = torch.einsum("ngko,goe->nkge", g.sum(dim=-1), left).flatten(2)
        if self.has_bias:
            yield summed, lambda prior: 1 / (self.output_values.reshape(1, -1) + prior)
        if positions == 1:  # The block is g ⊗ a, so the sum over a's coordinates can come first.
            squares = torch.einsum("ngi,gie->gne", a[..., 0], right).square()

            def by_row(prior: float) -> Tensor:
                return (squares @ inverse(slice(None), prior).mT).transpose(0, 1).reshape(n, 1, -1)

            yield summed, by_row
            return
        a, g = right.mT @ a, left.mT[:, None] @ g
        step = max(1, _AT_ONCE // (n * groups * k * a.shape[2]))
        for start in range(0, outputs, step):
            rows = slice(start, start + step)
            block = g[:, :, :, rows].flatten(2, 3) @ a.mT
            block = block.unflatten(2, (k, -1)).transpose(1, 2).flatten(2)
            yield block, partial(lambda rows, prior: inverse(rows, prior).reshape(1, -1), rows)


class FactorSums:
    """The running sums behind A and G."""

    def __init__(self) -> None:
        self._a = self._g = torch.zeros(())
        self._count = 0

    def add(self, a: Tensor, g: Tensor, real: Tensor | None) -> None:
        """Add one batch, without the positions that are not `real`, (n, positions)."""
        self._count += len(a) * a.shape[-1] if real is None else int(real.sum())
        self._a = _outer_sum(a if real is None else a * real[:, None, None]).add_(self._a)
        self._g = _outer_sum(g.transpose(1, 2).flatten(0, 1)).add_(self._g)

    def finished(self, has_bias: bool, columns: Tensor | None, targets: Tensor | None) -> Factors:
        """In the units of any `columns` that the layer reads, and `targets` that it gives."""
        a, g = self._a.cpu() / self._count, self._g.cpu()
        right = torch.ones_like(a[0, 0]) if columns is None else 1 / columns
        left = torch.ones_like(g[0, 0]) if targets is None else targets
        input_values, inputs = eigen(a * right.outer(right))
        output_values, outputs = eigen(g * left.outer(left))
        inputs, outputs = right[:, None] * inputs, left[:, None] * outputs
        return Factors(input_values, inputs, output_values, outputs, has_bias)


def _outer_sum(vectors: Tensor) -> Tensor:
    """Σ vvᵀ in float64: from (n, groups, size, positions) to (groups, size, size)."""
    _, _, size, positions = vectors.shape
    if positions > 4 * size:  # One product for each row is then cheaper than a transposed copy.
        return double(vectors @ vectors.mT).sum(dim=0)
    flat = vectors.permute(1, 2, 0, 3).flatten(2)
    if positions == 1:
        flat = double(flat)
    return double(flat @ flat.mT)
