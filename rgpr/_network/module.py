"""The `torch.nn.Module` that a fitted model becomes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr._core.constants import Buffers, Constants
from rgpr._core.precision import MODE
from rgpr._data.nested import Inputs
from rgpr._data.schema import Signature
from rgpr._network.copies import duplicate
from rgpr._network.modes import without_autocast
from rgpr._network.running import placement, unwrapped


class Shipped(nn.Module):
    """Takes the network's own arguments, and returns a dict of tensors.

    It owns a frozen copy of the network, and has the fitted tensors as buffers.

    Args:
        answer: A method of the model, which is copied with all that it leads to.
        network: The one network that it runs, if any.
        device: Where the buffers go.
    """

    def __init__(
        self,
        answer: Callable[[Inputs], dict[str, Tensor]],
        network: nn.Module | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        wide = network is None or placement(network)[1] == torch.float64
        self.fitted = nn.ModuleList()

        def as_buffers(value: Any) -> Buffers | None:
            if not isinstance(value, Constants):
                return None
            self.fitted.append(Buffers(value, device, torch.float64 if wide else torch.float32))
            return self.fitted[-1]  # type: ignore[return-value]

        self.network, self._answer = duplicate((network, answer), substitute=as_buffers)
        own = (lambda x: x) if network is None else unwrapped(network).forward
        self._takes, self._signature = Signature.of(own), inspect.signature(own)
        self.requires_grad_(False).train(False)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever a surrounding module does: nothing here is trained."""
        for module in self.modules():
            module.training = False
        return self

    @property
    def forward(self) -> Callable[..., dict[str, Tensor]]:  # type: ignore[override]
        """A function with the network's own signature, which exporters read."""

        def forward(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
            return self._compute(args, kwargs)

        forward.__signature__ = self._signature  # type: ignore[attr-defined]
        return forward

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        x = args[0] if plain else self._takes.nest(args, kwargs)
        before, MODE.shipped = MODE.shipped, True
        try:
            if not torch._C._is_any_autocast_enabled():
                return self._answer(x)
            with without_autocast():
                return self._answer(x)
        finally:
            MODE.shipped = before
