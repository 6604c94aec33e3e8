"""The one place that chooses folders and the device."""

from __future__ import annotations

import os
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the notebooks inside the package, but not the networks.
NOTEBOOKS = (PACKAGE if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent) / "notebooks"
COMMITTED_NETWORKS = PACKAGE.parent / "networks"


def cache_folder() -> Path:
    """Where trained networks are kept: `RGPR_CACHE`, by default `~/.cache/rgpr`."""
    return Path(os.environ.get("RGPR_CACHE") or "~/.cache/rgpr").expanduser()


def data_folder() -> Path:
    """Where benchmarks are read and downloaded: `RGPR_DATA`, by default inside the cache."""
    return Path(os.environ.get("RGPR_DATA") or cache_folder() / "data").expanduser()


def available_device(name: str) -> torch.device:
    """Return the named device, or for "auto" the best one there is."""
    available = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    usable = [kind for kind, number in available.items() if number]
    kind, _, index = (usable[0] if name == "auto" else name).partition(":")
    if kind not in usable or (index and not (index.isdigit() and int(index) < available[kind])):
        raise ValueError(f"The device {name!r} is not available. Use auto or {', '.join(usable)}.")
    return torch.device(f"{kind}:{index}" if index else kind)


def choose_device(name: str = "auto") -> torch.device:
    """Return that device, set up for repeatable results."""
    device = available_device(name)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cuda.matmul.allow_tf32 = False
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether `device` is a processor with bfloat16 instructions."""
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
