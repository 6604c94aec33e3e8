"""What the methods that put a GP on a network's features share."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.frozen import start_training
from rgpr._passes.network.hooks import Site, attach
from rgpr._passes.network.running import features_and_outputs
from rgpr._passes.network.tracing import Trace
from rgpr.gp.variational import VariationalMethod
from rgpr.posteriors.table_units import TableUnits


class DeepKernelMethod(VariationalMethod):
    """Trains a copy of the network, the part "backbone", at 1/200 of the GP's learning rate."""

    _STEPS = 300
    _STATE = (*VariationalMethod._STATE, "_head")

    @property
    def mean_network(self) -> nn.Module:
        """The trained copy of the network. Its last layer still runs, but is ignored."""
        return self._parts["backbone"]

    def _restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `_entry`."""
        super()._restore(state | {"_head": Site(*state["_head"])})

    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        attach(self.mean_network, [self._head.place])
        return super()._for_export()

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        self._head = traced.head(type(self).__name__)
        self._columns = TableUnits(traced.tables())

    def _points(self, x: Inputs) -> list[Tensor]:
        """The user's network's features and outputs."""
        self._columns.note(x)
        found = features_and_outputs(self.network, self._head, x)
        return [self._reader.finite(each).cpu().double() for each in found]

    def _start_training(self) -> None:
        super()._start_training()
        start_training(self.mean_network, self.network)

    def _features(self, x: Inputs) -> Tensor:
        return self._exact(features_and_outputs(self.mean_network, self._head, x)[0])

    def _optimizer(self, lr: float) -> torch.optim.Optimizer:
        rates = {"backbone": lr / 200, "gp": lr, "mixing": lr / 10}
        groups = [{"params": part.parameters(), "lr": rates[n]} for n, part in self._parts.items()]
        optimizer, weights = torch.optim.Adam(groups), [*self._columns.weights(self.mean_network)]

        def convert(power: int) -> None:  # Adam's steps have one size, whatever a weight's unit
            for weight, units in weights:
                weight.data *= units**power
                if weight.grad is not None:
                    weight.grad /= units**power

        optimizer.register_step_pre_hook(lambda *_: convert(1))
        optimizer.register_step_post_hook(lambda *_: convert(-1))
        return optimizer
