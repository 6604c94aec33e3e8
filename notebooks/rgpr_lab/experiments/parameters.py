"""A notebook's parameters, as the cell tagged "parameters" declares them."""

from __future__ import annotations

import ast
import math
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rgpr_lab.experiments.checks import choice

_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "a text in quotes",
}
_TAKEN: dict[type, Any] = {
    bool: bool,
    int: numbers.Integral,
    float: numbers.Real,
    str: (str, os.PathLike),
}
_TRUTHS = {"true": True, "false": False}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Parameter:
    """A name that the parameters cell assigns, as in `name = default  # comment`.

    Its annotation or its default gives the type. A comment that starts with "one of" lists the
    valid values. If the default is not a plain number, text or truth value, the `kind` may be
    unknown until the notebook runs. Values then stay as they were typed, and so does the default.
    """

    name: str
    default: bool | int | float | str
    comment: str
    kind: type | None

    @property
    def choices(self) -> list[str]:
        """The valid values, if the comment lists them."""
        listed = re.match(r"one of ([^;]+)", self.comment)
        return listed[1].split(", ") if listed else []

    def parse(self, text: str) -> Any:
        """The value that `text` from the command line stands for."""
        kind = self.kind or str
        try:
            value = _TRUTHS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            value = math.nan
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{self.name} must be {_KINDS[kind]}, not {text!r}.")
        if self.choices:
            choice(self.name, str(value), self.choices)
        return value

    def assignment(self, value: Any) -> str:
        """The line of Python that gives it a parsed value."""
        name = self.name
        if self.kind is not None:
            return f"{name} = {value!r}"
        try:
            literal = (
                _TRUTHS[value.lower()] if value.lower() in _TRUTHS else ast.literal_eval(value)
            )
        except (SyntaxError, ValueError, TypeError):
            literal = value
        is_text = f"isinstance({name}, str) or hasattr({name}, '__fspath__')"
        return f"{name} = type({name})({value!r}) if {is_text} else {literal!r}"

    def check(self, value: Any) -> Any:
        """The same for a value that was set in Python."""
        kind = self.kind or str
        if not isinstance(value, _TAKEN[kind]) or (isinstance(value, bool) and kind is not bool):
            raise ValueError(f"{self.name} must be {_KINDS[kind]}, not {value!r}.")
        return self.parse(str(value))


def declared(cells: Iterable[Mapping[str, Any]]) -> dict[str, Parameter]:
    """The parameters of a notebook with these cells, by name."""
    found: dict[str, Parameter] = {}
    for cell in filter(is_declaring, cells):
        source = "".join(cell["source"])
        for statement in statements(source):
            found |= {each.name: each for each in assigned(statement, source)}
    return found


def is_declaring(cell: Mapping[str, Any]) -> bool:
    """Whether it is a code cell with the tag "parameters"."""
    return cell["cell_type"] == "code" and "parameters" in cell.get("metadata", {}).get("tags", ())


def statements(source: str) -> list[ast.stmt]:
    """Those of a cell. A line of IPython's own, such as `%time` or `!ls`, does nothing here."""
    try:
        return ast.parse(re.sub(r"(?m)^([ \t]*)[%!]+[\w./].*", r"\1pass", source)).body
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno} of its parameters cell: {error.msg}") from error


def assigned(statement: ast.stmt, source: str) -> list[Parameter]:
    """The parameters that one statement of the cell `source` sets."""
    line = source.split("\n")[(statement.end_lineno or 1) - 1]
    rest = line.encode()[statement.end_col_offset :].decode().strip()
    comment = rest.strip("# ") if rest.startswith("#") else ""
    match statement:
        case ast.Assign(targets, value):
            pairs = [pair for target in targets for pair in _unpacked(target, value)]
            return [_parameter(name, part, None, comment) for name, part in pairs]
        case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as value):
            kinds = {kind.__name__: kind for kind in _KINDS}
            return [_parameter(name, value, kinds.get(ast.unparse(annotation)), comment)]
        case ast.AugAssign(ast.Name(name)):
            return [_parameter(name, None, None, comment)]
    # What an `if` or a `try` sets is not known until it runs.
    inner = [each.name for child in _blocks(statement) for each in assigned(child, source)]
    return [_parameter(name, None, None, "") for name in inner]


def _blocks(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements directly inside another, unless they have variables of their own."""
    for child in () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.stmt) else _blocks(child)


def _unpacked(target: ast.expr, value: ast.expr | None) -> list[tuple[str, ast.expr | None]]:
    """Each name with its own part of the value, if that is written out."""
    if isinstance(target, ast.Name):
        return [(target.id, value)]
    targets = getattr(target, "elts", [])
    parts = getattr(value, "elts", [])
    parts = parts if len(parts) == len(targets) else [None] * len(targets)
    return [pair for own, part in zip(targets, parts, strict=True) for pair in _unpacked(own, part)]


def _parameter(name: str, value: ast.expr | None, kind: type | None, comment: str) -> Parameter:
    if value is None:
        return Parameter(name, "…", comment, kind)
    try:
        default = ast.literal_eval(value)
    except (ValueError, TypeError):
        default = None
    default = float(default) if kind is float and type(default) is int else default
    if type(default) in _KINDS:
        return Parameter(name, default, comment, type(default))
    return Parameter(name, ast.unparse(value), comment, kind)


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
