"""Base methods that need nothing but one plain pass, so that `rgpr.fit` can share its own."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from rgpr._core.constants import Constants
from rgpr._core.precision import result
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.hooks import Site, attach
from rgpr._passes.network.results import with_masked_classes_raised
from rgpr._passes.network.running import call_for_any_shape, features_and_outputs, prepare
from rgpr._passes.record import Pass
from rgpr.likelihoods.bias import class_bias
from rgpr.likelihoods.outputs import Gaussian
from rgpr.likelihoods.scoring import Cached
from rgpr.posteriors.base import BaseMethod
from rgpr.statistics.statistic import Statistic


class OnePassMethod(BaseMethod):
    """Its Gaussian is a function of the network's outputs and, if it has a head, its features."""

    single_pass = thread_safe = True
    _head: Site | None = None

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Gaussian:
        """The Gaussian over the outputs."""
        return self._outputs_for(self._run(x))

    def _outputs_for(self, seen: Pass) -> Gaussian:
        gaussian = self._gaussian(seen)
        gaussian._grid, mean = seen.grid, gaussian.mean
        if self._bias is not None:
            gaussian._unbiased = mean
            gaussian.mean = mean.add(self._bias.like("bias", mean), alpha=self._logit_factor() or 1)
        return gaussian

    def _tune_with_bias(self, held_out: Pass) -> None:
        """Fit a bias for each class if these rows clearly show one, and then tune."""
        if self._family.HAS_LOGITS and held_out.targets is not None:
            cached = self._cached(held_out)
            inputs = len(held_out.known_owners.unique())
            if (bias := class_bias(cached.without_wild(), inputs)) is not None:
                self._bias = Constants({"bias": bias})
                held_out = replace(held_out, outputs=result(held_out.outputs) + bias)
        self._tune_on(held_out)

    def _cached(self, seen: Pass) -> Cached:
        """The network's own outputs, with their targets."""
        return Cached.of(self._family, [Gaussian(self._reader.finite(seen.outputs))], seen.targets)

    @abstractmethod
    def _gaussian(self, seen: Pass) -> Gaussian: ...

    @abstractmethod
    def _tune_on(self, held_out: Pass) -> None:
        """Choose all that held-out rows can choose."""

    def _statistic(self) -> Statistic:
        """A new one, for all that it learns from training passes. By default that is nothing."""
        return Statistic()

    def _finalize(self, statistic: Statistic) -> None:
        """Be fitted by a `_statistic` that has seen all training passes."""
        statistic.finalize()
        self._fitted = True

    def _continue_from(self, other: OnePassMethod) -> Self:
        """Take over another's frozen network, and what the data have shown that so far."""
        self._given, self._copies, self._following = other._given, other._copies, False
        self.network, self._schema = other.network, other._schema
        return self

    def _run(self, x: Inputs, targets: Tensor | None = None) -> Pass:
        if (axis := self._schema.class_axis) is not None:
            shaped = call_for_any_shape(self.network, prepare(self.network, x)).movedim(axis, -1)
            logits = with_masked_classes_raised(shaped.flatten(0, -2))
            return Pass(logits, targets=targets, grid=tuple(shaped.shape[:-1]))
        if self._head is None:
            return Pass(self.forward(x), targets=targets)
        features, outputs = features_and_outputs(self.network, self._head, x)
        return Pass(outputs, features, targets=targets)

    def _passes(self, data: batches.Data) -> Iterator[Pass]:
        return (self._run(x, y) for x, y in self.examples(data))

    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        attach(self.network, [self._head.place] if self._head else [])
        return super()._for_export()
