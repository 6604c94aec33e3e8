"""Which floating-point type and device each part of a computation runs in."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def single(tensor: Tensor) -> Tensor:
    """At least float32: the precision of the large matrix products."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def double_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def double(tensor: Tensor) -> Tensor:
    """Float64, on the tensor's device if that has it."""
    return tensor.to(double_device(tensor.device)).double()


def surely_finite(tensor: Tensor) -> bool:
    """A test in one cheap pass. It can also fail for finite values, if their sum overflows."""
    return math.isfinite(tensor.sum().item())


def widening(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply a row-wise function in float32, and again in float64 to the rows that overflow."""
    result = double(function(single(rows)))
    if not surely_finite(result):
        far = ~result.reshape(len(rows), -1).isfinite().all(dim=1)
        if far.any():
            result[far] = function(double(rows[far.to(rows.device)]))
    return result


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


class Constants(dict[str, Tensor]):
    """Fitted tensors, kept on the CPU, and converted once to wherever they are used."""

    def __init__(self, tensors: dict[str, Tensor] | None = None) -> None:
        # One layout, as in a saved file, so that a loaded model rounds identically.
        super().__init__(
            {name: value.cpu().contiguous() for name, value in (tensors or {}).items()}
        )
        self._converted: dict[tuple[object, ...], Tensor] = {}

    def __reduce__(self) -> tuple[type[Constants], tuple[dict[str, Tensor]]]:
        """A copy leaves the conversions behind."""
        return Constants, (dict(self),)

    def like(self, name: str, other: Tensor) -> Tensor:
        """The tensor `name` in the type and on the device of `other`."""
        key = name, other.dtype, other.device
        if key not in self._converted:
            self._converted[key] = self[name].to(other.dtype).to(other.device)
        return self._converted[key]

    def multiply(self, rows: Tensor, name: str) -> Tensor:
        """The product of `rows` and the matrix `name`.

        A large float32 product on the CPU goes to oneDNN. It dominates the cost of a prediction,
        and torch's default, MKL, takes twice as long on AMD processors.
        """
        fast = rows.is_cpu and rows.dtype == torch.float32 and self[name].numel() >= 2**18
        if not (fast and torch.backends.mkldnn.is_available()):
            return rows @ self.like(name, rows)
        key = name, "oneDNN"
        if key not in self._converted:
            self._converted[key] = self[name].T.float().contiguous().to_mkldnn()
        return functional.linear(rows.contiguous().to_mkldnn(), self._converted[key]).to_dense()
