"""Which notebooks there are, and which parameters and values each takes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rgpr_lab.experiments import environment
from rgpr_lab.experiments.checks import choice
from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.experiments.parameters import Parameter, declared

_COPIED = (".ipynb", ".yaml")


@dataclass(frozen=True)
class Notebook:
    """A notebook file. Its name is the file's, without the order prefix."""

    path: Path
    name: str
    title: str
    parameters: dict[str, Parameter]
    code: str  # a hash of its code cells
    home: Path | None  # its own folder, where it runs; rgpr's notebooks run in the caller's

    @classmethod
    def read(cls, path: Path) -> Notebook:
        """Take the title from the first line, and the parameters from the tagged cell."""
        try:
            cells = json.loads(path.read_bytes())["cells"]
            sources = ["".join(cell["source"]) for cell in cells]
            code = [
                s for cell, s in zip(cells, sources, strict=True) if cell["cell_type"] == "code"
            ]
            title = sources[0].partition("\n")[0].lstrip("# ")
            parameters = declared(cells)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"{path} cannot be read as a Jupyter notebook with cells: {error}"
            ) from error
        digest = hashlib.sha256(json.dumps(code).encode()).hexdigest()[:16]
        path, name = path.absolute(), re.sub(r"^\d+_", "", path.stem)
        home = None if path.parent == environment.NOTEBOOKS else path.parent
        return cls(path, name, title, parameters, digest, home)

    @property
    def comes_with_rgpr(self) -> bool:
        """Or else it is the user's own file or copy."""
        return self.home is None

    @property
    def defaults(self) -> dict[str, Any]:
        """The parameters' values as the file has them."""
        return {name: parameter.default for name, parameter in self.parameters.items()}

    def changed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that are not the defaults."""
        return {name: value for name, value in values.items() if value != self.defaults[name]}

    def parse(self, given: Mapping[str, str], *, here: bool = True) -> dict[str, Any]:
        """Check and convert parameters as typed. `here`: the notebook will run on this machine."""
        from rgpr_lab import settings

        what = f"parameter of {self.name}"
        values = {
            name: self.parameters[choice(what, name, self.parameters)].parse(text)
            for name, text in given.items()
        }
        if self.comes_with_rgpr:  # an edited copy may allow other values
            settings.check(self.name, self.defaults | values, here=here)
            if here:
                settings.check_files(self.name, self.defaults | values)
        return values


def notebooks() -> dict[str, Notebook]:
    """All notebooks by name, in reading order."""
    found = map(Notebook.read, sorted(environment.NOTEBOOKS.glob("*.ipynb")))
    return {notebook.name: notebook for notebook in found}


def find(name: str, folder: Path = Path()) -> Notebook:
    """The notebook of that name, or the file at that path from `folder`."""
    if name.endswith(".ipynb"):
        return Notebook.read(folder / Path(name).expanduser())
    known = notebooks()
    return known[choice("notebook", name, known)]


def copy(folder: Path) -> None:
    """Copy the notebooks and the papers' grid into `folder`, unless that would undo an edit."""
    paths = sorted(path for path in environment.NOTEBOOKS.glob("*.*") if path.suffix in _COPIED)
    for path in paths:
        if (own := folder / path.name).exists() and own.read_bytes() != path.read_bytes():
            raise ValueError(f"{own} exists, and differs from the original: choose another folder.")
    for path in paths:
        write_atomically(folder / path.name, path.read_bytes())
