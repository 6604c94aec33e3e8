"""The `torch.nn.Module` that a fitted model becomes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr._core.constants import Constants
from rgpr._core.context import rounds_products, without_autocast
from rgpr._core.precision import MODE
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.schema import Signature
from rgpr._passes.network.copies import duplicate
from rgpr._passes.network.frozen import placement
from rgpr._passes.network.running import unwrapped


class ExportedModel(nn.Module):
    """Takes the network's own arguments, and returns a dict of tensors.

    It owns a copy of the network, and has the fitted tensors as buffers.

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
        copies: dict[int, Any] = {}
        self.network, self._answer = duplicate((network, answer), memo=copies)
        wide = network is None or placement(network)[1] == torch.float64
        fitted = [each for each in copies.values() if isinstance(each, Constants)]
        for each in fitted:
            each.place(device, torch.float64 if wide else torch.float32)
        self.fitted = nn.ModuleList(fitted)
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

        if not torch.compiler.is_dynamo_compiling():
            forward.__signature__ = self._signature  # type: ignore[attr-defined]
        return forward

    def _compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        return self.answer(args[0] if plain else self._takes.nest(args, kwargs))

    def answer(self, x: Inputs) -> dict[str, Tensor]:
        """The outputs for inputs that are already bound to the network's arguments."""
        before = MODE.exported, MODE.wide
        MODE.exported, MODE.wide = True, not torch.compiler.is_compiling() and rounds_products()
        try:
            with without_autocast():
                return self._answer(x)
        finally:
            MODE.exported, MODE.wide = before
