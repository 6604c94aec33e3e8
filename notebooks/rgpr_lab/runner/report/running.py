"""Running a report's notebooks side by side, on the kind of cluster that a sweep has.

Each gets one thread. On a few cores that is much faster than threads, which crawl under load.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.runner.notebooks import execution
from rgpr_lab.runner.sweeps import cluster
from rgpr_lab.runner.sweeps.grid import Job

_LONGEST = ("rotated_mnist", "cnn_gp_calibration", "speed", "far_away", "deep_gp_and_sorf")


def run(jobs: Sequence[Job], out: Path) -> None:
    """Execute each job's notebook, put its files into `out`, and say how far it has come."""
    workers, finished = min(cluster.CORES, cluster.MOST_WORKERS), itertools.count(1)

    def keep(job: Job, files: dict[str, bytes], error: str) -> None:
        notebook = job.notebook
        if not files:  # the cluster itself has failed
            raise OSError(f"The notebook {notebook.name} could not run: {error}")
        with execution.room_for(notebook, job.given, out):
            for name, content in files.items():
                write_atomically(out / name, content)
        if error:
            execution.report_failure(notebook, error, out)
        state = "failed" if error else "done"
        tqdm.write(f"[{next(finished)}/{len(jobs)}] {notebook.name}: {state}", sys.stdout)
        sys.stdout.flush()

    print(f"Running {len(jobs)} notebooks, {workers} at a time.", flush=True)
    ordered = sorted(jobs, key=lambda job: job.notebook.name not in _LONGEST)  # so none ends alone
    with cluster.connect(None, workers) as client:
        cluster.run(client, ordered, keep, threads=1, timeout=None)
