"""Sending jobs to Dask: worker processes on this machine, or an existing cluster."""

from __future__ import annotations

import logging
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import dask.config
import dask.system
import distributed
from tqdm import tqdm

from rgpr_lab.runner.sweeps import worker
from rgpr_lab.runner.sweeps.grid import Job

CORES: int = dask.system.CPU_COUNT  # that this process may use
MOST_WORKERS = 4  # by default: each job takes a few GB of memory
_CONNECT_SECONDS = 5
_LOOPBACK = "127.0.0.1"
# Dask always starts web servers, which ask for no key. These then have nothing to show.
_NO_PAGES: dict[str, list[str]] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


@contextmanager
def connect(scheduler: str | None, workers: int) -> Iterator[distributed.Client]:
    """A client of `scheduler`, or else of that many new workers.

    Those listen on loopback only, and obey nobody who lacks the keys that are made for this run.
    """
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        if scheduler:
            try:
                client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS)
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"No Dask scheduler answers at {scheduler} ({error}). Give the address that "
                    "`dask scheduler` prints, or leave --scheduler out to run on this machine."
                ) from error
            yield stack.enter_context(client)
            return
        stack.enter_context(dask.config.set(_NO_PAGES))
        cluster = distributed.LocalCluster(
            security=True,
            n_workers=workers,
            threads_per_worker=1,
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",  # None would listen on every interface
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # the work happens in kernels, whose memory Dask does not see
            silence_logs=logging.CRITICAL,
        )
        client = stack.enter_context(distributed.Client(stack.enter_context(cluster)))
        client.run(_ignore_interrupts)
        yield client


def run(
    client: distributed.Client,
    jobs: Sequence[Job],
    keep: Callable[[Job, dict[str, bytes], str], None],
    *,
    threads: int | None,
    timeout: float | None,
) -> None:
    """Hand each job's reply to `keep` as it arrives. Dask repeats the job of a worker that dies."""
    paths = {job.notebook.path for job in jobs}
    sources, waiting = {path: path.read_bytes() for path in paths}, {}
    for place, job in enumerate(jobs):
        arguments, key = (job, sources[job.notebook.path], threads, timeout), uuid.uuid4().hex
        waiting[client.submit(worker.run, *arguments, key=f"rgpr-{key}", priority=-place)] = job

    def collect() -> None:
        for future in [future for future in waiting if future.done()]:
            keep(waiting[future], *_reply(future))
            del waiting[future]
            future.release()
            bar.update()

    with tqdm(total=len(jobs), unit="job", smoothing=0, disable=None) as bar:
        if not client.nthreads():
            bar.write("The scheduler has no workers yet. The jobs start when one joins.")
        try:
            while waiting:
                time.sleep(0.1)
                collect()
        except KeyboardInterrupt:
            collect()
            raise
        finally:
            if waiting:
                client.cancel([*waiting])


def _ignore_interrupts() -> None:
    """Ctrl-C reaches the local workers too, but they must live until their jobs are cancelled."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _reply(future: distributed.Future[worker.Reply]) -> worker.Reply:
    try:
        reply: worker.Reply = future.result()
    except distributed.KilledWorker:
        return worker.Reply({}, "it was on several workers that died. Do they lack memory?")
    except Exception as error:  # whatever went wrong in the cluster, the other jobs go on
        remedy = "Is the scheduler up, and does it run the same rgpr as the workers and as you?"
        return worker.Reply({}, f"Dask reports {type(error).__name__}: {error}. {remedy}")
    return reply
