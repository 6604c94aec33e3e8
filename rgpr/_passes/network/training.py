"""The one training loop, shared by SWAG and the GP models."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rgpr._core import progress
from rgpr._passes.data import batches

_UNSEEN_STEPS = 25  # on a GPU, which has to stop whenever we look at the loss


@contextmanager
def seeded(*seeds: int) -> Iterator[torch.Generator]:
    """Seed the global generators for a block, and put them back afterwards.

    Initialisers, dropout and loaders take no generator, so this is how `seed` reaches them.
    """
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        torch.default_generator.manual_seed(seed)
        name = getattr(torch.accelerator.current_accelerator(), "type", "")
        gpus: Any = name and torch.get_device_module(name)
        if gpus and getattr(gpus, "is_initialized", gpus.is_available)():  # MPS has only the second
            stack.enter_context(torch.random.fork_rng(range(gpus.device_count()), device_type=name))
            getattr(gpus, "manual_seed_all", gpus.manual_seed)(seed)
        yield torch.default_generator


def fewest_rows(network: nn.Module) -> int:
    """How many a batch needs to train this network, in the modes that its layers have now."""
    return 1 + any(isinstance(m, _BatchNorm) and m.training for m in network.modules())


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
    fewest: int = 2,
    after_step: Callable[[], object] = lambda: None,
    after_epoch: Callable[[int], object] = lambda done: None,
) -> None:
    """Minimise `loss(inputs, targets)` for so many `epochs`.

    `read` makes the batches. One of less than `fewest` rows is skipped, since BatchNorm cannot
    train on a single row.
    """
    losses: list[Tensor] = []

    def look() -> None:
        number = torch.stack(losses).mean().item()
        losses.clear()
        if not math.isfinite(number):
            raise FloatingPointError(
                f"{label} diverged in epoch {epoch + 1}: lower the learning rate."
            )

    with progress.labelled(label):
        for epoch in progress.counted(range(epochs), epochs, "epoch"):
            steps = skipped = used = 0
            with seeded(seed, epoch) as generator, torch.enable_grad():
                for x, y in read(data, batch_size, shuffle=generator):
                    if len(x) < fewest:
                        skipped += 1
                        continue
                    optimizer.zero_grad()
                    value = loss(x, y)
                    losses.append(value.detach())
                    steps, used = steps + 1, used + len(x)
                    if value.is_cpu or len(losses) == _UNSEEN_STEPS:
                        look()
                    value.backward()
                    optimizer.step()
                    after_step()
            if losses:
                look()
            if steps == 0 or skipped > max(1, used / 10):
                raise ValueError(
                    f"{label} needs batches of at least two rows for the network's BatchNorm, and "
                    f"{skipped} have one. Pad the rows to one length, and batch them."
                )
            optimizer.zero_grad()
            after_epoch(epoch + 1)
