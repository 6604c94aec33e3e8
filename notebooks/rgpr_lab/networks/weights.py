"""Checksums of tensors, by which cached networks are known and checked."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch


def digest(tensors: Mapping[str, Any], text: str = "") -> str:
    """A SHA-256 of the text, and of the tensors' names, types, shapes and values."""
    found = hashlib.sha256(text.encode())
    for name in sorted(name for name in tensors if torch.is_tensor(tensors[name])):
        tensor = tensors[name].detach().cpu()
        found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        found.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()
