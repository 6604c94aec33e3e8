"""One layer's Kronecker-factored Gaussian.

The curvature of the weights is G ⊗ A and that of the bias is G, where A is the mean of aaᵀ and G
the sum of ggᵀ over rows and positions (see `layers`). Both are stored by their eigenvalues and
eigenvectors, per group of channels: "input_values", "input_basis", "output_values", "output_basis",
and "bias_values" if there is a bias.

Shapes throughout: a is (n, groups, inputs, positions) and g is (n, groups, k, outputs, positions).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._core.precision import double, eigen

_CHUNK = 2**21  # elements of a Jacobian block that exist at once

# Part of the Jacobian in the eigenbasis, (n, k, p), and its p posterior variances given a prior.
_Block = tuple[Tensor, Callable[[float], Tensor]]


class Sums:
    """The running sums behind A and G."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self._count = 0

    def add(self, a: Tensor, g: Tensor, real: Tensor | None = None) -> None:
        """Add one batch, without the positions that are not `real`, (n, positions)."""
        a = a if real is None else a * real[:, None, None]
        terms = [_outer_sum(a), _outer_sum(g.transpose(1, 2).flatten(0, 1))]
        if self._sums:
            terms = [total.add_(term) for total, term in zip(self._sums, terms, strict=True)]
        self._sums = terms
        self._count += len(a) * a.shape[-1] if real is None else int(real.sum())

    def decompose(self, bias: bool, columns: Tensor | None, targets: Tensor | None) -> Constants:
        """The finished factors, of the weights in the units of any `columns` and `targets`."""
        a, g = self._sums[0].cpu() / self._count, self._sums[1].cpu()
        left = torch.ones_like(g[0, 0]) if targets is None else targets
        right = torch.ones_like(a[0, 0]) if columns is None else 1 / columns
        (a, inputs), (g, outputs) = eigen(a * right.outer(right)), eigen(g * left.outer(left))
        inputs, outputs = right[:, None] * inputs, left[:, None] * outputs
        parts = {
            "input_values": a,
            "input_basis": inputs,
            "output_values": g,
            "output_basis": outputs,
        }
        return Constants(parts | ({"bias_values": g} if bias else {}))


def _outer_sum(vectors: Tensor) -> Tensor:
    """Σ vvᵀ in float64: (n, groups, size, positions) to (groups, size, size)."""
    _, _, size, positions = vectors.shape
    if positions > 4 * size:  # one product per row is then cheaper than a transposed copy
        return double(vectors @ vectors.mT).sum(dim=0)
    flat = vectors.permute(1, 2, 0, 3).flatten(2)
    flat = double(flat) if positions == 1 else flat
    return double(flat @ flat.mT)


def eigenvalues(factors: Constants) -> Iterator[Tensor]:
    """The eigenvalues of the layer's curvature."""
    yield factors["output_values"][:, :, None] * factors["input_values"][:, None]
    if "bias_values" in factors:
        yield factors["bias_values"]


def draw(factors: Constants, prior: float, generator: torch.Generator) -> dict[str, Tensor]:
    """A sample of the weight's and the bias's deviation from their means."""
    weight, *bias = (
        torch.randn(values.shape, generator=generator) * (values + prior).rsqrt().float()
        for values in eigenvalues(factors)
    )
    left, right = factors.like("output_basis", weight), factors.like("input_basis", weight)
    noise = {"weight": left @ weight @ right.mT}
    return noise | ({"bias": left @ bias[0][..., None]} if bias else {})


def covariance(factors: Constants, a: Tensor, g: Tensor, prior: float) -> Tensor:
    """The layer's share of JΣJᵀ (eq. 1), (n, k, k) in float64."""
    blocks = _blocks(factors, a, g)
    total = sum((double((j * spread(prior)) @ j.mT) for j, spread in blocks), torch.zeros(()))
    if a.dtype == torch.float64 or total.isfinite().all():
        return total
    return covariance(factors, double(a), double(g), prior)  # far inputs overflow float32


def variances(factors: Constants, a: Tensor, g: Tensor, priors: list[float]) -> Tensor:
    """The diagonal of `covariance` under each prior, (n, k, priors)."""
    total = torch.zeros(())
    for j, spread in _blocks(factors, a, g):
        total = total + double(j.square() @ torch.cat([spread(p) for p in priors], dim=-2).mT)
    return total


def _blocks(factors: Constants, a: Tensor, g: Tensor) -> Iterator[_Block]:
    """Cut the layer's Jacobian into blocks of bounded size, in which Σ is diagonal."""
    (n, groups, k, outputs, positions), inputs = g.shape, a.shape[2]
    left, right = factors.like("output_basis", g), factors.like("input_basis", a)
    alpha, gamma = factors.like("input_values", a), factors.like("output_values", g)

    if "bias_values" in factors:
        summed = torch.einsum("ngko,goe->nkge", g.sum(dim=-1), left).flatten(2)
        beta = factors.like("bias_values", g).reshape(1, -1)
        yield summed, lambda prior: (beta + prior).reciprocal()

    def inverse(rows: slice, prior: float) -> Tensor:  # (groups, rows, inputs)
        return (gamma[:, rows, None] * alpha[:, None] + prior).reciprocal_()

    if positions == 1:  # the block is g ⊗ a, and the sum over a's coordinates can come first
        squares = torch.einsum("ngi,gie->gne", a[..., 0], right).square()
        yield (
            torch.einsum("ngko,goe->nkge", g[..., 0], left).flatten(2),
            lambda p: (squares @ inverse(slice(None), p).mT).transpose(0, 1).reshape(n, 1, -1),
        )
        return

    a, g = right.mT @ a, left.mT[:, None] @ g

    def block(rows: slice) -> _Block:
        j = (g[:, :, :, rows].flatten(2, 3) @ a.mT).unflatten(2, (k, -1))  # n, group, k, row, input
        return j.transpose(1, 2).flatten(2), lambda prior: inverse(rows, prior).reshape(1, -1)

    step = max(1, _CHUNK // (n * groups * k * inputs))
    yield from (block(slice(start, start + step)) for start in range(0, outputs, step))
