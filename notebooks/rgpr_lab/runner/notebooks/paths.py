"""Which parameters name files, and where those lie.

A user's own notebook runs in its own folder, as it does in Jupyter. So its defaults are read from
there, while a path that was typed on the command line means the caller's folder.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rgpr_lab.experiments.parameters import Parameter
from rgpr_lab.runner.notebooks.catalogue import Notebook


def working_folder(notebook: Notebook) -> Path:
    """Where it runs. A cluster's worker may not have the notebook's own folder."""
    return notebook.home if notebook.home and notebook.home.is_dir() else Path.cwd()


def located(
    notebook: Notebook, given: Mapping[str, Any], out: Path | None = None
) -> dict[str, Any]:
    """The given values and the folder `out`, with paths that the notebook will find."""
    values, home = dict(given), working_folder(notebook)
    moved = not home.samefile(Path.cwd())
    for name, text in given.items():
        if moved and _path(notebook.parameters[name], text, Path.cwd(), home):
            values[name] = str(Path(text).expanduser().absolute())
    if out is not None and "out" in notebook.parameters:
        values["out"] = str(out.absolute() if moved else out)
    return values


def named(notebook: Notebook, given: Mapping[str, Any]) -> dict[str, Path]:
    """The files and folders that exist, and that a run with these values may read."""
    found, home = {}, working_folder(notebook)
    for name, value in (notebook.defaults | dict(given)).items():
        path = _path(notebook.parameters[name], value, Path.cwd() if name in given else home, home)
        if path and path.exists() and name != "out":
            found[name] = path
    return found


def _path(parameter: Parameter, value: object, start: Path, home: Path) -> Path | None:
    """What a value names from the folder `start`, if it is meant as a path."""
    if not isinstance(value, str) or not value or parameter.choices:
        return None
    path = _joined(start, value)
    if value.startswith(("./", "../")) or os.path.isfile(path):  # noqa: PTH113
        return path
    # A word such as "train" may be a folder's name by chance, unless the parameter is for paths.
    for_paths = parameter.kind is None or parameter.default == ""
    for_paths |= _is_folder(home, str(parameter.default))
    if (for_paths and os.path.isdir(path)) or ("/" in value and _is_folder(start, value)):  # noqa: PTH112
        return path
    return None


def _is_folder(start: Path, text: str) -> bool:
    """A mark alone, such as "." or "/", is taken for a separator."""
    return bool(re.search(r"\w", text)) and os.path.isdir(_joined(start, text))  # noqa: PTH112


def _joined(start: Path, text: str) -> Path:
    """Of FILE.py:FUNCTION it is the file. Unlike pathlib, `os.path` takes any text."""
    return start / os.path.expanduser(re.sub(r"(?<=\.py):\w+$", "", text))  # noqa: PTH111
