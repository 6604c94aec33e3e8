"""`rgpr sweep`: run what a folder still lacks of a grid, and say how it went."""

from __future__ import annotations

import signal
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import rgpr
from rgpr_lab.runner.notebooks.messages import show_warnings
from rgpr_lab.runner.sweeps import cluster
from rgpr_lab.runner.sweeps.grid import Job
from rgpr_lab.runner.sweeps.sweep_folder import Record, SweepFolder


def sweep(
    jobs: Sequence[Job],
    out: Path,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    threads: int | None = None,
    timeout: float | None = None,
) -> bool:
    """Run the jobs that have not finished in `out`, and tell whether all now have."""
    folder = SweepFolder(out)
    with folder.writing():
        to_do, outdated = plan(jobs, folder)
        if to_do:
            workers = min(len(to_do), workers or min(cluster.CORES, cluster.MOST_WORKERS))
            threads = threads or (None if scheduler else max(1, cluster.CORES // workers))
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C
            try:
                with cluster.connect(scheduler, workers) as client:
                    for key in outdated:
                        folder.supersede(key)
                    for job in to_do:
                        folder.expect(job)
                    cluster.run(client, to_do, folder.keep, threads=threads, timeout=timeout)
            finally:
                signal.signal(signal.SIGTERM, previous)

    show_warnings(folder.folder(job.key) / job.notebook.path.name for job in to_do)
    records = folder.records()
    failed = [job for job in jobs if records[job.key].status != "finished"]
    for job in failed:
        where, cause = folder.folder(job.key), records[job.key].error
        print(f"rgpr: {job} failed: {cause}\n      See {where}", file=sys.stderr)
    print(f"{len(jobs) - len(failed)} of {len(jobs)} jobs have finished: {out / 'results.csv'}")
    return not failed


def plan(jobs: Sequence[Job], folder: SweepFolder) -> tuple[list[Job], list[str]]:
    """The jobs to run, and the keys of the finished ones that must not be mixed with them.

    Another release of rgpr may compute differently. So its jobs stay as long as the grid is
    complete, and are outdated once something is to be added.
    """
    done = {key: each for key, each in folder.records().items() if each.status == "finished"}
    causes = {key: cause for key, record in done.items() if (cause := _change(record, jobs))}
    adding = {job.notebook.name for job in jobs if job.key not in done or job.key in causes}
    for key, record in done.items():
        if record.notebook in adding and record.release != rgpr.__version__:
            causes.setdefault(key, "rgpr's version")
    to_do = [job for job in jobs if job.key not in done or job.key in causes]
    print(f"{len(to_do)} to run, {len(jobs) - len(to_do)} finished before.", flush=True)
    for cause, number in Counter(causes.values()).items() if to_do else ():
        print(
            f"rgpr: {cause} has changed since {number} job(s) ran. Their results go to "
            f"{folder.path / 'superseded'}, and those in this grid are run again.",
            file=sys.stderr,
        )
    return to_do, list(causes)


def _change(record: Record, jobs: Sequence[Job]) -> str:
    """What the user has changed since a job ran, as far as today's `jobs` show it."""
    for job in (job for job in jobs if job.notebook.name == record.notebook):
        upgraded = job.notebook.comes_with_rgpr and record.release != rgpr.__version__
        if job.notebook.code != record.code and not upgraded:
            return f"the code of {record.notebook}"
        values = job.notebook.defaults | job.given
        for name, digest in job.inputs.items():
            same_path = record.parameters.get(name) == values[name]
            if same_path and (record.inputs or {}).get(name) != digest:
                return str(values[name])
    return ""
