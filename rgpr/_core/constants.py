"""Fitted tensors: as a model keeps them, and as the buffers of the module that it becomes."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rgpr._core.precision import double_device

_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # absent from some builds


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, which is most of what a prediction adds to the network's own cost.

    A large float32 product on the CPU goes to oneDNN, because torch's default, MKL, takes twice as
    long on AMD processors. That operation can be neither differentiated nor exported.
    """
    if (
        type(rows) is Tensor
        and not (torch.compiler.is_compiling() or torch._C._is_tracing())
        and rows.shape[0] * matrix.numel() >= 2**22
        and _ONEDNN is not None
        and rows.is_cpu
        and rows.dtype == torch.float32
        and not (rows.requires_grad or matrix.requires_grad or being_transformed())
    ):
        return _ONEDNN(rows.contiguous(), matrix.T, None, "none", [], "")  # type: ignore[no-any-return]
    return torch.mm(rows, matrix)


def being_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    functional: bool = torch._C._are_functorch_transforms_active()
    return functional or torch.autograd.forward_ad._current_level >= 0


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
        return type(self), (dict(self),)

    def like(self, name: str, other: Tensor) -> Tensor:
        """The tensor `name` in the type and on the device of `other`."""
        key = name, other.dtype, other.device
        if key not in self._converted:
            self._converted[key] = self[name].to(other.dtype).to(other.device)
        return self._converted[key]

    def multiply(self, rows: Tensor, name: str) -> Tensor:
        """The product of `rows` and the matrix `name`."""
        return product(rows, self.like(name, rows))


class ExactConstants(Constants):
    """Constants that stay in float64 as buffers, because float32 would lose their meaning."""


class Buffers(nn.Module):
    """Stands in for `Constants` in a shipped module, so that they move and export with it."""

    def __init__(self, constants: Constants, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        dtype = torch.float64 if isinstance(constants, ExactConstants) else dtype
        if dtype == torch.float64 and double_device(device) != device:
            raise TypeError(
                f"A GP's module computes in float64, which {device.type} lacks: "
                'use model.to("cpu").module(), or predict().'
            )
        for name, value in constants.items():
            self.register_buffer(name, value.to(device, dtype, copy=True))

    def __contains__(self, name: str) -> bool:
        """Whether there is such a tensor."""
        return name in self._buffers

    def __getitem__(self, name: str) -> Tensor:
        """The tensor `name`."""
        return self._buffers[name]  # type: ignore[return-value]

    def like(self, name: str, other: Tensor) -> Tensor:
        """The tensor `name` in the type of `other`."""
        tensor: Tensor = self._buffers[name]  # type: ignore[assignment]
        return tensor if tensor.dtype == other.dtype else tensor.to(other.dtype)

    def multiply(self, rows: Tensor, name: str) -> Tensor:
        """The product of `rows` and the matrix `name`."""
        return product(rows, self.like(name, rows))
