"""Eval mode for a user's network while a call lasts, and train mode for our copies of it."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import ExitStack

import torch
from torch import nn

from rgpr._network.copies import duplicate
from rgpr._network.running import all_modules, placement

_LOCK = threading.Lock()
_HELD: Counter[nn.Module] = Counter()  # modules taken out of train mode, by how many calls


class Evaluating:
    """A block in eval mode, without gradients or autocast, whatever the caller's mode.

    The flags are set directly, because a network's own `eval()` may do more, such as merge weights.
    Of several threads, the last to leave puts them back.
    """

    def __init__(self, *networks: nn.Module) -> None:
        self._modules = [module for network in networks for module in all_modules(network)]

    def __enter__(self) -> None:
        """Switch."""
        with _LOCK:
            self._held = [m for m in self._modules if m.training or (_HELD and m in _HELD)]
            for module in self._held:
                _HELD[module] += 1
                module.training = False
        self._gradients, self._stack = torch.is_grad_enabled(), None
        if torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled():
            self._stack = without_autocast()
            self._stack.enter_context(torch.inference_mode(False))
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        """Switch back."""
        if self._stack is not None:
            self._stack.close()
        torch._C._set_grad_enabled(self._gradients)
        with _LOCK:
            for module in self._held:
                _HELD[module] -= 1
                if not _HELD[module]:
                    del _HELD[module]
                    module.training = True


def without_autocast() -> ExitStack:
    """Turn autocast off until the result is closed."""
    stack = ExitStack()
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def moved(network: nn.Module, device: torch.device) -> nn.Module:
    """The network if it is on `device` already, else a copy that is."""
    here = placement(network)[0] == torch.empty(0, device=device).device
    return network if here else duplicate(network).to(device)


def trainable_copy(network: nn.Module) -> nn.Module:
    """A copy in at least float32. If the network is wholly frozen, the copy is not."""
    twin = duplicate(network)
    if placement(twin)[1] != torch.float64:
        twin.float()
    if not any(parameter.requires_grad for parameter in twin.parameters()):
        twin.requires_grad_()
    return twin


def start_training(twin: nn.Module, original: nn.Module) -> None:
    """Put a copy in train mode, but for the normalisation layers that the original freezes.

    A network freezes one by its own `train()`, by freezing that layer's weights alone, or by
    leaving it in eval mode while other weights train.
    """

    def trains(module: nn.Module) -> bool:
        return module.training or module in _HELD

    twin.train()
    learning = any(parameter.requires_grad for parameter in original.parameters())
    busy = any(trains(module) for module in original.modules() if [*module.parameters(False)])
    for ours, theirs in zip(twin.modules(), original.modules(), strict=True):
        if getattr(theirs, "track_running_stats", False):
            flags = [parameter.requires_grad for parameter in theirs.parameters()]
            fixed = learning and flags and not any(flags)
            ours.training &= not fixed and (trains(theirs) or not busy)
