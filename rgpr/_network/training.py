"""The one training loop, shared by SWAG, the GP models and the experiments' networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgpr._core import progress
from rgpr._core.arguments import warn
from rgpr._data import batches


@contextmanager
def seeded(*seeds: int) -> Iterator[torch.Generator]:
    """Seed the global generators for a block, and put them back afterwards.

    Initialisers, dropout and loaders take no generator, so this is how `seed` reaches them.
    """
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    cuda = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=cuda):
        torch.default_generator.manual_seed(seed)
        if cuda:
            torch.cuda.manual_seed_all(seed)
        yield torch.default_generator


def train(
    loss: Callable[[Any, Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    data: batches.Data,
    *,
    epochs: int,
    seed: int,
    label: str,
    batch_size: int = batches.BATCH_SIZE,
    read: Callable[..., Iterable[tuple[Any, Tensor]]] = batches.examples,
    start: int = 0,
    after_step: Callable[[], object] = lambda: None,
    after_epoch: Callable[[int], object] = lambda done: None,
) -> None:
    """Minimise `loss(inputs, targets)` from epoch `start` to `epochs`.

    Each epoch is seeded by its number, so a resumed run equals an uninterrupted one.
    A batch of one row is skipped, since BatchNorm cannot train on it. `read` makes the
    batches.
    """
    with progress.Task(label):
        for epoch in progress.counted(range(start, epochs), epochs, "epoch", done=start):
            steps = skipped = 0
            with seeded(seed, epoch) as generator, torch.enable_grad():
                for x, y in read(data, batch_size, shuffle=generator):
                    if len(x) == 1:
                        skipped += 1
                        continue
                    optimizer.zero_grad()
                    value = loss(x, y)
                    if not math.isfinite(number := value.item()):
                        raise FloatingPointError(
                            f"{label} diverged in epoch {epoch + 1}: lower the learning rate."
                        )
                    value.backward()
                    optimizer.step()
                    after_step()
                    steps += 1
                    progress.tick(f"step={steps}, loss={number:.3f}")
            if steps == 0:
                raise ValueError(f"{label} needs batches of at least two rows to train on.")
            if skipped > 1 and epoch == start:
                warn(f"{label} skips {skipped} batches of one row. Pad the rows, and batch them.")
            optimizer.zero_grad()
            after_epoch(epoch + 1)
