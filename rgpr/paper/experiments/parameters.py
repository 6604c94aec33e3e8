"""A notebook's parameters, as the cell tagged "parameters" declares them."""

from __future__ import annotations

import ast
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rgpr._core.arguments import choice

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "a text in quotes",
}
_TAKEN = {bool: bool, int: numbers.Integral, float: numbers.Real, str: (str, os.PathLike)}


@dataclass(frozen=True)
class Parameter:
    """A line `name = default  # comment` of the parameters cell.

    The default gives the type. A comment that starts with "one of" lists the valid values.
    """

    name: str
    default: bool | int | float | str
    comment: str

    @classmethod
    def read(cls, line: str) -> Parameter | None:
        """The parameter that a line sets, if it sets one to a number, a text or a truth value."""
        try:
            match ast.parse(line).body:
                case [
                    ast.Assign([ast.Name(name)], value)
                    | ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
                ]:
                    default = ast.literal_eval(value)
                    comment = line.encode()[value.end_col_offset :].decode().strip("# ")
                    if isinstance(default, bool | int | float | str):
                        return cls(name, default, comment)
        except (SyntaxError, ValueError):
            pass
        return None

    def parse(self, text: str) -> Any:
        """The value that `text` from the command line stands for."""
        kind = type(self.default)
        try:
            value = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            value = math.nan
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{self.name} must be {_KINDS[kind]}, not {text!r}.")
        if listed := re.match(r"one of ([^;]+)", self.comment):
            choice(self.name, str(value), listed[1].split(", "))
        return value

    def check(self, value: Any) -> Any:
        """The same for a value that was set in Python."""
        kind = type(self.default)
        if not isinstance(value, _TAKEN[kind]) or (isinstance(value, bool) and kind is not bool):  # type: ignore[arg-type]
            raise ValueError(f"{self.name} must be {_KINDS[kind]}, not {value!r}.")
        return self.parse(str(value))


def declared(cells: Iterable[Mapping[str, Any]]) -> dict[str, Parameter]:
    """The parameters of a notebook with these cells, by name."""
    tagged = (cell for cell in cells if "parameters" in cell.get("metadata", {}).get("tags", ()))
    lines = (line for cell in tagged for line in "".join(cell["source"]).splitlines())
    return {parameter.name: parameter for parameter in filter(None, map(Parameter.read, lines))}


_RUNNING: dict[str, tuple[Mapping[str, Any], dict[str, Any]]] = {}


def watch(notebook: str, variables: Mapping[str, Any], names: Iterable[str]) -> None:
    """Note which values a running notebook's parameters have now."""
    _RUNNING[notebook] = variables, {name: variables[name] for name in names}


def require_unchanged(notebook: str) -> None:
    """Refuse to record under old values. The new ones may not have reached every cell either."""
    variables, values = _RUNNING.get(notebook, ({}, {}))
    for name, value in values.items():
        if variables[name] != value:
            raise ValueError(
                f"{name} has changed from {value!r} to {variables[name]!r}, so the results would "
                "be filed under the wrong value. Run all cells again, from the imports on."
            )
