"""Keeping torch's global settings, which the caller may have changed, out of our arithmetic."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

# torch keeps a default device for each thread, so we must do the same to give it back.
_CALLER = threading.local()


@contextmanager
def shielded() -> Iterator[None]:
    """A block without gradients or autocast, in which new tensors are made on the CPU."""
    with without_autocast(), _outside_inference_mode(), torch.no_grad(), _on_the_cpu():
        yield


def _outside_inference_mode() -> AbstractContextManager[object]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def _on_the_cpu() -> AbstractContextManager[object]:
    device = torch.empty(0).device  # This is faster than torch.get_default_device.
    if device.type == "cpu":
        return nullcontext()
    stack = ExitStack()
    stack.callback(setattr, _CALLER, "device", getattr(_CALLER, "device", None))
    stack.enter_context(torch.device("cpu"))
    _CALLER.device = device
    return stack


def callers_device() -> AbstractContextManager[object]:
    """A block for the user's own code, which gets its default device back."""
    return getattr(_CALLER, "device", None) or nullcontext()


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
    backends: Any = torch.backends
    precisions = backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision
    return "tf32" in precisions or "bf16" in precisions


def being_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    functional: bool = torch._C._are_functorch_transforms_active()
    return functional or torch.autograd.forward_ad._current_level >= 0


@contextmanager
def seeded(*seeds: int) -> Iterator[torch.Generator]:
    """Seed the global generators for a block, and put them back afterwards.

    Initialisers, dropout and loaders take no generator, so this is how a seed reaches them.
    """
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    name = getattr(torch.accelerator.current_accelerator(), "type", "")
    gpus: Any = name and torch.get_device_module(name)
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        torch.default_generator.manual_seed(seed)
        # Apple's GPUs have neither is_initialized nor manual_seed_all.
        if gpus and getattr(gpus, "is_initialized", gpus.is_available)():
            stack.enter_context(torch.random.fork_rng(range(gpus.device_count()), device_type=name))
            getattr(gpus, "manual_seed_all", gpus.manual_seed)(seed)
        yield torch.default_generator
