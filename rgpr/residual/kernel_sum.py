"""Eq. 8 of the paper: v(x) = Σₗ σₗ²·k(hₗ, hₗ), where hₗ is what the network has at tap l."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from rgpr.formula import Scores
from rgpr.intake.data.batches import Data
from rgpr.intake.passes import Pass
from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Plan, Tap
from rgpr.likelihoods import Likelihood
from rgpr.predictor import Predictor
from rgpr.residual import tuning
from rgpr.residual.space_sums import SPACES
from rgpr.residual.spaces import Space
from rgpr.residual.tunable import Goal, Training, Tunable, Variance


class KernelSum(Tunable):
    """Each tap has a `Space`, which normalises its activations and gives its term of the sum."""

    spaces: dict[str, Space]
    variances: dict[str, float]  # σₗ²

    def scores(self, seen: Pass) -> Scores:
        """Eq. 8."""
        terms = self.measure(seen)
        return Scores(terms.sum(dim=1, keepdim=True), terms)

    def measure(self, seen: Pass) -> Tensor:
        """σₗ²·k(hₗ, hₗ) for each tap, (n, taps)."""
        terms = [
            space.term(seen.taps[name], seen.predicted, self.variances[name])
            for name, space in self.spaces.items()
        ]
        return torch.cat(terms, dim=1)

    def keep(self, tap: Tap, h: Activations) -> Tensor:
        return self.spaces[tap.name].keep(tap, h, self.variances[tap.name])

    @property
    def variance(self) -> list[float]:
        return list(self.variances.values())

    def with_variance(self, variance: Variance) -> Self:
        names = list(self.spaces)
        values = variance if isinstance(variance, list) else [variance] * len(names)
        if len(values) != len(names):
            raise ValueError(
                f"variance has {len(values)} numbers for the {len(names)} taps {names}: give one "
                "number, or one per tap."
            )
        return replace(self, variances=dict(zip(names, values, strict=True)))

    def started(
        self, base: Predictor, training: Training, rows: int, variance: Variance | None
    ) -> Self:
        if variance is not None:
            return self.with_variance(variance)
        variances, shares = tuning.automatic(base.changed(residual=self), training())
        return replace(self, shares=shares).with_variance(variances.tolist())

    def objective(self, likelihood: Likelihood, asked: str | None, with_more: bool) -> str:
        return likelihood.OBJECTIVES[0] if asked is None else asked

    def tuned(self, base: Predictor, validation: Data, outliers: Data, goal: Goal) -> Self:
        predictor = base.changed(residual=self.with_variance(1.0))
        inliers, far = tuning.measured(predictor, self.plan, validation, outliers, goal)
        variances = tuning.tuned(inliers, far, goal)
        return replace(self, shares=inliers.shares).with_variance(variances.tolist())


class KernelSums:
    """Learns the space of each tap. `kind` is the `taps` of `RGPR`."""

    def __init__(self, kind: str, base: Predictor, plan: Plan) -> None:
        if kind == "raw":  # Its kernel sees the inputs just as they are.
            plan = replace(plan, taps=[replace(tap, origin=None) for tap in plan.taps])
        self.plan = plan
        self._sums = {tap.name: SPACES[kind](tap, base.exclusive_classes()) for tap in plan.taps}

    def keep(self, tap: Tap, h: Activations) -> Tensor:
        return self._sums[tap.name].observe(h)

    def add(self, seen: Pass) -> None:
        for name, sums in self._sums.items():
            sums.add(seen.taps[name], seen.predicted)

    def finished(self) -> KernelSum:
        spaces = {name: self._sums.pop(name).finished() for name in list(self._sums)}
        return KernelSum(self.plan, None, spaces, dict.fromkeys(spaces, 1.0))
