"""The arguments that a network's `forward` takes."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from rgpr.intake.data.inputs import FIRST, Inputs, Nested

_DICT = re.compile(r"(<class ')?[\w.]*([dD]ict|Mapping|BatchEncoding)\b")


class Signature(NamedTuple):
    """The default is that of a function of one tensor."""

    positional: tuple[str, ...] = ("x",)
    keywords: frozenset[str] = frozenset()  # These can be passed by name.
    required: tuple[str, ...] = ("x",)
    any_positional: bool = False
    any_keyword: bool = False
    takes_dict: bool = False  # The annotation of its first argument says so.

    @classmethod
    def of(cls, forward: Callable[..., Any]) -> Self:
        """Read it from the function."""
        try:
            found = inspect.signature(forward).parameters.values()
        except (TypeError, ValueError):
            return cls()
        fixed = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            positional=tuple(p.name for p in fixed if p.kind != p.KEYWORD_ONLY),
            keywords=frozenset(p.name for p in fixed if p.kind != p.POSITIONAL_ONLY),
            required=tuple(p.name for p in fixed if p.default is p.empty),
            any_positional=any(p.kind == p.VAR_POSITIONAL for p in found),
            any_keyword=any(p.kind == p.VAR_KEYWORD for p in found),
            takes_dict=bool(fixed and _DICT.match(str(fixed[0].annotation))),
        )

    def has_room(self, count: int) -> bool:
        """Whether it takes that many arguments by position."""
        return self.any_positional or count <= len(self.positional)

    def left_out(self, args: Sequence[Any], keys: Sequence[str]) -> str:
        """The first few arguments that a call does not give."""
        taken = {*self.positional[: len(args)], *keys}
        names = dict.fromkeys([*self.positional, *sorted(self.keywords)])
        free = [name for name in names if name not in taken]
        if not free and self.any_positional:
            return "*args"
        return ", ".join(free[:4])

    def bound(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        convert: Callable[[Any, str], Any] = lambda value, name: value,
    ) -> Inputs:
        """The inputs of one call. A tensor has the same name by position as by keyword."""
        tensors: dict[str, Tensor] = {}

        def slot(value: Any, *path: object) -> Any:
            name = f"{FIRST}:{'.'.join(map(str, path))}" if path else FIRST
            value = convert(value, name)
            if isinstance(value, Tensor):
                tensors[name] = value
                return name
            if isinstance(value, Mapping):
                return {key: slot(item, *path, key) for key, item in value.items()}
            if type(value) in (tuple, list):
                return type(value)(slot(item, *path, i) for i, item in enumerate(value))
            return value

        kwargs = dict(kwargs)
        if not args and self.positional and self.positional[0] in kwargs:
            args = [kwargs.pop(self.positional[0])]
        names = [*self.positional, *range(len(self.positional), len(args))][: len(args)]
        slots = tuple(slot(value, names[i]) if i else slot(value) for i, value in enumerate(args))
        by_name = {key: slot(value, key) for key, value in kwargs.items()}
        missing = [name for name in self.required if name not in (*names, *kwargs)]
        if missing:
            raise TypeError(
                f"The network's forward() also needs {', '.join(missing)}. Pass the inputs as a "
                f"dict with the keys {list(self.required)}, or as a tuple in that order, as in "
                "((first, second), targets)."
            )
        if slots == (FIRST,) and not by_name:
            return tensors[FIRST]
        return Nested(tensors, slots, by_name)
