"""Which notebooks there are, and which parameters and values each takes."""

from __future__ import annotations

import ast
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rgpr.arguments import choice
from rgpr.paper import environment

_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number"}


@dataclass(frozen=True)
class Parameter:
    """A line `name = default  # comment` of the parameters cell.

    The default gives the type. A comment that starts with "one of" lists the valid values.
    """

    name: str
    default: bool | int | float | str
    comment: str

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


@dataclass(frozen=True)
class Notebook:
    """A notebook file. Its name is the file's, without the order prefix."""

    path: Path
    name: str
    title: str
    parameters: dict[str, Parameter]

    @classmethod
    def read(cls, path: Path) -> Notebook:
        """Take the title from the first line, and the parameters from the tagged cell."""
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        parameters = {}
        for cell in cells:
            if "parameters" in cell["metadata"].get("tags", ()):
                for line in "".join(cell["source"]).splitlines():
                    if found := re.fullmatch(r"(\w+) = (.+?)(?:  # (.*))?", line):
                        name, default, comment = found.groups(default="")
                        parameters[name] = Parameter(name, ast.literal_eval(default), comment)
        title = "".join(cells[0]["source"]).splitlines()[0].lstrip("# ")
        return cls(path, re.sub(r"^\d+_", "", path.stem), title, parameters)

    def parse(self, given: dict[str, str]) -> dict[str, Any]:
        """Check and convert parameters from the command line."""
        what = f"parameter of {self.name}"
        return {
            name: self.parameters[choice(what, name, self.parameters)].parse(text)
            for name, text in given.items()
        }


def notebooks() -> dict[str, Notebook]:
    """All notebooks by name, in reading order."""
    found = map(Notebook.read, sorted(environment.NOTEBOOKS.glob("*.ipynb")))
    return {notebook.name: notebook for notebook in found}
