"""Putting the values from the command line into a notebook."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from rgpr_lab.experiments import parameters
from rgpr_lab.runner.notebooks.catalogue import Notebook

_INJECTED = "injected-parameters"  # papermill's tag


def with_values(notebook: Notebook, values: Mapping[str, Any]) -> NotebookNode:
    """The notebook, as if its parameters cells had been edited to give these values.

    papermill would serve only the first such cell, and leave what that derives as it was.
    """
    source: NotebookNode = nbformat.v4.upgrade(nbformat.read(notebook.path, as_version=4))
    lines = {name: notebook.parameters[name].assignment(value) for name, value in values.items()}
    cells = [cell for cell in source.cells if _INJECTED not in cell.metadata.get("tags", ())]
    source.cells = []
    for cell in cells:
        source.cells += _overridden(cell, lines) if parameters.is_declaring(cell) else [cell]
    source.metadata.papermill = {"parameters": dict(values)}
    return source


def _overridden(cell: NotebookNode, lines: Mapping[str, str]) -> Iterator[NotebookNode]:
    """The cell and then its new values. It is cut in two wherever it reads one of those itself."""
    source = cell.source.split("\n")
    pending: dict[str, str] = {}
    start = end = 0
    for statement in parameters.statements(cell.source):
        if _reads(statement) & pending.keys() and statement.lineno > end:
            yield new_code_cell("\n".join(source[start:end]), metadata={"tags": ["parameters"]})
            yield _injected(pending)
            pending, start = {}, end
        names = [each.name for each in parameters.assigned(statement, cell.source)]
        pending |= {name: lines[name] for name in names if name in lines}
        end = statement.end_lineno or end
    yield nbformat.from_dict(cell | {"source": "\n".join(source[start:])})
    if pending:
        yield _injected(pending)


def _reads(statement: ast.stmt) -> set[str]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Load)}


def _injected(lines: Mapping[str, str]) -> NotebookNode:
    code = "\n".join(["# Parameters", *lines.values()])
    cell: NotebookNode = new_code_cell(code, metadata={"tags": [_INJECTED]})
    return cell
