"""Monte Carlo dropout (Gal and Ghahramani, 2016)."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rgpr.bases.method import BuiltIn
from rgpr.bases.notes import TrainingNotes
from rgpr.formula import Posterior
from rgpr.intake.data.inputs import Inputs, Nested, repeated, shapes_of
from rgpr.intake.network.copies import sharing
from rgpr.intake.network.masks import Masking
from rgpr.intake.network.recording import record
from rgpr.intake.network.running import forward
from rgpr.intake.passes import Batch
from rgpr.outputs import Gaussian, Samples


class MCDropout(BuiltIn):
    """The network with its dropout left on; `predict` uses 20 masks unless told otherwise.

    Dropout modules and `torch.nn.functional` calls count, and so does the dropout inside recurrent
    layers and attention. Everything else, BatchNorm included, runs in eval mode, and all rows share
    each mask.

    Args:
        network: A network trained with dropout.
        likelihood: "classification", "regression" or "multilabel".

    Examples:
        >>> rgpr.MCDropout(network).predict(x, samples=50).variance.min().item() > 0
        True
    """

    _ALLOWS_DROPOUT = True

    def forward(self, x: Inputs) -> Tensor:
        """The network without dropout, even if it keeps that on in eval mode."""
        with Masking():
            return super().forward(x)

    def _untrained(self) -> Posterior:
        return Dropout()

    def _conclude(self, notes: TrainingNotes) -> None:
        super()._conclude(notes)
        remedy = "Train the network with this dropout or a weaker one, or use another base method."
        notes.require_as_good(type(self).__name__, self.ready("fit()"), WithoutDropout(), remedy)


class WithoutDropout(Posterior):
    """The plain network."""

    single_pass = True

    def outputs(self, batch: Batch) -> Gaussian:
        with Masking():
            return Gaussian(batch.outputs())


class _Layer(NamedTuple):
    """One dropout, and where the rows lie in the tensor that it drops from."""

    rate: float = 0.0
    axis: int | None = 0  # A weight has no rows.
    order: str = "outer"  # If the axis is shared with heads or time: "outer", "inner" or "packed".


class Dropout(Posterior):
    """Each set of masks gives one sample."""

    by_position: bool = True  # Token ids get masks that padding cannot change.

    @cached_property
    def _measured(self) -> dict[str, tuple[nn.Module, list[_Layer]]]:
        return {}

    def central(self) -> Posterior:
        return WithoutDropout()

    def settings(self, batch: Batch) -> list[float]:
        return [layer.rate for layer in self._layers(batch)[1]]

    def outputs(self, batch: Batch) -> Samples:
        network, layers = self._layers(batch)
        if not layers:
            raise ValueError(
                "MCDropout found no dropout with p > 0 in the network's forward pass. "
                "Train the network with dropout, or use another base method."
            )
        x, generator = batch.x, torch.Generator().manual_seed(batch.seed)
        may_be_padded = isinstance(x, Nested) or (self.by_position and not x.is_floating_point())
        samples = []
        for _ in range(batch.samples or 20):
            with Masking(partial(_mask, iter(layers), len(x), may_be_padded, generator)):
                samples.append(batch.outputs(network))
        return Samples(torch.stack(samples))

    def _layers(self, batch: Batch) -> tuple[nn.Module, list[_Layer]]:
        """The network to run and its dropouts. They are measured once for each shape of input."""
        key = str(shapes_of(batch.x))
        if key not in self._measured:
            known = next(iter(self._measured.values()), None)
            network = _with_all_rates(batch.networks[0], batch.x) if known is None else known[0]
            sizes = (1, 1) if batch.reader.schema.one_row else (2, 3)
            self._measured[key] = network, _find_layers(network, batch.x, sizes)
        return self._measured[key]


def _with_all_rates(network: nn.Module, x: Inputs) -> nn.Module:
    """Attention modules pass a rate of zero in eval mode, so in a copy they get train mode."""
    with Masking():
        traced, twin = record(network, x), sharing(network)
        for index, step in enumerate(traced.steps):
            for run in traced.runs_around(index)[:1] if step.may_drop else ():
                twin.get_submodule(run.site.module).training = True
        found = forward(twin, repeated(x, len(traced.outputs))).flatten()
    expected = traced.outputs.flatten()
    only_rates_changed = found.shape == expected.shape and found.allclose(expected, 0.02, 1e-3)
    return twin if only_rates_changed else network


def _find_layers(network: nn.Module, x: Inputs, sizes: tuple[int, int]) -> list[_Layer]:
    """Run so many copies of one row, and see along which axis each dropout's input grows."""

    def dropped_from(copies: int) -> tuple[list[tuple[Tensor, float]], bool]:
        seen: list[tuple[Tensor, float]] = []
        with Masking(lambda h, rate, _: seen.append((h.clone(), rate))) as masking:
            forward(network, repeated(x[:1], copies))
        return seen, masking.packs

    (fewer, packs), (more, _) = map(dropped_from, sizes)
    layers = []
    for (two, rate), (three, _) in zip(fewer, more, strict=False):
        axis = next((i for i in range(two.ndim) if two.shape[i] != three.shape[i]), None)
        if axis is None or two.shape[axis] == 2:
            order = "outer"
        elif packs and two.ndim == 2:
            order = "packed"
        else:
            between_halves = two.unflatten(axis, (2, -1)).diff(dim=axis).abs().sum()
            within_pairs = two.unflatten(axis, (-1, 2)).diff(dim=axis + 1).abs().sum()
            order = "outer" if between_halves <= within_pairs else "inner"
        layers.append(_Layer(rate, axis, order))
    return layers


def _mask(
    layers: Iterator[_Layer],
    rows: int,
    may_be_padded: bool,
    generator: torch.Generator,
    h: Tensor,
    rate: float,
    by_channel: bool,
) -> Tensor:
    """The next dropout's mask, which is the same for each of the rows."""
    _, axis, order = next(layers, _Layer())
    shape = [*h.shape[:2], *[1] * (h.ndim - 2)] if by_channel else list(h.shape)
    if axis is not None:
        shape[axis] = 1 if order == "packed" else max(1, shape[axis] // rows)
    if may_be_padded:
        keep = _uniform_by_position(shape, generator) >= rate
    else:
        keep = torch.rand(shape, generator=generator) >= rate
    if axis is None or shape[axis] == 1:
        return keep
    return (
        keep.repeat_interleave(rows, axis) if order == "inner" else torch.cat([keep] * rows, axis)
    )


def _uniform_by_position(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform numbers that are a hash of their indices, so that padding at the end changes none."""
    bits, *steps = torch.randint(2**62, (len(shape) + 1,), generator=generator)
    for size, step in zip(shape, steps, strict=True):
        bits = bits[..., None] + torch.arange(size) * step
    for factor in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * factor
    return torch.div((bits >> 40) & 0xFFFFFF, 2**24)
