"""Running one notebook through papermill, and noticing every way in which it can fail."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill

from rgpr_lab.experiments import own_files
from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.runner.notebooks import kernel, paths
from rgpr_lab.runner.notebooks.catalogue import Notebook
from rgpr_lab.runner.notebooks.injection import with_values

_WIDGET = "application/vnd.jupyter.widget-view+json"


class NotebookError(RuntimeError):
    """A notebook did not run to its end. The message is the cause."""


def execute(
    notebook: Notebook,
    parameters: dict[str, Any],
    out: Path,
    *,
    environment: Mapping[str, str] | None = None,
    stop: Callable[[], str] = str,
) -> Path:
    """Write the executed notebook, and through it its results, to the folder `out`.

    What an earlier run of the notebook left there moves to `out/superseded`.

    Args:
        notebook: What to run.
        parameters: Checked values.
        out: The folder.
        environment: The kernel's variables, if not this process's. Also hides the progress bar.
        stop: Is asked again and again; once it returns a reason, the run ends with that error.
    """
    with room_for(notebook, parameters, out):
        parameters = paths.located(notebook, parameters, out)
        return _execute(notebook, parameters, out / notebook.path.name, environment, stop)


@contextmanager
def room_for(notebook: Notebook, parameters: dict[str, Any], out: Path) -> Iterator[None]:
    """A block in which only this run writes to `out`, and an earlier one is out of its way."""
    files = require_room(notebook, parameters, out)
    with own_files.locked(out / f".{notebook.name}.lock", f"run of {notebook.name}"):
        own_files.supersede(notebook.name, files, out)
        yield


def _execute(
    notebook: Notebook,
    parameters: dict[str, Any],
    target: Path,
    environment: Mapping[str, str] | None,
    stop: Callable[[], str],
) -> Path:
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    quiet = environment is not None or not sys.stderr.isatty()
    try:
        with kernel.supervised(environment, paths.working_folder(notebook), stop) as manager:
            executed = papermill.execute_notebook(
                with_values(notebook, parameters),
                _literal(target),
                kernel_name="python3",
                language="python",
                kernel_manager_class=manager,
                start_timeout=300,  # a cluster's shared disk can be slow
                progress_bar=not quiet and {"desc": notebook.name},
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}".rstrip(": ")
        raise NotebookError(f"{cause} (cell {error.exec_count}).") from error
    except RuntimeError as error:  # the kernel died, or never started
        raise NotebookError(stop() or f"{error}. Did the machine run out of memory?") from error
    if not finished(executed):  # papermill takes sys.exit(0), and Ctrl-C, for success
        if any(output.get("ename") == "SystemExit" for output in _outputs(executed)):
            raise NotebookError("it called sys.exit before its end.")
        raise KeyboardInterrupt
    for cell in executed.cells:  # progress bars mean nothing once the kernel has gone
        if cell.cell_type == "code":
            cell.outputs = [each for each in cell.outputs if _WIDGET not in each.get("data", {})]
    executed.metadata.pop("widgets", None)
    executed.metadata.papermill.input_path = notebook.path.name  # in place of a copy of all cells
    executed.metadata[own_files.STAMP] = own_files.sources(executed)
    write_atomically(target, f"{nbformat.writes(executed)}\n".encode())
    return target


def require_room(notebook: Notebook, parameters: dict[str, Any], out: Path) -> list[Path]:
    """The files that a run writes to `out`. It is refused if one of them is the user's."""
    files = [out / notebook.path.name]
    if "out" in notebook.parameters:
        files += own_files.of_run(notebook.name, notebook.defaults | parameters, out)
    own_files.require_replaceable(
        files, [notebook.path, *paths.named(notebook, parameters).values()]
    )
    return files


def attempt(notebook: Notebook, parameters: dict[str, Any], out: Path) -> bool:
    """`execute`, but print the error, and tell whether there was none."""
    try:
        execute(notebook, parameters, out)
    except NotebookError as error:
        report_failure(notebook, str(error), out)
        return False
    return True


def report_failure(notebook: Notebook, cause: str, out: Path) -> None:
    """Print why a notebook failed, and where to see it."""
    where = out / notebook.path.name
    print(f"rgpr: The notebook {notebook.name} failed: {cause}\n      See {where}", file=sys.stderr)


def finished(executed: nbformat.NotebookNode) -> bool:
    """Tell whether papermill ran a notebook to its end without an error."""
    states = {cell.metadata.get("papermill", {}).get("status") for cell in executed.cells}
    return states == {"completed"} and all(o.output_type != "error" for o in _outputs(executed))


def _outputs(executed: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [output for cell in executed.cells for output in cell.get("outputs", ())]


def _literal(path: Path) -> str:
    """A path that papermill will take for neither a template nor a URL."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")
