"""Which floating-point type and device each part of a computation runs in."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
WITHOUT_FLOAT64 = {"mps"}  # types of device


class _Mode(threading.local):
    """How this thread computes."""

    def __init__(self) -> None:
        self.wide = False  # in float64 throughout, because float32 would overflow or be rounded
        self.exported = False  # in `model.module()`: no branch on values, no copy to the CPU
        self.callers_device: torch.device | None = None  # torch's default, if that is not the CPU


MODE = _Mode()


def single(tensor: Tensor) -> Tensor:
    """At least float32."""
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def double_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


def double(tensor: Tensor) -> Tensor:
    """Float64, on the tensor's device if that has it."""
    return (tensor if tensor.is_cpu else tensor.to(double_device(tensor.device))).double()


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor of the CPU on `device`, without waiting for the device where that is safe.

    CUDA has taken the values by the time this returns. Apple's GPUs would read them later, when a
    temporary tensor may be gone.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def working(tensor: Tensor) -> Tensor:
    """In the precision of the large matrix products: float32, unless `MODE` is wide."""
    return double(tensor) if MODE.wide else single(tensor)


def result(tensor: Tensor) -> Tensor:
    """As a prediction holds it: float64 on the CPU. An exported module leaves it where it is."""
    if MODE.exported:
        return single(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor if tensor.is_cpu else tensor.cpu()
    return tensor if tensor.dtype == torch.float64 else tensor.double()


def pieces(tensor: Tensor, rows: int, dim: int = 0) -> Sequence[Tensor]:
    """Split to bound the memory, except in an exported module, whose rows are a symbol."""
    return [tensor] if MODE.exported else torch.split(tensor, max(1, rows), dim)


def surely_finite(tensor: Tensor) -> bool:
    """A test in one cheap pass. It can also fail for finite values, if their sum overflows."""
    return math.isfinite(tensor.sum().item())


def widening(compute: Callable[[], T], telltale: Callable[[T], Tensor]) -> tuple[T, bool]:
    """Compute, and again in float64 if the result's `telltale` overflowed. Tell if it is finite."""
    found = compute()
    if surely_finite(telltale(found)):
        return found, True
    before, MODE.wide = MODE.wide, True
    try:
        found = compute()
    finally:
        MODE.wide = before
    return found, surely_finite(telltale(found))


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors of positive semi-definite matrices, in float64 on the CPU.

    LAPACK can fail to converge on a matrix with many zero rows, as dead ReLUs leave them. Adding a
    multiple of the identity prevents that, and only shifts the eigenvalues.
    """
    shifted = matrix.to("cpu", copy=True).double()
    diagonal = shifted.diagonal(dim1=-2, dim2=-1)
    shift = diagonal.mean(dim=-1, keepdim=True)
    diagonal += shift
    values, vectors = torch.linalg.eigh(shifted)
    return (values - shift).clamp(min=0), vectors
