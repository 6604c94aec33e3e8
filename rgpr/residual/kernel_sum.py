"""Eq. 8 of the paper: v(x) = Σₗ σₗ²·k(hₗ, hₗ), where hₗ is what the network has at tap l."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Plan
from rgpr._passes.taps.views import Activations
from rgpr.likelihoods import Likelihood
from rgpr.residual import tuning
from rgpr.residual.spaces.raw import Raw
from rgpr.residual.spaces.standardized import Standardized
from rgpr.residual.spaces.whitened import Whitened
from rgpr.statistics.term import Goal, Scores, Tapped, Term, Training


class KernelSum(Term):
    """One `Space` for each tap normalises its activations, and gives their term of the sum."""

    def __init__(self, plan: Plan, family: Likelihood) -> None:
        super().__init__(plan, family)
        self.parts = [self.KINDS[0](tap) for tap in plan.taps]

    def forward(self, seen: Pass) -> Scores:
        """Eq. 8."""
        terms = self.measure(seen)
        return Scores(terms.sum(dim=1, keepdim=True), terms)

    def measure(self, seen: Pass) -> Tensor:
        """σₗ²·k(hₗ, hₗ) for each tap, (n, taps)."""
        pairs = zip(self.parts, self.variances, strict=True)
        return torch.cat([space.forward(seen, variance) for space, variance in pairs], dim=1)

    def observe(self, index: int, h: Activations) -> Tensor:
        """Hand the activations to the tap's space."""
        return self.parts[index].observe(h)  # type: ignore[no-any-return]

    def keep(self, index: int, h: Activations) -> Tensor:
        """Hand the activations to the tap's space."""
        return self.parts[index].keep(h, self.variances[index])  # type: ignore[no-any-return]

    def spelt_out(self, variance: float | list[float]) -> list[float]:
        """One for each tap."""
        names = [tap.name for tap in self.plan.taps]
        values = variance if isinstance(variance, list) else [variance] * len(names)
        if len(values) != len(names):
            raise ValueError(
                f"variance has {len(values)} numbers for the {len(names)} taps {names}: give one "
                "number, or one per tap."
            )
        return values

    def started(self, variances: list[float] | None, training: Training) -> Self:
        """By default the taps add equal and small shares on the training data."""
        if variances is not None:
            return self.with_variances(variances)
        return self._with(*tuning.automatic(self.family, training))

    def default_objective(self, objective: str | None, outliers: bool, tolerance: object) -> str:
        """Eq. 12 if there are classes."""
        return self.family.OBJECTIVES[0]

    def tuned(self, inliers: Tapped, outliers: Tapped | None, goal: Goal) -> Self:
        """Minimise the objective over all σₗ² together."""
        return self._with(tuning.tuned(inliers, outliers, goal), inliers.shares)

    def _with(self, variances: Tensor, shares: Tensor) -> Self:
        return self.with_variances(variances.tolist(), shares=shares)


class RawSum(KernelSum):
    """As in the paper's formulas."""

    KINDS, NEEDS_CLASS = (Raw,), False


class StandardizedSum(KernelSum):
    """As in the paper's experiments."""

    KINDS, NEEDS_CLASS = (Standardized,), False


class WhitenedSum(KernelSum):
    """This project's variant."""

    KINDS = (Whitened,)
