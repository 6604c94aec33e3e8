"""Which floating-point type and device each part of a computation runs in."""

from __future__ import annotations

import torch
from torch import Tensor


def single(tensor: Tensor) -> Tensor:
    """At least float32: the precision of the large matrix products."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def double_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def double(tensor: Tensor) -> Tensor:
    """Float64, on the tensor's device if that has it."""
    return tensor.to(double_device(tensor.device)).double()


class Constants(dict[str, Tensor]):
    """Fitted tensors, kept on the CPU, and converted once to wherever they are used."""

    def __init__(self, tensors: dict[str, Tensor] | None = None) -> None:
        super().__init__({name: tensor.cpu() for name, tensor in (tensors or {}).items()})
        self._converted: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def like(self, name: str, other: Tensor) -> Tensor:
        """The tensor `name` in the type and on the device of `other`."""
        key = name, other.dtype, other.device
        if key not in self._converted:
            self._converted[key] = self[name].to(other.dtype).to(other.device).contiguous()
        return self._converted[key]
