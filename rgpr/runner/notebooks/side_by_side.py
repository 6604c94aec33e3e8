"""Running several notebooks at once, each on one thread.

On a few cores that is much faster than threads, which crawl beside any other load.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from tqdm import tqdm

from rgpr.runner.notebooks.catalogue import Notebook
from rgpr.runner.notebooks.execution import attempt

_MOST = 4  # at once: each takes a few GB of memory
_LONGEST = ("rotated_mnist", "cnn_gp_calibration", "speed", "far_away", "deep_gp_and_sorf")


def run(jobs: Sequence[tuple[Notebook, dict[str, Any]]], out: Path) -> None:
    """Execute each notebook with its parameters into `out`, and say how far it has come."""
    workers, stopping = min(CPU_COUNT, _MOST), threading.Event()
    environment = dict(os.environ, TQDM_DISABLE="1")
    for library in ("OMP", "MKL", "OPENBLAS"):
        environment[f"{library}_NUM_THREADS"] = "1"

    def one(notebook: Notebook, parameters: dict[str, Any]) -> str:
        start, stop = time.monotonic(), lambda: "it was interrupted." * stopping.is_set()
        done = attempt(notebook, parameters, out, environment=environment, stop=stop)
        return (
            f"{notebook.name}: {'done' if done else 'failed'} in {time.monotonic() - start:.0f} s"
        )

    print(f"Running {len(jobs)} notebooks, {workers} at a time.", flush=True)
    ordered = sorted(jobs, key=lambda job: job[0].name not in _LONGEST)  # so that none ends alone
    with ThreadPoolExecutor(workers) as pool:
        try:
            running = as_completed([pool.submit(one, *job) for job in ordered])
            bar = tqdm(running, total=len(jobs), unit="notebook", disable=None, leave=False)
            for number, future in enumerate(bar, 1):
                tqdm.write(f"[{number}/{len(jobs)}] {future.result()}", sys.stdout)
                sys.stdout.flush()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
