"""The one place that chooses the device."""

from __future__ import annotations

import os
import warnings

import torch


def available_device(name: str) -> torch.device:
    """Return the named device, or for "auto" the best one that works."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    present = [kind for kind, number in counts.items() if number]
    if name == "auto":
        for kind in present:
            if not (fault := _fault(kind)):
                return torch.device(kind)
            warnings.warn(
                f"rgpr is using the CPU, since {kind} does not work: {fault}", stacklevel=2
            )
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if not (index or "0").isdigit() or int(index or 0) >= (counts | {"cpu": 1}).get(kind, 0):
        choices = ", ".join([*present, "cpu"])
        raise ValueError(f"The device {name!r} is not available. Use auto or {choices}.")
    device = torch.device(f"{kind}:{index}" if index else kind)
    if fault := _fault(str(device)):
        raise ValueError(f"The device {name!r} does not work: {fault} Or use the device cpu.")
    return device


def _fault(device: str) -> str:
    """Why an operation fails there, if it does: torch also counts cards that it cannot use."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"{cause}. Update the driver, or install a build of torch that suits it."
    return ""


def choose_device(name: str = "auto") -> torch.device:
    """Return that device, set up for repeatable results."""
    device = available_device(name)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # A user's own network may have an operation that CUDA cannot repeat exactly.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
    return device


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor on `device`. Only CUDA takes its values at once, so that we need not wait."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether `device` has bfloat16 instructions."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
