"""The randomness of training, drawn on the CPU so that all devices train alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def augment(x: Tensor, shift: int, flip: bool) -> Tensor:
    """Shift each image at random, filling with black, and mirror half of them if `flip`."""
    if shift:
        n, _, height, width = x.shape
        padded = functional.pad(x, [shift] * 4)
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)  # (n, c, top, left, h, w)
        top, left = torch.randint(2 * shift + 1, (2, n))
        x = crops[torch.arange(n), :, top, left]
    if flip:
        x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x)
    return x


class MasksFromCpu(TorchFunctionMode):
    """Draws the masks of every dropout that runs in its block."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Pass all other operations on."""
        if func is not functional.dropout or not (kwargs["p"] and kwargs["training"]):
            return func(*args, **(kwargs or {}))
        x = args[0]
        if kwargs["p"] != 0.5:
            return func(x.cpu(), **kwargs).to(x.device)
        # Eight fair coins from each random number: torch's own masks take half a training step.
        words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64).random_()
        coins = words.view(torch.uint8)[: x.numel()].bitwise_and(2).to(x)
        if x.ndim == 4:  # channels last, as the activations are
            return x * coins.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2)
        return x * coins.view(x.shape)
