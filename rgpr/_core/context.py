"""Shielding rgpr's own arithmetic from the global settings of torch that a caller may have."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from rgpr._core import progress
from rgpr._core.precision import MODE

_ROUNDING = ("tf32", "bf16")


@contextmanager
def evaluating(label: str = "") -> Iterator[None]:
    """A block without gradients or autocast, in which new tensors are made on the CPU.

    Args:
        label: Of any progress bar.
    """
    before = MODE.wide, MODE.callers_device
    with ExitStack() as stack, without_autocast(), progress.labelled(label):
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        try:
            if (device := torch.empty(0).device).type != "cpu":  # `get_default_device` is slow
                MODE.callers_device = device
                stack.enter_context(torch.device("cpu"))
            MODE.wide |= rounds_products()
            yield
        finally:
            MODE.wide, MODE.callers_device = before


def callers_device() -> AbstractContextManager[object]:
    """A block for the user's own code, which gets its default device back."""
    return MODE.callers_device or nullcontext()


def without_autocast() -> AbstractContextManager[object]:
    """Turn autocast off until the block ends."""
    enabled = [device for device in ("cpu", "cuda", "mps") if torch.is_autocast_enabled(device)]
    if not enabled:
        return nullcontext()
    stack = ExitStack()
    for device in enabled:
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def rounds_products() -> bool:
    """Whether torch may round float32 products to TF32 or bfloat16. Ours then take float64."""
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return cuda.fp32_precision in _ROUNDING or cpu.fp32_precision in _ROUNDING
