"""The randomness of training: drawn on the CPU so that all devices train alike, and sent small."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rgpr._core.precision import sent
from rgpr._passes.network import coins


def augment(x: Tensor, shift: int, flip: bool) -> Tensor:
    """Shift each image at random, filling with black, and mirror half of them if `flip`."""
    if not (shift or flip):
        return x
    n, _, height, width = x.shape
    corners = torch.randint(2 * shift + 1, (2, n)) if shift else torch.zeros(2, n).long()
    mirror = torch.rand(1, n) < 0.5 if flip else torch.zeros(1, n).bool()
    drawn = sent(torch.cat([torch.arange(n)[None], corners, mirror]), x.device)
    rows, top, left, mirrored = drawn
    padded = functional.pad(x, [shift] * 4)
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)  # (n, c, top, left, h, w)
    x = crops[rows, :, top, left]
    return torch.where(mirrored.view(-1, 1, 1, 1) > 0, x.flip(-1), x) if flip else x


class MasksFromCpu(TorchFunctionMode):
    """Draws the masks of every dropout that runs in its block, as one bit for each value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Pass all other operations on."""
        if func is not functional.dropout or not (kwargs["p"] and kwargs["training"]):
            return func(*args, **(kwargs or {}))
        x = args[0]  # the activations of images are channels last
        return x * coins.mask(x, 1 - kwargs["p"], channels_last=x.ndim == 4)
