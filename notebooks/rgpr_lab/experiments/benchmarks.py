"""Measuring time and memory for the speed notebook."""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

Job = Callable[[], object]
_BATCH_SIZES = (128, 1024, 8192)


def ratios(
    reference: Job, jobs: Mapping[str, Job], rounds: int, device: torch.device | None = None
) -> dict[str, float]:
    """Each job's time as a multiple of the reference's: the median over interleaved rounds.

    Every job is timed between two runs of the reference, so a slow spell of the machine cancels.
    Before several rounds, an untimed run warms the caches. `device` is where the jobs run.
    """
    found: dict[str, list[float]] = {name: [] for name in jobs}
    for job in (reference, *jobs.values()) if rounds > 1 else ():
        job()
    before = _seconds(reference, device)
    for _ in range(rounds):
        for name, job in jobs.items():
            during, after = _seconds(job, device), _seconds(reference, device)
            found[name].append(2 * during / (before + after))
            before = after
    return {name: statistics.median(values) for name, values in found.items()}


def best_batches(network: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    """The rows, in batches of the size at which this network is fastest."""

    @torch.no_grad()
    def seconds(batches: tuple[Tensor, ...]) -> float:
        return min(_seconds(lambda: [*map(network, batches)], x.device) for _ in range(2))

    options: list[tuple[Tensor, ...]] = [x.split(size) for size in _BATCH_SIZES]
    return min(options, key=seconds)


def _seconds(job: Job, device: torch.device | None) -> float:
    """The mean time of a call, over as many as fill 50 ms."""

    def now() -> float:
        if device is not None and device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    calls, start = 0, now()
    while (elapsed := now() - start) < 0.05 or not calls:
        job()
        calls += 1
    return elapsed / calls


def peak_megabytes(job: Job) -> float:
    """The most memory that `job`'s tensors take at once, beyond what existed.

    The profiler sees no memory of Apple's GPUs, so give it a job that runs on the CPU.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its start and stop
    gc.collect()  # or it warns of earlier tensors that are freed meanwhile
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        job()
    profiler: Any = trace.profiler
    events = [e for e in profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(max(accumulate(changes, initial=0))) / 1e6
