"""Structured orthogonal random features (Yu et al., 2016)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.checks import choice
from rgpr.cnngp import masks
from rgpr.cnngp.features import ArcCosineFeatures
from rgpr.cnngp.inference import dropout_kl
from rgpr.kernels import Lengthscale

_SMALLEST = 64  # in fewer dimensions HD₁HD₂HD₃ reaches too few directions, and ΦΦᵀ is biased
_PRIOR_VARIANCE = 0.01  # of a dropout diagonal around its sign


class SORF(ArcCosineFeatures):
    """`RandomFeatures` with Ω = (√d/ℓ)·HD₁HD₂HD₃, in O(d) memory per block of d features.

    H is the orthonormal Hadamard matrix and each D a diagonal of random signs; D₃ acts first.
    Inputs are padded with zeros to d, a power of two of at least 64. Independent blocks are
    stacked until there are `num_features`.

    Args:
        in_features: The width of the input.
        num_features: N.
        variance: The first σ².
        lengthscale: The first ℓ: one number, or one per input.
        diagonals: "fixed" keeps the signs, and "learned" makes them parameters. "dropout" adds
            mask·z to them, where z is learned under the prior N(0, 0.01).
        keep: π of that mask.

    Examples:
        >>> rgpr.cnngp.SORF(2, 128)(x).shape
        torch.Size([300, 128])
    """

    signs: Tensor
    hadamard: Tensor

    def __init__(
        self,
        in_features: int,
        num_features: int,
        *,
        variance: float = 1.0,
        lengthscale: Lengthscale = 1.0,
        diagonals: str = "fixed",
        keep: float = 0.95,
    ) -> None:
        super().__init__(in_features, num_features, variance, lengthscale, keep)
        self.diagonals = choice("diagonals", diagonals, ("fixed", "learned", "dropout"))
        bits = (max(self.in_features, _SMALLEST) - 1).bit_length()
        parts = 2 if bits <= 8 else 3
        self._factors = [2 ** ((bits + i) // parts) for i in range(parts)]
        signs = 2.0 * torch.randint(2, (3, math.ceil(num_features / 2**bits), 2**bits)) - 1
        self.signs = nn.Parameter(signs) if diagonals == "learned" else nn.Buffer(signs)
        if diagonals == "dropout":
            self.offsets = nn.Parameter(self.keep * _PRIOR_VARIANCE**0.5 * torch.randn_like(signs))
        matrix = torch.ones(1, 1)
        while len(matrix) < self._factors[-1]:  # the smaller factors are its top left corners
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        self.hadamard = nn.Buffer(matrix, persistent=False)

    def kl(self) -> Tensor:
        """(π/2)·‖z‖²/0.01 for dropout diagonals; otherwise zero."""
        if self.diagonals != "dropout":
            return self.signs.new_zeros(())
        return dropout_kl(self.offsets, self.keep, _PRIOR_VARIANCE)

    def _project(self, x: Tensor, scale: Tensor) -> Tensor:
        _, blocks, size = self.signs.shape
        # `hadamard` has entries ±1, so three transforms and the √d leave a factor of 1/d.
        scale = functional.pad(scale / size, (0, size - self.in_features))
        x = x if size == self.in_features else functional.pad(x, (0, size - self.in_features))
        h = x.contiguous()[:, None] * (scale * self._diagonal(2, len(x)))
        # Without gradients two buffers take turns: fresh ones would cost more than the products.
        spare = None if torch.is_grad_enabled() else torch.empty_like(h)
        for index in (2, 1, 0):
            if index < 2:
                h = torch.mul(h, self._diagonal(index, len(x)), out=None if spare is None else h)
            h, spare = self._transform(h, spare)
        return h.view(len(x), blocks * size)[:, : self.num_features]

    def _diagonal(self, index: int, rows: int) -> Tensor:
        """D₁, D₂ or D₃ for index 0, 1 or 2: (blocks, d), or one such per row."""
        if self.diagonals != "dropout":
            return self.signs[index]
        offsets = self.offsets[index].expand(rows, -1, -1)
        return self.signs[index] + masks.dropout(offsets, 1 - self.keep, self.training)

    def _transform(self, h: Tensor, spare: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Multiply the last axis by H, the Kronecker product of a few small Hadamard matrices."""
        shape, inner = h.shape, 1
        for size in self._factors:
            matrix = self.hadamard[:size, :size].to(h.dtype)
            rows = h.reshape(-1, size) if inner == 1 else h.reshape(-1, size, inner)
            pair = (rows, matrix) if inner == 1 else (matrix.expand(len(rows), -1, -1), rows)
            product = torch.matmul(*pair, out=None if spare is None else spare.view(rows.shape))
            h, spare, inner = product.view(shape), None if spare is None else h, inner * size
        return h, spare
