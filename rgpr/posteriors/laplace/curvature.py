"""What last-layer Laplace learns from the training passes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rgpr._core.moments import WIDE, Columns
from rgpr._core.precision import double
from rgpr._core.rare import Support, keys_of
from rgpr._passes.record import Pass
from rgpr.likelihoods import Likelihood
from rgpr.likelihoods.noise import Residuals
from rgpr.posteriors.laplace.structures import STRUCTURES
from rgpr.statistics.gram import Gram, compact
from rgpr.statistics.statistic import Statistic


class Curvature(Statistic):
    """The last layer's Gauss-Newton matrix H, at a noise of 1. Its buffers decompose that.

    Args:
        family: The likelihood.
        structure: Of H.
        bias: Whether the layer has one.
        in_units: Whether a few features are each measured in their own unit, as a table's are.
        exact: Whether the Kronecker factor is kept whole, even of a wide layer and of features
            that few rows use. See `Gram`.

    Attributes:
        units: Those units, once it is finalized.
        residuals: Of a regression.
    """

    def __init__(
        self, family: Likelihood, structure: str, *, bias: bool, in_units: bool, exact: bool
    ) -> None:
        super().__init__()
        self._family, self._bias, self._in_units, self._exact = family, bias, in_units, exact
        self._structure: Any = STRUCTURES[structure]
        self._gram = Gram(exact=exact) if structure == "kron" else None
        self._columns, self._sums, self._rows = Columns(), list[Tensor](), 0
        self._support: Support | None = None
        self.residuals = Residuals() if family.HAS_NOISE else None

    def update(self, seen: Pass) -> None:
        """Add one batch's terms to H."""
        assert seen.features is not None
        features, hessian = double(seen.features), self._family.hessian(double(seen.outputs), None)
        terms = self._structure.terms(features, *hessian, self._bias)
        self._sums = [*map(Tensor.add_, self._sums, terms)] or terms
        self._rows += len(features)
        if self._gram is not None:
            self._gram.add(features)
        if not self._exact:
            self._support = self._support or Support(features.shape[1])
            self._support.add(features != 0, keys_of(features))
        if self._in_units and features.shape[1] < WIDE:
            self._columns.add(features)
        if self.residuals is not None:
            self.residuals.add(seen.outputs, seen.known_targets)

    def finalize(self) -> None:
        """Decompose H."""
        sums, self._sums = self._sums, []
        self.units = self._columns.units if self._columns.rows else None
        if self._gram is not None:
            rare = None if self._support is None else self._support.rare
            inputs, self._gram = self._gram.decomposed(self._rows, self.units, rare=rare), None
            self.store(**self._structure.decompose(sums, inputs, self._bias))
            bases = () if self._exact else ("input_basis", "output_basis")
            self.store(**{name: compact(self[name]) for name in bases})
            return
        if self.units is not None:
            sums = self._structure.in_units(sums, self.units.to(sums[0]), self._bias)
        self.store(**self._structure.decompose(sums))
