"""What the methods that train share: SWAG and the GPs."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rgpr.bases.method import BuiltIn
from rgpr.bases.notes import TrainingNotes, WorseThanNetworkError
from rgpr.checks import positive
from rgpr.formula import Tempered
from rgpr.intake.data.batches import Data
from rgpr.intake.data.inputs import Inputs
from rgpr.intake.network.copies import duplicate
from rgpr.intake.network.frozen import notes_on, place_of
from rgpr.intake.reader import Reader
from rgpr.progress import counted
from rgpr.torch_settings import seeded

BatchNorm = _BatchNorm
_UNSEEN_STEPS = 25  # A GPU has to stop whenever we look at the loss.


class Trained(BuiltIn):
    """A method whose `fit` takes a learning rate."""

    _checks_result = False

    def _fit_at(
        self, lr: float | None, usual: list[float], train: Callable[[Self, float], None]
    ) -> Self:
        """Train at the rate `lr`, or else at the first usual one that does the network no harm."""
        self._checks_result = lr is None and bool(self._given)
        *first, last = usual if lr is None else [positive("lr", lr)]
        for rate in first:
            try:
                return self._fit(lambda draft: train(draft, rate))  # noqa: B023
            except (FloatingPointError, WorseThanNetworkError):
                continue
        return self._fit(lambda draft: train(draft, last))

    def _conclude(self, notes: TrainingNotes) -> None:
        if self._checks_result:
            remedy = "Use another base method, or pass an lr to keep what that gives."
            notes.require_as_good(type(self).__name__, self.predictor, Tempered(), remedy)
        super()._conclude(notes)


def trainable_copy(network: nn.Module) -> nn.Module:
    """A copy in at least float32. If none of the network's weights train, all of the copy's do."""
    twin = duplicate(network)
    notes_on(twin).checksums = None
    if place_of(twin).dtype != torch.float64:
        twin.float()
    if not any(parameter.requires_grad for parameter in twin.parameters()):
        twin.requires_grad_()
    return twin


def start_training(twin: nn.Module, original: nn.Module) -> None:
    """Put a copy in train mode, but for the normalisation layers that the user has frozen.

    A network freezes one by its own `train()`, by freezing that layer's weights alone, or by
    leaving it in eval mode while other weights train.
    """
    twin.train()
    trained = dict(zip(original.modules(), notes_on(original).was_training, strict=True))
    learns = any(parameter.requires_grad for parameter in original.parameters())
    others_train = any(trained[each] for each in original.modules() if [*each.parameters(False)])
    for ours, theirs in zip(twin.modules(), original.modules(), strict=True):
        flags = [parameter.requires_grad for parameter in theirs.parameters(recurse=False)]
        weights_frozen = learns and flags and not any(flags)
        left_in_eval = others_train and not trained[theirs]
        if getattr(theirs, "track_running_stats", False) and (weights_frozen or left_in_eval):
            ours.training = False


class Loop(NamedTuple):
    """The one training loop."""

    name: str
    reader: Reader
    data: Data
    batch_size: int
    networks: list[nn.Module]  # These train, in the modes that their layers have now.

    def fewest_rows(self) -> int:
        """A smaller batch is skipped, since BatchNorm cannot train on a single row."""
        modules = (module for network in self.networks for module in network.modules())
        return 2 if any(isinstance(m, BatchNorm) and m.training for m in modules) else 1

    def steps_per_epoch(self) -> int:
        fewest, examples = self.fewest_rows(), self.reader.examples(self.data, "", self.batch_size)
        return max(1, sum(len(y) >= fewest for _, y in examples))

    def epochs(
        self,
        loss: Callable[[Inputs, Tensor], Tensor],
        optimizer: torch.optim.Optimizer,
        epochs: int,
        seed: int,
        after_step: Callable[[], object],
    ) -> Iterator[int]:
        """Minimise `loss(inputs, targets)`, and pause after each epoch."""
        fewest = self.fewest_rows()
        for epoch in counted(range(epochs), epochs, "Training", "epoch"):
            losses: list[Tensor] = []
            skipped = used = 0
            with seeded(seed, epoch) as generator, torch.enable_grad():
                for x, y in self.reader.examples(self.data, "", self.batch_size, generator):
                    if len(y) < fewest:
                        skipped += 1
                        continue
                    used += len(y)
                    optimizer.zero_grad()
                    value = loss(x, y)
                    losses.append(value.detach())
                    if value.is_cpu or len(losses) == _UNSEEN_STEPS:
                        self._require_finite(losses, epoch)
                    value.backward()
                    optimizer.step()
                    after_step()
            self._require_finite(losses, epoch)
            if not used or skipped > max(1, used / 10):
                raise ValueError(
                    f"{self.name} needs batches of at least two rows for the network's BatchNorm, "
                    f"and {skipped} have one. Pad the rows to one length, and batch them."
                )
            optimizer.zero_grad()
            yield epoch

    def _require_finite(self, losses: list[Tensor], epoch: int) -> None:
        if losses and not math.isfinite(torch.stack(losses).mean().item()):
            raise FloatingPointError(
                f"{self.name} diverged in epoch {epoch + 1}: lower the learning rate."
            )
        losses.clear()
