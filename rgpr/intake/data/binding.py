"""One batch as the user gave it: which parts are inputs, which are targets, and where each goes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from rgpr.intake.data import arrays
from rgpr.intake.data.arrays import is_array, is_numbers
from rgpr.intake.data.inputs import FIRST, NO_GRAPHS, Inputs, Nested, describe, named
from rgpr.intake.data.schema import Schema
from rgpr.intake.data.signature import Signature
from rgpr.likelihoods import Likelihood

FORMS = "a DataLoader, a Dataset, an iterable of batches or an (inputs, targets) pair"
TARGET_KEYS = ("targets", "target", "y", "labels", "label")
_INPUT_KEYS = ("inputs", "input", "x", "images", "image", "img", "pixel_values", "features")
_LABEL_TYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
_Call: TypeAlias = tuple[Sequence[Any], dict[str, Any]]


class Binder:
    """Takes batches apart, by what the network takes and by what earlier batches have shown."""

    def __init__(self, signature: Signature, likelihood: Likelihood, schema: Schema) -> None:
        self.signature = signature
        self.likelihood = likelihood
        self.schema = schema

    def note(self, **facts: Any) -> None:
        """Add to the schema."""
        self.schema = replace(self.schema, **facts)

    def bind(self, batch: Any, *, with_targets: bool, learning: bool) -> tuple[Inputs, Any]:
        """The inputs, and the targets as they came. While `learning`, columns' names are noted."""
        if isinstance(batch, Tensor) and batch.ndim and len(self.signature.required) < 2:
            return batch, None
        call: _Call = [batch], {}
        targets = None
        if isinstance(batch, Mapping):
            required = self.signature.required[1:]  # The y of forward(x, y) is an input.
            keys = [key for key in TARGET_KEYS if key in batch and key not in required]
            targets = batch[keys[0]] if keys else None
            inputs = {key: value for key, value in batch.items() if key not in keys}
            call = self._from_dict(inputs, with_own_targets=False)
        elif isinstance(batch, tuple | list) and batch:
            call, targets = self._from_tuple(batch, with_targets)
        x = self.signature.bound(*call, partial(self._input, learning))
        _require_rows(x)
        return x, targets

    def tensor(self, value: Any, name: str, *, learning: bool) -> Tensor:
        """A DataFrame's columns are put into the order in which they first came."""
        names = arrays.column_names(value)
        if names and learning and name not in self.schema.columns:
            self.note(columns=self.schema.columns | {name: names})
        if names:
            value = arrays.with_columns(value, names, self.schema.columns.get(name, names))
        return arrays.tensor(value, "inputs" if name == FIRST else name)

    def could_be_targets(self, item: Any) -> bool:
        """Whether it is an array of the targets' shape."""
        if not is_array(item):
            return False
        schema = self.schema
        if schema.class_axis is not None and item.ndim == len(schema.output_shape or ()):
            return torch.as_tensor(item[:0]).dtype in _LABEL_TYPES
        return self.likelihood.could_be_targets(tuple(item.shape), schema.outputs)

    def fewest_inputs(self) -> int:
        """As many as `forward` requires by position, or as the model was fitted with."""
        required = set(self.signature.required).intersection(self.signature.positional)
        return max(len(required), self.schema.by_position, 1)

    def leading_inputs(self, items: Sequence[Any]) -> int:
        """How many of a flat tuple's items are inputs, as in (ids, mask, labels).

        Further arrays fill optional arguments of `forward`, up to the first that could be the
        targets, or that the model was not fitted with.
        """
        count, shapes = self.fewest_inputs(), self.schema.shapes
        for item, name in zip(items[count:], self.signature.positional[count:], strict=False):
            unfitted = shapes and f"{FIRST}:{name}" not in shapes
            if unfitted or not is_array(item) or self.could_be_targets(item):
                break
            count += 1
        return count

    def _input(self, learning: bool, value: Any, name: str) -> Any:
        if is_array(value) or is_numbers(value):
            return self.tensor(value, name, learning=learning)
        if isinstance(value, Mapping | tuple | list) and value:
            return value
        raise TypeError(
            f"Inputs must be tensors or arrays, or a dict or tuple of them, not "
            f"{type(value).__name__}. Tokenize texts, turn images into tensors, and pass "
            f"{FORMS}. {NO_GRAPHS}"
        )

    def _from_tuple(self, batch: Sequence[Any], with_targets: bool) -> tuple[_Call, Any]:
        first, count = batch[0], 1
        if isinstance(first, Mapping):
            ignored = set(TARGET_KEYS).difference(self.signature.required)
            inputs = {key: value for key, value in first.items() if key not in ignored}
            args, kwargs = self._from_dict(inputs, with_own_targets=True)
        else:
            if not isinstance(first, tuple | list) or is_numbers(first):
                count = self.leading_inputs(batch[:-1] if with_targets else batch)
                first = batch[:count]
            args, kwargs = first if self.signature.has_room(len(first)) else [tuple(first)], {}
        targets, *rest = batch[count:] or [None]
        if not with_targets and not self.could_be_targets(targets):
            rest.append(targets)
        free = any(map(is_array, rest)) and self.signature.left_out(args, [*kwargs, *TARGET_KEYS])
        if free:
            raise ValueError(
                "A batch has a tensor that would not reach the network, whose forward() also takes "
                f"{free}. If it should, nest the inputs, as in ((first, second), targets), or pass "
                "a dict. If not, leave it out of the batch."
            )
        if with_targets and any(map(self.could_be_targets, rest)):
            raise ValueError(
                "A batch has several arrays that could be its targets, such as weights or row "
                "numbers beside them. Pass batches of (inputs, targets) alone, or dicts with the "
                "key 'labels'."
            )
        return (args, kwargs), targets

    def _from_dict(self, batch: dict[str, Any], *, with_own_targets: bool) -> _Call:
        """The call for a dict. It came `with_own_targets` if the batch was (dict, targets)."""
        takes = self.signature
        kwargs = {k: v for k, v in batch.items() if k in takes.keywords and v is not None}
        rest = {k: v for k, v in batch.items() if k not in kwargs and arrays.is_numeric(v)}
        args = []
        first = next(iter(takes.positional), None)
        if first not in kwargs and takes.has_room(1):
            needed = first in takes.required
            usual = [key for key in _INPUT_KEYS if key in batch and key not in kwargs]
            all_needed = len(rest) > 1 and (with_own_targets or not usual) and not kwargs
            one_argument = len(takes.required) == 1 and bool(takes.keywords)
            as_dict = takes.takes_dict or self.schema.whole_dict or (all_needed and one_argument)
            if needed and as_dict:
                return [rest], kwargs
            keys = usual or (list(rest) if needed or not kwargs else [])
            if len(keys) == 1:
                args = [batch[keys[0]]]
                rest.pop(keys[0], None)
            elif needed or not (kwargs or (takes.any_keyword and rest)):
                raise ValueError(
                    f"Cannot tell which of the keys {list(batch)} holds the inputs. Name the keys "
                    "after the arguments of the network's forward(), and tokenize any texts."
                )
        if takes.any_keyword:
            return args, kwargs | rest
        free = rest and takes.left_out(args, [*kwargs, *TARGET_KEYS])
        if free:
            raise ValueError(
                f"The batch's {', '.join(rest)} would not reach the network, whose forward() takes "
                f"{free}. Rename the key if it should, and leave it out of the batch if not."
            )
        return args, kwargs


def _require_rows(x: Inputs) -> None:
    sizes = {tensor.shape[:1] for tensor in named(x).values()}
    if not sizes:
        raise ValueError("The batch holds no tensor for the network: tokenize any texts first.")
    if len(sizes) > 1 or () in sizes:
        problem = "the same number of rows" if isinstance(x, Nested) else "a batch dimension"
        raise ValueError(
            f"The batch has {describe(x)}, but needs {problem}: each shape must be "
            f"(rows, ...). Put single examples in a Dataset or a DataLoader. {NO_GRAPHS}"
        )
