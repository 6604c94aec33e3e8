"""Outputs at many positions, as a tagger's or a segmenter's. In a `Pass` each position is a row."""

import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from rgpr.intake.data import padding
from rgpr.intake.data.inputs import Inputs
from rgpr.precision import CPU

Grid: TypeAlias = tuple[int, ...]  # The number of inputs, and the size of each axis of positions.
_SAMPLED = 128  # So many positions of each input fit, tune and calibrate.
_FOR_DRIFT = 16  # So many of those are drawn whatever their label, as they are from a new input.


def as_rows(tap: Tensor, grid: Grid) -> Tensor:
    """A tap's values at each position of the outputs, (rows · positions, d).

    Args:
        tap: A summary (n, d), which all positions of an input share, or (n, *positions, d) at any
            resolution, of which the nearest position is taken.
        grid: Of the outputs.
    """
    if tap.ndim == 2:
        tap = tap.reshape(tap.shape[0], *[1] * (len(grid) - 1), -1).expand(*grid, -1)
    for axis in range(1, len(grid)):
        if tap.shape[axis] != grid[axis]:
            centres = 2 * torch.arange(grid[axis], device=tap.device) + 1
            tap = tap.index_select(axis, centres * tap.shape[axis] // (2 * grid[axis]))
    return tap.reshape(-1, tap.shape[-1])


def valid(rules: list[padding.Rule], x: Inputs, grid: Grid) -> Tensor:
    """Booleans of the grid's shape, which are False where there is only padding."""
    real = padding.real_positions(rules, x) if len(grid) == 2 else None
    if real is None or (real.ndim == 2 and real.shape[1] != grid[1]):
        return torch.ones(grid, dtype=torch.bool)
    return padding.aligned(real, CPU, grid[1])


def arranged(column: Tensor, shape: list[int], grid: Grid | None) -> Tensor:
    """A column, (rows,) or (rows, outputs), in the layout of the network's own outputs.

    Args:
        column: Of a prediction.
        shape: Of one input's outputs.
        grid: If the rows are positions. A regression's values are all outputs of one row instead.
    """
    if grid is not None:
        return column.reshape(*grid, *column.shape[1:])
    if column.ndim == 2:
        return column.reshape(-1, *shape)
    return column.reshape(-1, *[1] * (len(shape) - 1)).expand(-1, *shape[:-1])


class Drawn(NamedTuple):
    """The rows of a batch that count, with the input that each comes from and its target."""

    rows: Tensor | slice
    inputs: Tensor
    targets: Tensor | None


def drawn(
    real: Tensor, targets: Tensor | None, ignored: int, random: torch.Generator, *, held_out: bool
) -> Drawn:
    """A bounded number of each input's positions that are `real`, and whose label is not `ignored`.

    Of a `held_out` input the first few have any label, since the drift needs them.
    """
    wanted = real
    if targets is not None:
        if targets.numel() != real.numel():
            raise ValueError(
                f"The labels have the shape {tuple(targets.shape)}, but the network gives outputs "
                f"at {tuple(real.shape)}. Pass a label for each position, and {ignored} to leave "
                "it out."
            )
        wanted = real & (targets.view_as(real) != ignored)
    size = math.prod(real.shape[1:])
    keys = torch.rand(real.shape, generator=random).where(real, -1).flatten(1)
    wanted = wanted.flatten(1)
    if held_out:
        wanted = wanted.scatter(1, keys.topk(min(_FOR_DRIFT, size), dim=1).indices, True)
    keys, chosen = keys.where(wanted, -1).topk(min(_SAMPLED, size), dim=1)
    inputs = torch.arange(len(real))[:, None].expand_as(chosen)[keys >= 0]
    rows = inputs * size + chosen[keys >= 0]
    return Drawn(rows, inputs, None if targets is None else targets.flatten()[rows])


def number_in_input(inputs: Tensor) -> Tensor:
    """Each row's number among those of its input, which stand together."""
    sizes: Tensor = inputs.unique_consecutive(return_counts=True)[1]
    return torch.arange(len(inputs)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)


def mean_by_input(values: Tensor, inputs: Tensor) -> Tensor:
    """Over the first few rows that were `drawn` of each."""
    first = number_in_input(inputs) < _FOR_DRIFT
    inputs = inputs[first].unique(return_inverse=True)[1]
    return inputs.bincount(values[first]) / inputs.bincount()
