"""Eq. 8: v(x) = Σₗ σₗ²·k(hₗ, hₗ), read off a forward pass that is made anyway.

The activations hₗ at each tap are summarised (`views`) and normalised (`spaces`). The kernel's
diagonal is mean(|z|³)/3, so a space folds σ² into its normaliser by `kernels.gain`, and what is
left is `kernels.sum_of_cubes`.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._core.likelihoods import class_logits
from rgpr._core.precision import result
from rgpr._data.nested import Inputs
from rgpr.posteriors.base import BaseMethod
from rgpr.prediction import Outputs
from rgpr.residual.reading import Reader
from rgpr.residual.spaces.space import Space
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
        self._reader, self._space = Reader(plan), space
        self._shares = None if shares is None or len(shares) == 1 else Constants({"shares": shares})

    def total(
        self, base: BaseMethod, x: Inputs, samples: int | None, seed: int
    ) -> tuple[Outputs, Tensor]:
        """The base's outputs, and v, (n, 1)."""
        outputs, parts, predicted = self._read(base, x, samples, seed)
        return outputs, result(self._space.total(parts, predicted))

    def each(self, base: BaseMethod, x: Inputs, seed: int) -> tuple[Outputs, Tensor]:
        """The base's outputs, and each tap's part of v, (n, taps)."""
        outputs, parts, predicted = self._read(base, x, None, seed)
        return outputs, result(self._space.terms(parts, predicted))

    def each_alone(self, base: BaseMethod, x: Inputs) -> Tensor:
        """Those parts without the base's outputs, which may cost many passes."""
        return result(self._space.terms(*self._read_alone(base, x)))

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
        outputs, parts = self._reader.during(run, x, network, self._space.read)
        return outputs, parts, _predicted(outputs.mean, base, self._space.needs_class)

    def _read_alone(self, base: BaseMethod, x: Inputs) -> tuple[list[Tensor], Tensor | None]:
        run = partial(_mean, base, self._space.needs_class)
        mean, parts = self._reader.during(run, x, base.mean_network, self._space.read)
        return parts, _predicted(mean, base, self._space.needs_class)


def learn_constants(
    plan: Plan, space: type[Space], base: BaseMethod, inputs: Iterable[Inputs]
) -> list[Constants]:
    """Where the data lie at each tap, from one pass over them."""
    reader, statistics = Reader(plan), [space.statistics(tap) for tap in plan.taps]

    def observe(index: int, h: Activations) -> Tensor:
        statistics[index].add(h)
        return h.values.new_empty(len(h.values))

    for x in inputs:
        mean, _ = reader.during(
            partial(_mean, base, space.needs_class), x, base.mean_network, observe
        )
        predicted = _predicted(base.intake.finite(mean), base, space.needs_class)
        classes = 1 if predicted is None else class_logits(mean).shape[1]
        for each in statistics:
            each.end_batch(torch.zeros(len(x)).long() if predicted is None else predicted, classes)
    constants = [each.constants() for each in statistics]
    for tensor in (tensor for each in constants for tensor in each.values()):
        base.intake.finite(tensor)
    return constants


def _mean(base: BaseMethod, needs_class: bool, x: Inputs) -> Tensor:
    """Run the mean network. Only a space that needs the class pays for a GP's own mean."""
    return base.central_outputs(x) if needs_class or base.mean_network is None else base.forward(x)


def _predicted(mean: Tensor, base: BaseMethod, needed: bool) -> Tensor | None:
    return (
        class_logits(mean).argmax(dim=1) if needed and base.likelihood == "classification" else None
    )
