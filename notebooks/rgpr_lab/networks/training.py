"""The training loop of the experiments' networks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

_PATIENCE = 2.0  # seconds, after which a progress bar appears


@contextmanager
def seeded(*seeds: int) -> Iterator[None]:
    """Seed torch's random numbers for a block, and put them back afterwards, on a GPU too."""
    gpu = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
    devices = range(torch.accelerator.device_count()) if gpu else []
    with torch.random.fork_rng(devices, device_type=gpu or "cpu"):
        torch.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        yield


def train(
    loss: Callable[[Tensor, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    data: tuple[Tensor, Tensor],
    epochs: range,
    *,
    seed: int,
    label: str,
    batch_size: int,
    after_step: Callable[[], object] = lambda: None,
    after_epoch: Callable[[int], object] = lambda done: None,
) -> None:
    """Minimise `loss(inputs, targets)`. A resumed run equals one that was never interrupted."""
    hidden = True if os.getenv("TQDM_DISABLE") else None  # None hides the bar in a pipe only
    for epoch in tqdm(epochs, label, leave=False, unit="epoch", delay=_PATIENCE, disable=hidden):
        losses = []
        with seeded(seed, epoch), torch.enable_grad():
            for x, y in _batches(*data, batch_size):
                optimizer.zero_grad()
                value = loss(x, y)
                value.backward()
                optimizer.step()
                after_step()
                losses.append(value.detach())
        if not torch.stack(losses).isfinite().all():  # a GPU has to stop whenever we look
            raise FloatingPointError(
                f"{label} diverged in epoch {epoch + 1}: lower the learning rate."
            )
        optimizer.zero_grad()
        after_epoch(epoch + 1)


def _batches(x: Tensor, y: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """In a random order. A last batch of one row is skipped, since BatchNorm cannot train on it."""
    order = torch.randperm(len(x))
    for rows, on_device in zip(order.split(size), order.to(x.device).split(size), strict=True):
        if len(rows) > 1:
            yield x[on_device], y[rows]
