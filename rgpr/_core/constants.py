"""Fitted tensors: as a model keeps them, and as the buffers of the module that it becomes."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional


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
        """The product of `rows` and the matrix `name`.

        A large float32 product on the CPU goes to oneDNN. It dominates the cost of a prediction,
        and torch's default, MKL, takes twice as long on AMD processors.
        """
        large = rows.shape[0] >= 8 and rows.shape[0] * self[name].numel() >= 2**22
        fast = large and rows.is_cpu and rows.dtype == torch.float32
        if not (fast and torch.backends.mkldnn.is_available()):
            return torch.mm(rows, self.like(name, rows))
        key = name, "oneDNN"
        if key not in self._converted:
            self._converted[key] = self[name].T.float().contiguous().to_mkldnn()
        return functional.linear(rows.contiguous().to_mkldnn(), self._converted[key]).to_dense()


class ExactConstants(Constants):
    """Constants that stay in float64 as buffers, because float32 would lose their meaning."""


class Buffers(nn.Module):
    """Stands in for `Constants` in a shipped module, so that they move and export with it."""

    def __init__(self, constants: Constants, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        dtype = torch.float64 if isinstance(constants, ExactConstants) else dtype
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
        return torch.mm(rows, self.like(name, rows))
