"""Running one notebook through papermill, and noticing every way in which it can fail."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import Any

import nbformat
import papermill

from rgpr.runner.catalogue import Notebook

_WIDGET = "application/vnd.jupyter.widget-view+json"


class NotebookError(RuntimeError):
    """A notebook did not run to its end."""


def execute(notebook: Notebook, parameters: dict[str, Any], out: Path) -> Path:
    """Write the executed notebook, and through it its results, to the folder `out`."""
    target = out / notebook.path.name
    if target.resolve() == notebook.path.resolve():
        raise ValueError(f"--out {out} would overwrite the notebook itself: choose another folder.")
    out.mkdir(parents=True, exist_ok=True)
    if "out" in notebook.parameters:
        parameters = parameters | {"out": str(out)}
    logging.getLogger("papermill").setLevel(logging.ERROR)
    failed = f"The notebook {notebook.name} failed"
    try:
        executed = papermill.execute_notebook(
            _literal(notebook.path),
            _literal(target),
            parameters,
            kernel_name="python3",
            progress_bar={"desc": notebook.name, "disable": not sys.stderr.isatty()},
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}".rstrip(": ")
        raise NotebookError(
            f"{failed} in cell {error.exec_count}, see {target}\n{cause}"
        ) from error
    except RuntimeError as error:  # the kernel died, or never started
        raise NotebookError(f"{failed}, see {target}\n{error}") from error
    cells = [cell for cell in executed.cells if cell.cell_type == "code"]
    if any(output.output_type == "error" for cell in cells for output in cell.outputs):
        # papermill takes sys.exit(0) for success.
        raise NotebookError(f"{failed}: it called sys.exit before its end, see {target}")
    for cell in cells:  # progress bars mean nothing once the kernel has gone
        cell.outputs = [output for output in cell.outputs if _WIDGET not in output.get("data", {})]
    executed.metadata.pop("widgets", None)
    nbformat.write(executed, target)
    return target


def _literal(path: Path) -> str:
    """A path that papermill will take for neither a template nor a URL."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")
