"""One batch as the user gave it: which parts are inputs, which are targets, and where each goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rgpr._passes.data import arrays, nested
from rgpr._passes.data.classes import TARGET_KEYS
from rgpr._passes.data.nested import Inputs, Nested
from rgpr._passes.data.schema import Schema

KINDS = "a DataLoader, a Dataset, an iterable of batches or an (inputs, targets) pair"
NO_GRAPHS = (
    "A batch of graphs whose nodes are joined along one axis is not supported: pad the graphs to "
    "one size, so that each is a row."
)
INPUT_KEYS = ("inputs", "input", "x", "images", "image", "img", "pixel_values", "features")
Numbered = Callable[[Inputs, Any], Any]
_LABEL_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)


def bind(
    batch: Any,
    schema: Schema,
    *,
    with_targets: bool,
    remember: bool,
    optional: bool = False,
    numbered: Numbered | None = None,
) -> tuple[Inputs, Tensor | None]:
    """The inputs and, if they are wanted, the targets, which may be missing if they are `optional`.

    `remember` notes the columns of DataFrames. `numbered` turns labels into the numbers of logits.
    """

    def convert(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return value
        if name != "targets" and not (arrays.is_array(value) or arrays.is_numbers(value)):
            if isinstance(value, Mapping | tuple | list) and value:
                return value
            raise TypeError(
                f"Inputs must be tensors or arrays, or a dict or tuple of them, not "
                f"{type(value).__name__}. Tokenize texts, turn images into tensors, and pass "
                f"{KINDS}. {NO_GRAPHS}"
            )
        if names := arrays.column_names(value):
            known = schema.columns.setdefault(name, names) if remember else schema.columns.get(name)
            value = value if known in (None, names) else arrays.in_order(value, names, known)
        return arrays.tensor(value, {"targets": name, nested.FIRST: "inputs"}.get(name, name))

    args: Sequence[Any]
    if isinstance(batch, Mapping):
        required = schema.signature.required[1:]  # as the y of forward(x, y)
        keys = [key for key in TARGET_KEYS if key in batch and key not in required]
        target = batch[keys[0]] if keys else None
        args, kwargs = _from_dict({k: v for k, v in batch.items() if k not in keys}, schema, False)
    elif isinstance(batch, tuple | list) and batch:
        args, kwargs, target = _from_tuple(batch, schema, with_targets)
    else:
        args, kwargs, target = [batch], {}, None
    x = schema.signature.nest(args, kwargs, convert)
    _require_rows(x)
    if not with_targets or (optional and target is None):
        return x, None
    if target is None:
        raise ValueError(
            f"The data have inputs but no targets. Pass {KINDS}; in a dict, call them 'labels'."
        )
    y = convert(numbered(x, target) if numbered else target, "targets")
    if y.ndim == 0 or len(y) != len(x):
        raise ValueError(
            f"The batch has {nested.describe(x)} and targets of shape {tuple(y.shape)}, but needs "
            "one target per row. Put single examples in a Dataset or a DataLoader."
        )
    return x, y.detach()


def fewest_inputs(schema: Schema) -> int:
    """As many as `forward` requires by position, or as the model was fitted with."""
    signature = schema.signature
    return max(sum(name in signature.positional for name in signature.required), schema.positions)


def leading_inputs(items: Sequence[Any], schema: Schema, *, with_targets: bool) -> int:
    """How many of a flat tuple's items are inputs, as in (ids, mask, labels).

    Further arrays fill optional arguments of `forward`, up to the first that could be the targets,
    or that the model was not fitted with.
    """
    available, count = len(items) - with_targets, min(len(items), max(1, fewest_inputs(schema)))
    for item, name in zip(
        items[count:available], schema.signature.positional[count:], strict=False
    ):
        unfitted = schema.shapes and f"{nested.FIRST}:{name}" not in schema.shapes
        if unfitted or not arrays.is_array(item) or could_be_targets(item, schema):
            break
        count += 1
    return count


def _from_tuple(
    batch: Sequence[Any], schema: Schema, with_targets: bool
) -> tuple[Sequence[Any], dict[str, Any], Any]:
    signature, first, count = schema.signature, batch[0], 1
    args: Sequence[Any]
    kwargs: dict[str, Any] = {}
    if isinstance(first, Mapping):
        inputs = {k: v for k, v in first.items() if k not in TARGET_KEYS or k in signature.required}
        args, kwargs = _from_dict(inputs, schema, True)
    elif isinstance(first, tuple | list) and not arrays.is_numbers(first):
        args = first if signature.has_room(len(first)) else [tuple(first)]
    else:
        count = leading_inputs(batch, schema, with_targets=with_targets)
        args = batch[:count] if signature.has_room(count) else [tuple(batch[:count])]
    target, *rest = batch[count:] or [None]
    if not with_targets and arrays.is_array(target) and not could_be_targets(target, schema):
        rest.append(target)
    if free := _free(schema, args, kwargs) if any(map(arrays.is_array, rest)) else None:
        raise ValueError(
            f"A batch has a tensor that would not reach the network, whose forward() also takes "
            f"{free}. If it should, nest the inputs, as in ((first, second), targets), or pass a "
            "dict. If not, leave it out of the batch."
        )
    if with_targets and any(arrays.is_array(r) and could_be_targets(r, schema) for r in rest):
        raise ValueError(
            "A batch has several arrays that could be its targets, such as weights or row numbers "
            "beside them. Pass batches of (inputs, targets) alone, or dicts with the key 'labels'."
        )
    return args, kwargs, target


def could_be_targets(item: Any, schema: Schema) -> bool:
    """Whether an array has the shape of the targets."""
    if schema.output_shape and item.ndim == len(schema.output_shape) + schema.family.HAS_NOISE:
        return schema.family.HAS_NOISE or torch.as_tensor(item[:0]).dtype in _LABEL_TYPES
    return schema.family.could_be_targets(item.shape, schema.outputs)


def _from_dict(
    batch: dict[str, Any], schema: Schema, explicit: bool
) -> tuple[list[Any], dict[str, Any]]:
    """The call for a dict without its targets. It is `explicit` if it came as (dict, targets)."""
    signature = schema.signature
    kwargs = {k: v for k, v in batch.items() if k in signature.keywords and v is not None}
    rest = {k: v for k, v in batch.items() if k not in kwargs and arrays.is_numeric(v)}
    args, first = [], next(iter(signature.positional), None)
    if first not in kwargs and signature.has_room(1):
        known = [key for key in INPUT_KEYS if key in batch and key not in kwargs]
        needed = first in signature.required
        candidates = known or (list(rest) if needed or not kwargs else [])
        several = len(rest) > 1 and (explicit or not known) and len(signature.required) == 1
        several &= bool(signature.keywords)  # or there is no network
        if needed and (signature.takes_dict or schema.whole_dict or (several and not kwargs)):
            return [rest], kwargs
        if len(candidates) == 1:
            args = [batch[candidates[0]]]
            rest.pop(candidates[0], None)
        elif needed or not (kwargs or (signature.any_keyword and rest)):
            raise ValueError(
                f"Cannot tell which of the keys {list(batch)} holds the inputs. Name the keys "
                "after the arguments of the network's forward(), and tokenize any texts."
            )
    if signature.any_keyword:
        return args, kwargs | rest
    if rest and (free := _free(schema, args, kwargs)):
        raise ValueError(
            f"The batch's {', '.join(rest)} would not reach the network, whose forward() takes "
            f"{free}. Rename the key if it should, and leave it out of the batch if not."
        )
    return args, kwargs


def _free(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The first few arguments of `forward` that this call leaves out."""
    signature = schema.signature
    taken = {*signature.positional[: len(args)], *kwargs, *TARGET_KEYS}
    names = dict.fromkeys([*signature.positional, *sorted(signature.keywords)])
    free = [name for name in names if name not in taken] or ["*args"] * signature.any_positional
    return ", ".join(free[:4])


def _require_rows(x: Inputs) -> None:
    sizes = {tensor.shape[:1] for tensor in nested.named(x).values()}
    if not sizes:
        raise ValueError("The batch holds no tensor for the network: tokenize any texts first.")
    if len(sizes) > 1 or () in sizes:
        problem = "the same number of rows" if isinstance(x, Nested) else "a batch dimension"
        raise ValueError(
            f"The batch has {nested.describe(x)}, but needs {problem}: each shape must be "
            f"(rows, ...). Put single examples in a Dataset or a DataLoader. {NO_GRAPHS}"
        )
