"""The randomness of training: drawn on the CPU so that all devices train alike, and sent small."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rgpr_lab.experiments.devices import sent

_STEPS = 1024  # a keep probability is rounded to a multiple of one over this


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
        return args[0] * _mask(args[0], 1 - kwargs["p"])


def _mask(x: Tensor, keep: float) -> Tensor:
    """Factors of 0 or 1/keep for `x`. On a CPU, torch's own cost as much as a whole network."""
    kept = min(max(round(keep * _STEPS), 1), _STEPS - 1)
    # The probability's binary digits are read from the last. "Or" with a fair coin turns a
    # probability q into (1 + q)/2, and "and" turns it into q/2.
    words = torch.zeros(x.numel() // 64 + 1, dtype=torch.int64)
    for digit in reversed(f"{kept:010b}".rstrip("0")):
        coins = torch.empty_like(words).random_(-(2**63), None)
        words = words | coins if digit == "1" else words & coins
    packed = sent(words.view(torch.uint8), x.device)
    factors = _factors(kept, x.dtype, x.device).index_select(0, packed.int()).view(-1)[: x.numel()]
    if x.ndim == 4:  # the activations of images are stored channels last
        return factors.view(len(x), *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)
    return factors.view(x.shape)


@functools.cache
def _factors(kept: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each of the 256 bytes, the factors that its eight bits stand for."""
    bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
    return (bits * _STEPS / kept).to(dtype).to(device)
