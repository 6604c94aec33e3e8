"""Dropout masks made of random bits. On a CPU, torch's own cost as much as a whole network."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from rgpr.precision import sent
from rgpr.torch_settings import being_transformed

_STEPS = 1024  # a keep probability is rounded to a multiple of one over this


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """`functional.dropout`, which is still what tracers, `Masking` and other devices get."""
    if _watched(x) or not (training and x.is_cpu and 0.05 <= p <= 0.95):  # or rounding would show
        return functional.dropout(x, p, training)
    last = x.ndim == 4 and not x.is_contiguous() and x.stride(1) == 1
    return x * mask(x, 1 - p, channels_last=last)


class Dropout(nn.Dropout):
    """The same as a module."""

    def forward(self, input: Tensor) -> Tensor:
        """Drop values in train mode."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return functional.dropout(input, self.p, self.training)
        return dropout(input, self.p, self.training)


def mask(x: Tensor, keep: float, *, channels_last: bool) -> Tensor:
    """Factors of 0 or 1/keep for `x`. They are drawn on the CPU, and sent as one bit each."""
    kept = min(max(round(keep * _STEPS), 1), _STEPS - 1)
    packed = sent(_bits(x.numel(), kept), x.device)
    factors = _unpacked(kept, x.dtype, x.device).index_select(0, packed.int())
    factors = factors.view(-1)[: x.numel()]
    if channels_last:
        return factors.view(len(x), *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)
    return factors.view(x.shape)


def _watched(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or has_torch_function((x,))
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or being_transformed()
    )


def _bits(size: int, kept: int) -> Tensor:
    """Bytes with that many bits, each of them 1 with the probability `kept` / `_STEPS`.

    The probability's binary digits are read from the last: "or" with a fair coin turns q into
    (1 + q)/2, and "and" turns it into q/2.
    """
    words = torch.zeros(size // 64 + 1, dtype=torch.int64, device="cpu")
    for digit in reversed(f"{kept:0{_STEPS.bit_length() - 1}b}".rstrip("0")):
        fair = torch.empty_like(words).random_(-(2**63), None)
        words = words | fair if digit == "1" else words & fair
    return words.view(torch.uint8)


@functools.cache
def _unpacked(kept: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For each of the 256 bytes, the factors that its eight bits stand for."""
    bits = (torch.arange(256, device="cpu")[:, None] >> torch.arange(8, device="cpu")) & 1
    return (bits * _STEPS / kept).to(dtype).to(device)
