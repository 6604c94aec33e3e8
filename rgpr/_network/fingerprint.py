"""Telling whether a network still has the weights that a model was fitted on."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rgpr._network.running import all_modules

_ROUNDINGS = (torch.float32, torch.float16, torch.bfloat16)


def digest(tensors: Mapping[str, Any], text: str = "") -> str:
    """A SHA-256 of the text, and of the tensors' names, types, shapes and values."""
    found = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor):
            found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            found.update(
                tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            )
    return found.hexdigest()


@dataclass
class Fingerprint:
    """Digests of a network's `state_dict`: as it is, and rounded to each common precision."""

    exact: str
    rounded: list[str] = field(default_factory=list)
    types: str = ""  # of its floating-point tensors
    _stamp: list[int] | None = None  # of the network, when it last had these weights

    @classmethod
    def of(cls, network: nn.Module) -> Fingerprint:
        """Read all of its weights."""
        state = network.state_dict()
        floats = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.is_floating_point()}
        types, exact = {tensor.dtype for tensor in floats.values()}, digest(state)
        rounded = [
            exact
            if types == {kind}
            else digest(state | {k: v.float().to(kind) for k, v in floats.items()})
            for kind in _ROUNDINGS
        ]
        return cls(exact, rounded, " ".join(sorted(map(str, types))), _stamp(network))

    def agrees(self, other: Fingerprint, *, any_precision: bool) -> bool:
        """Whether both are of the same weights, perhaps but for a change of their type."""
        converted = any_precision and self.types != other.types
        return self.exact == other.exact or (converted and bool({*self.rounded} & {*other.rounded}))

    def outdated(self, network: nn.Module, *, thorough: bool) -> bool:
        """Whether the weights have changed. Unless `thorough`, trust torch's counts of changes.

        That takes microseconds, and tells of a change only once. It misses writes through `.data`.
        """
        if not thorough and (self._stamp is None or self._stamp == _stamp(network)):
            return False
        changed = not self.agrees(Fingerprint.of(network), any_precision=True)
        self._stamp = None if changed else _stamp(network)
        return changed


def _stamp(network: nn.Module) -> list[int]:
    return [
        id(tensor) if tensor.is_inference() else id(tensor) + tensor._version
        for module in all_modules(network)
        for tensors in (module._parameters, module._buffers)
        if tensors
        for tensor in tensors.values()
        if tensor is not None
    ]
