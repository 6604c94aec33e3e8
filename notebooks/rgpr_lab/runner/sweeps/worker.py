"""What a Dask worker does with a job. All that it makes travels back in the reply."""

from __future__ import annotations

import json
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import distributed

from rgpr_lab.experiments import own_files
from rgpr_lab.runner.notebooks.execution import NotebookError, execute
from rgpr_lab.runner.sweeps.grid import Job


class Reply(NamedTuple):
    """The executed notebook and the files that it wrote, by name; and the error, if it failed."""

    files: dict[str, bytes]
    error: str = ""


def run(job: Job, source: bytes, threads: int | None, timeout: float | None) -> Reply:
    """Execute the notebook `source` in a folder that is then removed."""
    worker, start = distributed.get_worker(), time.monotonic()
    key = worker.get_current_task()

    def stop() -> str:
        if timeout and time.monotonic() - start > timeout:
            return f"it was stopped after {timeout:g} s. Raise --timeout."
        # Dask cannot interrupt a running task. It only marks one whose client has given it up.
        task = worker.state.tasks.get(key)
        wanted = task and task.state != "cancelled" and not worker.status.name.startswith("clos")
        return "" if wanted else "it was cancelled."

    environment = dict(os.environ, TQDM_DISABLE="1")
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask's setting slows torch down
    for library in ("OMP", "MKL", "OPENBLAS") if threads else ():
        environment[f"{library}_NUM_THREADS"] = str(threads)
    # Dask clears its own folder, even that of a worker that was killed.
    with tempfile.TemporaryDirectory(dir=worker.local_directory) as folder:
        notebook = replace(job.notebook, path=Path(folder) / job.notebook.path.name)
        notebook.path.write_bytes(source)
        out, error = Path(folder) / "out", ""
        try:
            execute(notebook, job.given, out, environment=environment, stop=stop)
        except NotebookError as failure:
            error = str(failure)
        paths = [path for path in out.rglob("*") if path.is_file() and path.suffix != ".lock"]
        files = {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}
    if (name := notebook.path.name) in files:  # it will lie beside its results, on another machine
        executed = json.loads(
            files[name].replace(bytes(out), b".").replace(os.fsencode(folder), b".")
        )
        executed["metadata"][own_files.STAMP] = own_files.sources(executed)
        files[name] = json.dumps(executed, indent=1, ensure_ascii=False).encode()
    return Reply(files, error)
