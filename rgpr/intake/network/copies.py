"""Copies of a network, made in a way that no network can refuse.

`copy.deepcopy` stops at a tensor with a history, as `weight_norm` leaves one, and at a lock or an
open file. It also leaves a lambda or a weak reference pointing at the original's layers.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")
# A network may refer to its trainer, whose data and optimiser must not be copied with it.
_SHARED = (str, int, float, type(None), type, ModuleType, Dataset, DataLoader, Optimizer)


def duplicate(original: T) -> T:
    """Copy the modules, the tensors, and all that leads to either. Share everything else."""
    with torch.inference_mode(False), torch.no_grad():
        twin: T = _Copier(_cloned).of(original)
    return twin


def sharing(network: nn.Module, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
    """New modules around the network's own tensors, or around `weights` where they are named."""
    own = tensors_by_name(network) if weights else {}
    swapped = {id(own[name]): tensor for name, tensor in (weights or {}).items()}
    twin: nn.Module = _Copier(lambda tensor: swapped.get(id(tensor), tensor)).of(network)
    return twin


def tensors_by_name(network: nn.Module) -> dict[str, Tensor]:
    """The parameters and the buffers."""
    return dict(network.named_parameters()) | dict(network.named_buffers())


class _Copier:
    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._convert = convert
        self._copies: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if _is_shared(value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # This serves for now, if it leads back to itself.
            self._copies[id(value)] = self._made(value)
        return self._copies[id(value)]

    def _made(self, value: Any) -> Any:
        if type(value) in weakref.ProxyTypes:
            return self.of(value.__repr__.__self__)
        if isinstance(value, Tensor):
            return self._convert(value)
        if isinstance(value, dict):
            twin: Any = copy.copy(value) if value else value.copy()  # The second is much faster.
            twin.update({key: self.of(item) for key, item in value.items()})
            return twin
        if type(value) in (list, tuple, set):
            return type(value)(map(self.of, value))
        if isinstance(value, weakref.ref | MethodType | partial | FunctionType):
            return self._callable(value)
        ours = type(value).__module__.startswith("rgpr.")
        if not hasattr(value, "__dict__") or not (ours or _leads_to_tensors(value, depth=3)):
            return value
        twin = object.__new__(type(value)) if isinstance(value, nn.Module) else copy.copy(value)
        self._copies[id(value)] = twin
        state = {key: item for key, item in vars(value).items() if key != "_compiled_call_impl"}
        vars(twin).update({key: self.of(item) for key, item in state.items()})
        return twin

    def _callable(self, function: Any) -> Any:
        if isinstance(function, weakref.ref):
            copied = self._copies.get(id(function()))  # An owner's copy is made before its parts'.
            return function if copied is None else weakref.ref(copied)
        if isinstance(function, MethodType):
            return MethodType(function.__func__, self.of(function.__self__))
        if isinstance(function, partial):
            keywords = self.of(function.keywords)
            return partial(self.of(function.func), *self.of(function.args), **keywords)
        cells = function.__closure__ or ()
        if not any(map(_holds_module, cells)):
            return function
        cells = tuple(CellType(self.of(c.cell_contents)) if _holds_module(c) else c for c in cells)
        code, defaults = function.__code__, function.__defaults__
        twin = FunctionType(code, function.__globals__, None, defaults, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin


def _cloned(tensor: Tensor) -> Tensor:
    twin = tensor.detach().clone()
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


def _is_shared(value: Any) -> bool:
    try:
        return isinstance(value, _SHARED)
    except ReferenceError:  # It is a weak proxy to an object that is gone.
        return True


def _leads_to_tensors(value: Any, depth: int) -> bool:
    if _is_shared(value):
        return False
    if isinstance(value, Tensor | nn.Module):
        return True
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    items = parts.values() if isinstance(parts, dict) else parts
    return depth > 0 and any(_leads_to_tensors(item, depth - 1) for item in items)


def _holds_module(cell: CellType) -> bool:
    try:
        content = cell.cell_contents
    except ValueError:  # The cell is empty.
        return False
    return isinstance(getattr(content, "__self__", content), nn.Module)
