"""The guide's table of notebooks, from which the report takes its menu."""

from __future__ import annotations

import re
from typing import NamedTuple

import nbformat

from rgpr_lab.experiments import environment

_ROW = re.compile(r"^\| \[(.+?)\]\(\d+_(\w+)\.ipynb\) \| (.+?) \|", re.MULTILINE)


class Entry(NamedTuple):
    """One notebook in the guide."""

    title: str
    question: str


def entries() -> dict[str, Entry]:
    """By the notebooks' names, in the order in which to read them."""
    found = {"index": Entry("Guide and glossary", "")}
    for path in environment.NOTEBOOKS.glob("*_index.ipynb"):
        text = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells)
        found |= {name: Entry(title, question) for title, name, question in _ROW.findall(text)}
    return found
