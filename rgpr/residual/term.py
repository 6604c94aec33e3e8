"""Eq. 8: v(x) = Σₗ σₗ²·k(hₗ, hₗ), read off a forward pass that is made anyway.

The activations hₗ at each tap are summarised (`views`) and normalised (`spaces`). The kernel's
diagonal is mean(|z|³)/3, so a space folds σ² into its normaliser by `kernels.gain`, and what is
left is `kernels.sum_of_cubes`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._core.likelihoods import class_logits
from rgpr._core.outputs import Outputs
from rgpr._core.precision import MODE, result
from rgpr._data.nested import Inputs
from rgpr.posteriors.base import BaseMethod
from rgpr.residual.reading import Reader
from rgpr.residual.spaces.space import Scores, Space
from rgpr.residual.taps import Plan
from rgpr.residual.views import Activations


class Term:
    """The residual variance, for one choice of each σ².

    Args:
        plan: Where it reads.
        space: What the kernel sees there, with σ² folded in.
        shares: How much of the residual each output of a regression gets, if not all alike.
    """

    def __init__(self, plan: Plan, space: Space, shares: Tensor | None) -> None:
        self.reader, self.space = Reader(plan), space
        self._shares = None if shares is None or len(shares) == 1 else Constants({"shares": shares})

    def total(
        self, base: BaseMethod, x: Inputs, samples: int | None, seed: int
    ) -> tuple[Outputs, Scores]:
        """The base's outputs, and v."""
        outputs, parts, predicted = self._read(base, x, samples, seed)
        residual, by_tap, novelty = self.space.scores(
            parts, predicted, outputs.mean, by_tap=not MODE.shipped
        )
        return outputs, Scores(result(residual), by_tap, novelty)

    def each(self, base: BaseMethod, x: Inputs, seed: int) -> tuple[Outputs, Tensor]:
        """The base's outputs, and each tap's part of v, (n, taps)."""
        outputs, parts, predicted = self._read(base, x, None, seed)
        return outputs, result(self.space.terms(parts, predicted))

    def each_alone(self, base: BaseMethod, x: Inputs) -> Tensor:
        """Those parts without the base's outputs, which may cost many passes."""
        return result(self.space.terms(*self._read_alone(base, x)))

    def shared_out(self, residual: Tensor) -> Tensor:
        """V in each output's own unit."""
        return (
            residual if self._shares is None else residual * self._shares.like("shares", residual)
        )

    def _read(
        self, base: BaseMethod, x: Inputs, samples: int | None, seed: int
    ) -> tuple[Outputs, list[Tensor], Tensor | None]:
        if not base.single_pass:
            return base.outputs(x, samples, seed), *self._read_alone(base, x)
        run, network = partial(base.outputs, samples=samples, seed=seed), base.mean_network
        outputs, parts = self.reader.during(run, x, network, self.space.read)
        return outputs, parts, predicted_class(outputs.mean, base, self.space.needs_class)

    def _read_alone(self, base: BaseMethod, x: Inputs) -> tuple[list[Tensor], Tensor | None]:
        run = partial(_mean, base, self.space.needs_class)
        mean, parts = self.reader.during(run, x, base.mean_network, self.space.read)
        return parts, predicted_class(mean, base, self.space.needs_class)


class Learner:
    """Finds where the data lie at each tap, from one pass over them."""

    def __init__(self, plan: Plan, space: type[Space], base: BaseMethod) -> None:
        self._reader, self._statistics = Reader(plan), space.learners(plan.taps)
        self._base, self._needs_class = base, space.needs_class

    def add(self, x: Inputs, run: Callable[[Inputs], Tensor] | None = None) -> None:
        """Take in one batch. `run` makes the pass and gives the outputs, if not the base."""

        def observe(index: int, h: Activations) -> Tensor:
            self._statistics[index].add(h)
            return h.values.new_empty(len(h.values))

        base, run = self._base, run or partial(_mean, self._base, self._needs_class)
        mean, _ = self._reader.during(run, x, base.mean_network, observe)
        predicted = predicted_class(base.intake.finite(mean), base, self._needs_class)
        classes = 1 if predicted is None else class_logits(mean).shape[1]
        for each in self._statistics:
            each.end_batch(torch.zeros(len(x)).long() if predicted is None else predicted, classes)

    def constants(self) -> list[Constants]:
        """Of each tap."""
        constants = [each.constants() for each in self._statistics]
        for tensor in (tensor for each in constants for tensor in each.values()):
            self._base.intake.finite(tensor)
        return constants


def _mean(base: BaseMethod, needs_class: bool, x: Inputs) -> Tensor:
    """Run the mean network. Only a space that needs the class pays for a GP's own mean."""
    return base.central_outputs(x) if needs_class or base.mean_network is None else base.forward(x)


def predicted_class(mean: Tensor, base: BaseMethod, needed: bool) -> Tensor | None:
    """Each row's, if it is `needed` and the base is a classifier."""
    return (
        class_logits(mean).argmax(dim=1) if needed and base.likelihood == "classification" else None
    )
