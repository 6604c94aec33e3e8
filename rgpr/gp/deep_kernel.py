"""What the methods that put a GP on a network's features share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from rgpr._network.tracing import Trace, features_and_outputs
from rgpr.gp.variational import VariationalMethod


class DeepKernelMethod(VariationalMethod):
    """Trains a copy of the network, the part "backbone", at 1/200 of the GP's learning rate."""

    _STEPS = 300
    _REMEDY = "its training went astray. Lower lr, or train for more epochs"
    _STATE = (*VariationalMethod._STATE, "_head")

    @property
    def mean_network(self) -> nn.Module:
        """The trained copy of the network. Its last layer still runs, but is ignored."""
        return self._parts["backbone"]

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        self._head = traced.head(type(self).__name__).module

    def _initial(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The user's network's features and outputs, in float64 on the CPU."""
        parts = [features_and_outputs(self.network, self._head, rows) for rows in x.split(128)]
        features, outputs = (self._finite(torch.cat(p)) for p in zip(*parts, strict=True))
        return features.cpu().double(), outputs.cpu().double()

    def _features(self, x: Tensor) -> Tensor:
        return self._exact(features_and_outputs(self.mean_network, self._head, x)[0])

    def _rates(self, lr: float) -> list[dict[str, Any]]:
        rates = {"backbone": lr / 200, "gp": lr, "mixing": lr / 10}
        return [{"params": part.parameters(), "lr": rates[n]} for n, part in self._parts.items()]
