"""Copies of a network, made in a way that no network can refuse.

`copy.deepcopy` stops at a tensor with a history, as `weight_norm` leaves one, and at a lock or an
open file. It also leaves a lambda pointing at the original's layers.
"""

from __future__ import annotations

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


def duplicate(
    original: T,
    convert: Callable[[Tensor], Tensor] | None = None,
    memo: dict[int, Any] | None = None,
) -> T:
    """Copy the modules, the tensors, and all that leads to either. Share everything else.

    Args:
        original: A network, or an object that holds some.
        convert: Makes each tensor's counterpart, which is by default a clone.
        memo: Gets each copy, under the id of its original.
    """
    memo = {} if memo is None else memo

    def visit(value: Any) -> Any:
        if _is_shared(value):
            return value
        if id(value) not in memo:
            memo[id(value)] = value  # for now, in case it leads back to itself
            memo[id(value)] = rebuild(value)
        return memo[id(value)]

    def rebuild(value: Any) -> Any:
        if type(value) in weakref.ProxyTypes:
            return visit(value.__repr__.__self__)
        if isinstance(value, Tensor):
            return (convert or _cloned)(value)
        if isinstance(value, dict | set) and not value:
            return value.copy()
        if isinstance(value, dict):
            twin: Any = copy.copy(value)
            twin.update({key: visit(item) for key, item in value.items()})
            return twin
        if type(value) in (list, tuple, set):
            return type(value)(map(visit, value))
        if isinstance(value, MethodType):
            return MethodType(value.__func__, visit(value.__self__))
        if isinstance(value, partial):
            return partial(visit(value.func), *map(visit, value.args), **visit(value.keywords))
        if isinstance(value, FunctionType):
            return _with_closure(value, visit)
        ours = type(value).__module__.startswith("rgpr.")
        if not hasattr(value, "__dict__") or not (ours or _leads_to_tensors(value, depth=3)):
            return value
        blank = object.__new__(type(value)) if isinstance(value, nn.Module) else copy.copy(value)
        twin = memo[id(value)] = blank
        state = {key: item for key, item in vars(value).items() if key != "_compiled_call_impl"}
        vars(twin).update({key: visit(item) for key, item in state.items()})
        return twin

    with torch.inference_mode(False), torch.no_grad():
        return visit(original)  # type: ignore[no-any-return]


def sharing(network: nn.Module, weights: Mapping[str, Tensor] | None = None) -> nn.Module:
    """New modules around the network's own tensors, or around `weights` where they are named."""
    own = dict(network.named_parameters()) | dict(network.named_buffers()) if weights else {}
    swapped = {id(own[name]): tensor for name, tensor in (weights or {}).items()}
    return duplicate(network, lambda tensor: swapped.get(id(tensor), tensor))


def _cloned(tensor: Tensor) -> Tensor:
    twin = tensor.detach().clone()
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


def _is_shared(value: Any) -> bool:
    try:
        return isinstance(value, _SHARED)
    except ReferenceError:  # a weak proxy to an object that is gone
        return True


def _leads_to_tensors(value: Any, depth: int) -> bool:
    if _is_shared(value):
        return False
    if isinstance(value, Tensor | nn.Module) or depth == 0:
        return isinstance(value, Tensor | nn.Module)
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    items = parts.values() if isinstance(parts, dict) else parts
    return any(_leads_to_tensors(item, depth - 1) for item in items)


def _with_closure(function: FunctionType, visit: Callable[[Any], Any]) -> FunctionType:
    """The function, closed over the copies of any modules that it is closed over."""

    def holds_module(cell: CellType) -> bool:
        try:
            content = cell.cell_contents
        except ValueError:  # an empty cell
            return False
        return isinstance(getattr(content, "__self__", content), nn.Module)

    cells = function.__closure__ or ()
    if not any(map(holds_module, cells)):
        return function
    closure = tuple(CellType(visit(c.cell_contents)) if holds_module(c) else c for c in cells)
    twin = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin
