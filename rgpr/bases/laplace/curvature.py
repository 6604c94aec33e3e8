"""The last layer's Gauss-Newton matrix, H = Σₙ Λₙ ⊗ φₙφₙᵀ, in three structures.

φ is the layer's input, with a 1 at its end if the layer has a bias. Λ = diag(d) − qqᵀ is the
Hessian of the NLL in the outputs. H is stored by its eigenvalues, as (outputs, features).
"""

from dataclasses import replace
from typing import Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.intake.passes import Pass
from rgpr.likelihoods import Likelihood
from rgpr.precision import double, eigen
from rgpr.records import Record
from rgpr.sums.gram import Gram, compact
from rgpr.sums.moments import WIDE, ColumnUnits
from rgpr.sums.rare import Support, keys_of

STRUCTURES = ("kron", "full", "diag")
_FULL_LIMIT = 8192  # weights
_KRONECKER_LIMIT = 16_384  # outputs


class Factored(Record):
    """H whose eigenvectors are products of one for the outputs and one for the features.

    That holds for H ≈ (Σₙ Λₙ) ⊗ mean(φφᵀ), with the bias as a block of its own as in
    laplace-torch. It also holds for the diagonal of H, whose bases are the identity, or None.
    """

    eigenvalues: Tensor
    input_basis: Tensor | None = None
    output_basis: Tensor | None = None

    def scaled(self, factors: Tensor) -> Self:
        """A regression's H, whose outputs are independent, with each one's share multiplied."""
        values = self.eigenvalues
        if self.output_basis is not None:
            values = self.output_basis.double().square() @ values
        return replace(self, eigenvalues=factors[:, None] * values, output_basis=None)


class Full(Record):
    """H itself."""

    eigenvalues: Tensor
    basis: Tensor  # (outputs, features, eigenvectors)

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        """From H as (outputs, features, outputs, features)."""
        shape = matrix.shape[:2]
        values, vectors = eigen(matrix.reshape(shape.numel(), -1))
        return cls(values.reshape(shape), vectors.reshape(*shape, -1))

    def scaled(self, factors: Tensor) -> Self:
        if len(factors) == 1:
            return replace(self, eigenvalues=factors * self.eigenvalues)
        root = self.basis * (factors[:, None, None] * self.eigenvalues.flatten()).sqrt()
        return self.of(torch.tensordot(root, root, dims=([2], [2])))


Curvature: TypeAlias = Factored | Full


class CurvatureSums:
    """Sums H over training passes, at a noise of 1.

    Args:
        likelihood: It gives Λ.
        layer: The last one.
        structure: Of H.
        in_units: Whether a few features are each measured in their own unit, as a table's are.
        exact: Whether the features' Kronecker factor is kept whole, even of a wide layer and of
            features that few rows use. See `Gram`.
    """

    def __init__(
        self, likelihood: Likelihood, layer: nn.Linear, structure: str, in_units: bool, exact: bool
    ) -> None:
        require_small(layer, structure)
        self._likelihood, self._structure, self._exact = likelihood, structure, exact
        self._bias = layer.bias is not None
        self._gram, self._support = Gram(exact=exact), Support(layer.in_features)
        self._columns = ColumnUnits() if in_units and layer.in_features < WIDE else None
        self._sum: Tensor | None = None

    def add(self, seen: Pass) -> None:
        assert seen.features is not None
        d, q = self._likelihood.hessian(double(seen.outputs))
        if self._structure == "kron":
            term = d.sum(dim=0).diag().addmm_(q.T, q, alpha=-1)
            self._gram.add(seen.features)
        elif self._structure == "diag":
            term = (d - q.square()).T @ self._with_bias(double(seen.features)).square()
        else:
            term = _full_term(self._with_bias(double(seen.features)), d, q)
        self._sum = term if self._sum is None else self._sum.add_(term)
        if not self._exact:
            self._support.add(seen.features != 0, keys_of(seen.features))
        if self._columns is not None:
            self._columns.add(seen.features)

    def finished(self) -> tuple[Curvature, Tensor | None]:
        """H, and the units of the features in which it is measured."""
        assert self._sum is not None
        total, units = self._sum.cpu(), None if self._columns is None else self._columns.units
        if self._structure == "kron":
            inputs = self._gram.decomposed(units, None if self._exact else self._support.rare)
            values, outputs = eigen(total)
            bases = [each if self._exact else compact(each) for each in (inputs.vectors, outputs)]
            return Factored(values[:, None] * self._with_bias(inputs.values), *bases), units
        each = torch.ones(total.shape[-1]).double() if units is None else self._with_bias(units)
        if self._structure == "diag":
            return Factored((total / each.square()).clamp(min=0)), units
        return Full.of(total / each[:, None, None] / each), units

    def _with_bias(self, features: Tensor) -> Tensor:
        return functional.pad(features, (0, 1), value=1.0) if self._bias else features


def _full_term(features: Tensor, d: Tensor, q: Tensor) -> Tensor:
    mixed = q[:, :, None] * features[:, None]  # (n, outputs, features)
    total: Tensor = torch.tensordot(-mixed, mixed, dims=([0], [0]))
    for output, weight in enumerate(d.T):
        total[output, :, output] += features.T @ (weight[:, None] * features)
    return total


def require_small(layer: nn.Linear, structure: str) -> None:
    """Refuse a matrix that would be too large to decompose."""
    outputs = layer.out_features
    size = outputs * (layer.in_features + (layer.bias is not None))
    if structure == "full" and size > _FULL_LIMIT:
        raise ValueError(
            f"structure='full' is limited to {_FULL_LIMIT:,} last-layer weights. These {size:,} "
            f"would need about {4 * 8 * size**2 / 1e9:,.1f} GB of memory: use structure="
            f"{'kron' if outputs <= _KRONECKER_LIMIT else 'diag'!r}."
        )
    if structure == "kron" and outputs > _KRONECKER_LIMIT:
        raise ValueError(
            f"structure='kron' is limited to {_KRONECKER_LIMIT:,} outputs. These {outputs:,} would "
            f'need about {6 * 8 * outputs**2 / 1e9:,.0f} GB of memory: use structure="diag".'
        )
