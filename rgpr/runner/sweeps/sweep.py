"""`rgpr sweep`: run what a folder still lacks of a grid, and say how it went."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from rgpr.runner.sweeps import cluster
from rgpr.runner.sweeps.grid import Job
from rgpr.runner.sweeps.sweep_folder import SweepFolder

_MOST_WORKERS = 4  # by default: each job takes a few GB of memory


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
        if to_do := missing(jobs, folder):
            workers = min(len(to_do), workers or min(cluster.CORES, _MOST_WORKERS))
            threads = threads or (None if scheduler else max(1, cluster.CORES // workers))
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C
            try:
                with cluster.connect(scheduler, workers) as client:
                    for job in to_do:
                        folder.expect(job)
                    cluster.run(client, to_do, folder.keep, threads=threads, timeout=timeout)
            finally:
                signal.signal(signal.SIGTERM, previous)

    records = folder.records()
    failed = [job for job in jobs if records[job.key].status != "finished"]
    for job in failed:
        where, cause = folder.folder(job.key), records[job.key].error
        print(f"rgpr: {job} failed: {cause}\n      See {where}", file=sys.stderr)
    print(f"{len(jobs) - len(failed)} of {len(jobs)} jobs have finished: {out / 'results.csv'}")
    return not failed


def missing(jobs: Sequence[Job], folder: SweepFolder) -> list[Job]:
    """The jobs that have not finished in `folder` on their present inputs. Says how many have."""
    done = {key: each for key, each in folder.records().items() if each.status == "finished"}
    changed, unknown = set(), set()
    for job in (job for job in jobs if job.key in done):
        record = done[job.key]
        for name, digest in job.inputs.items():
            if record.inputs is None:
                unknown.add(record.parameters.get(name, name))
            elif record.inputs.get(name, digest) != digest:
                changed.add(record.parameters.get(name, name))
                done.pop(job.key, None)
    to_do = [job for job in jobs if job.key not in done]
    print(f"{len(to_do)} to run, {len(jobs) - len(to_do)} finished before.", flush=True)
    for path in sorted(changed):
        print(
            f"rgpr: {path} has changed, so its jobs are run again. Their earlier results go to "
            f"{folder.path / 'superseded'}.",
            file=sys.stderr,
        )
    for path in sorted(unknown):
        print(
            f"rgpr: jobs that finished under an earlier release are kept, though {path} may have "
            "changed since. If it has, choose a new --out.",
            file=sys.stderr,
        )
    if older := sum(done[job.key].code != job.notebook.code for job in jobs if job.key in done):
        print(
            f"rgpr: the notebook's code has changed since {older} of those ran. They are kept; "
            "to run them again, choose a new --out.",
            file=sys.stderr,
        )
    return to_do
