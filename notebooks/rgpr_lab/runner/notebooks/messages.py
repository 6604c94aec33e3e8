"""What the terminal shows of an executed notebook."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from pathlib import Path

import nbformat

# Python writes "file:line: UserWarning: message", and rgpr's notebooks only "Warning: message".
_WARNING = re.compile(r"^(?:.*?:\d+: \w*)?Warning: (.*)", re.MULTILINE)


def summary(path: Path) -> str:
    """What the cells tagged "summary" printed."""
    cells = nbformat.read(path, as_version=4).cells
    tagged = (cell for cell in cells if "summary" in cell.metadata.get("tags", ()))
    return "".join(_stream(cell, "stdout") for cell in tagged)


def show_warnings(paths: Iterable[Path]) -> None:
    """Print each warning that these notebooks raised, once."""
    notebooks = (nbformat.read(path, as_version=4) for path in paths if path.is_file())
    texts = (_stream(cell, "stderr") for notebook in notebooks for cell in notebook.cells)
    for message in dict.fromkeys(found for text in texts for found in _WARNING.findall(text)):
        print(f"rgpr: warning: {message}", file=sys.stderr)


def _stream(cell: nbformat.NotebookNode, name: str) -> str:
    return "".join(each.text for each in cell.get("outputs", ()) if each.get("name") == name)
