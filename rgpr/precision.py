"""Which floating-point type and which device each part of a computation uses."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
WITHOUT_FLOAT64 = {"mps"}  # These are types of device.


class Place(NamedTuple):
    """A floating-point type and a device. Call it on a tensor to put that tensor there."""

    dtype: torch.dtype
    device: torch.device

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype or not tensor.is_floating_point():
            return tensor if tensor.device == self.device else tensor.to(self.device)
        if tensor.device == self.device:
            return tensor.to(dtype=self.dtype)
        # The order of these two steps keeps float64 off a device that may lack it.
        if self.dtype == torch.float64:
            return tensor.to(self.device).double()
        return tensor.to(self.dtype).to(self.device)

    def widened(self) -> "Place":
        """Float64, on the same device if that has it, and else on the CPU."""
        if self.device.type in WITHOUT_FLOAT64:
            return EXACT
        return Place(torch.float64, self.device)


EXACT = Place(torch.float64, CPU)  # Fitted tensors and predictions are kept here.


def double(tensor: Tensor) -> Tensor:
    """In float64, on the tensor's own device if that has it."""
    return Place(tensor.dtype, tensor.device).widened()(tensor)


def single(tensor: Tensor) -> Tensor:
    """In float32, if it has a narrower floating-point type."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor of the CPU on `device`, without waiting for the device where that is safe.

    CUDA has taken the values by the time this returns. Apple's GPUs would read them later, when a
    temporary tensor may be gone.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


def surely_finite(tensor: Tensor) -> bool:
    """A test in one cheap pass. Finite values can fail it too, if their sum overflows."""
    return math.isfinite(tensor.sum().item())


def sorted_columns(values: Tensor) -> Tensor:
    """Each column of a tensor on the CPU, in rising order. NumPy sorts faster than torch."""
    return torch.from_numpy(np.sort(values.numpy(), axis=0))


def eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors of positive semi-definite matrices, in float64 on the CPU.

    LAPACK can fail to converge on a matrix with many zero rows, as dead ReLUs leave them. Adding a
    multiple of the identity prevents that, and only shifts the eigenvalues.
    """
    shifted = EXACT(matrix).clone()
    diagonal = shifted.diagonal(dim1=-2, dim2=-1)
    shift = diagonal.mean(dim=-1, keepdim=True)
    diagonal += shift
    values, vectors = torch.linalg.eigh(shifted)
    return (values - shift).clamp(min=0), vectors
