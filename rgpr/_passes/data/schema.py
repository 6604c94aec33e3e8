"""What a network's `forward` takes, and what a model has learnt about its inputs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from rgpr._passes.data.nested import FIRST, Inputs, Nested
from rgpr.likelihoods import LIKELIHOODS, Likelihood


@dataclass(frozen=True)
class Signature:
    """The arguments of a `forward`. The default is that of a function of one tensor."""

    positional: tuple[str, ...] = ("x",)
    keywords: frozenset[str] = frozenset()  # what can be passed by name
    required: tuple[str, ...] = ("x",)
    any_positional: bool = False
    any_keyword: bool = False
    takes_dict: bool = False  # by the annotation of its first argument

    @classmethod
    def of(cls, forward: Callable[..., Any]) -> Signature:
        """Read it from the function."""
        try:
            found = list(inspect.signature(forward).parameters.values())
        except (TypeError, ValueError):
            return cls()
        fixed = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        annotation = str(fixed[0].annotation) if fixed else ""
        return cls(
            tuple(p.name for p in fixed if p.kind != p.KEYWORD_ONLY),
            frozenset(p.name for p in fixed if p.kind != p.POSITIONAL_ONLY),
            tuple(p.name for p in fixed if p.default is p.empty),
            any(p.kind == p.VAR_POSITIONAL for p in found),
            any(p.kind == p.VAR_KEYWORD for p in found),
            bool(re.match(r"(<class ')?[\w.]*([dD]ict|Mapping|BatchEncoding)\b", annotation)),
        )

    def has_room(self, count: int) -> bool:
        """Whether it takes that many arguments by position."""
        return self.any_positional or count <= len(self.positional)

    def nest(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        convert: Callable[[Any, str], Any] = lambda value, name: value,
    ) -> Inputs:
        """The inputs of one call. A tensor has the same name by position as by keyword."""
        tensors: dict[str, Tensor] = {}

        def place(value: Any, path: tuple[object, ...]) -> Any:
            name = f"{FIRST}:{'.'.join(map(str, path))}" if path else FIRST
            value = convert(value, name)
            if isinstance(value, Tensor):
                tensors[name] = value
                return name
            if isinstance(value, Mapping):
                return {key: place(item, (*path, key)) for key, item in value.items()}
            if type(value) in (tuple, list):
                return type(value)(place(item, (*path, i)) for i, item in enumerate(value))
            return value

        first, kwargs = next(iter(self.positional), None), dict(kwargs)
        if not args and first in kwargs:
            args = [kwargs.pop(first)]
        names = [*self.positional, *range(len(self.positional), len(args))]
        slots = tuple(place(value, (names[i],) if i else ()) for i, value in enumerate(args))
        by_name = {key: place(value, (key,)) for key, value in kwargs.items()}
        if missing := [n for n in self.required if n not in (*names[: len(args)], *kwargs)]:
            raise TypeError(
                f"The network's forward() also needs {', '.join(missing)}. Pass the inputs as a "
                f"dict with the keys {list(self.required)}, or as a tuple in that order, as in "
                "((first, second), targets)."
            )
        if slots == (FIRST,) and not by_name:
            return tensors[FIRST]
        return Nested(tensors, slots, by_name)


@dataclass
class Schema:
    """What the data have shown so far. All fields but the first three are saved with the model."""

    signature: Signature = field(default_factory=Signature)
    family: Likelihood = LIKELIHOODS["classification"]
    # By an input's name and size: the cells in which the network has filled in a NaN.
    filled: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of a row, in the first batch
    flexible: list[str] = field(default_factory=list)  # inputs whose second axis has changed
    casts: dict[str, str] = field(default_factory=dict)  # "input torch.uint8": "float" or "own"
    columns: dict[str, list[str]] = field(default_factory=dict)  # of DataFrames
    positions: int = 1  # how many tensors came as a tuple
    whole_dict: bool = False  # whether the network gets a dict as one argument
    outputs: int | None = None
    output_shape: list[int] | None = None  # of a row in the first batch, if it has several axes
    class_axis: int | None = None  # in the network's outputs, if they are logits at many positions
    classes: list[str] | None = None
    ignore_index: int = -100  # the label of rows and positions that never count
    masks_classes: bool = False  # whether the network may rule classes out after its last layer
    one_row: bool = False  # whether the network takes only one row at a time
    rows_compared: bool = False  # whether rows have been shown not to depend on their batch
    call: list[Any] | None = None  # of the first batch: `Nested`'s args and kwargs, and the types

    @property
    def class_count(self) -> int:
        """How many classes or labels there are. One logit means two classes."""
        if not self.family.HAS_LOGITS:
            return 0
        return max(self.outputs or 0, 2 if self.family.HAS_CLASSES else 1)
