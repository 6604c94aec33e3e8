"""Fitted tensors, as the buffers of a module."""

from __future__ import annotations

import copy
from collections.abc import ItemsView, KeysView, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr._core.precision import MODE, double_device

_ONEDNN = getattr(torch.ops.mkldnn, "_linear_pointwise", None)  # absent from some builds


class Constants(nn.Module):
    """Named tensors. A model keeps them in float64 on the CPU, and converts each once for use."""

    EXACT: ClassVar[bool] = False  # whether an exported module needs them in float64 too

    def __init__(self, tensors: Mapping[str, Tensor] | Constants | None = None) -> None:
        super().__init__()
        self._converted: dict[tuple[object, ...], Tensor] = {}
        self.store(**(tensors or {}))

    def store(self, **tensors: Tensor) -> None:
        """Keep them in the layout of a saved file, so that a loaded model rounds identically."""
        self._buffers = self._buffers | {name: t.cpu().contiguous() for name, t in tensors.items()}
        self._converted = {}

    def replaced(self, **tensors: Tensor) -> Self:
        """A copy that has these tensors too."""
        twin = copy.copy(self)
        twin.store(**tensors)
        return twin

    def __contains__(self, name: str) -> bool:
        """Whether there is such a tensor."""
        return name in self._buffers

    def __getitem__(self, name: str) -> Tensor:
        """The tensor `name`."""
        return self._buffers[name]  # type: ignore[return-value]

    def keys(self) -> KeysView[str]:
        """The tensors' names."""
        return self._buffers.keys()

    def items(self) -> ItemsView[str, Any]:
        """The names and the tensors."""
        return self._buffers.items()

    def like(self, name: str, other: Tensor) -> Tensor:
        """The tensor `name` in the type and on the device of `other`."""
        if MODE.exported:  # whose buffers are on the device, and may be given new values
            tensor: Tensor = self._buffers[name]  # type: ignore[assignment]
            return tensor if tensor.dtype == other.dtype else tensor.to(other.dtype)
        key = name, other.dtype, other.device
        if (found := self._converted.get(key)) is None:
            found = self._converted[key] = self[name].to(other.dtype).to(other.device)
        return found

    def multiply(self, rows: Tensor, name: str, less: Tensor | None = None) -> Tensor:
        """`rows` times the matrix `name`. Such products are most of a prediction's added cost.

        A large one in float32 on the CPU goes to oneDNN, because torch's default, MKL, takes twice
        as long on AMD processors. That operation can be neither differentiated nor exported.
        """
        matrix = self.like(name, rows)
        large = not MODE.exported and rows.shape[0] * matrix.numel() >= 2**22
        if large and _ONEDNN and rows.is_cpu and rows.dtype == torch.float32:
            product: Tensor = _ONEDNN(rows.contiguous(), matrix.T, None, "none", [], "")
            return product if less is None else product.sub_(less)
        return torch.mm(rows, matrix) if less is None else torch.addmm(less, rows, matrix, beta=-1)

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        """Become a part of an exported module."""
        dtype = torch.float64 if self.EXACT else dtype
        if dtype == torch.float64 and double_device(device) != device:
            raise TypeError(
                f"A GP's module computes in float64, which {device.type} lacks: "
                'use model.to("cpu").module(), or predict().'
            )
        self._buffers = {name: tensor.to(dtype).to(device) for name, tensor in self.items()}
        self._converted = {}


class ExactConstants(Constants):
    """Constants that would lose their meaning in float32."""

    EXACT = True
