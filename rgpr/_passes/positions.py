"""Outputs at many positions, as a tagger's or a segmenter's. In a `Pass` each position is a row."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rgpr._passes.data import padding
from rgpr._passes.data.nested import Inputs

Grid = tuple[int, ...]  # the number of inputs, and then the size of each axis of positions
AT_ONCE = 2**22  # outputs of one batch
_SAMPLED = 128  # positions of each input that fit, tune and calibrate
_FOR_DRIFT = 16  # of those, which are drawn whatever their label, as they are from a new input


def as_rows(tap: Tensor, grid: Grid | None) -> Tensor:
    """A tap's values at each position of the outputs, (rows · positions, d).

    Args:
        tap: A summary (n, d), which all positions of an input share, or (n, *positions, d) at any
            resolution, of which the nearest position is taken.
        grid: Of the outputs, if they have positions.
    """
    if grid is None:
        return tap
    if tap.ndim == 2:
        tap = tap.reshape(tap.shape[0], *[1] * (len(grid) - 1), -1).expand(*grid, -1)
    for axis in range(1, len(grid)):
        if tap.shape[axis] != grid[axis]:
            centres = 2 * torch.arange(grid[axis], device=tap.device) + 1
            tap = tap.index_select(axis, centres * tap.shape[axis] // (2 * grid[axis]))
    return tap.reshape(-1, tap.shape[-1])


def valid(rules: list[padding.Rule], x: Inputs, grid: Grid) -> Tensor:
    """Booleans of the grid's shape, which are False where there is only padding."""
    found = torch.ones(grid, dtype=torch.bool)
    real = padding.real_positions(rules, x) if len(grid) == 2 else None
    if real is None or (real.ndim == 2 and real.shape[1] != grid[1]):
        return found
    return padding.aligned(real, found, grid[1], 0)


def arranged(column: Tensor, shape: list[int] | None, grid: Grid | None) -> Tensor:
    """A column, (rows,) or (rows, outputs), in the layout of the network's own outputs.

    Args:
        column: Of a prediction.
        shape: Of one input's outputs, if they have several axes.
        grid: If the rows are positions. A regression's values are all outputs of one row instead.
    """
    if shape is None:
        return column
    if grid is not None:
        return column.reshape(*grid, *column.shape[1:])
    if column.ndim == 2:
        return column.reshape(-1, *shape)
    return column.reshape(-1, *[1] * (len(shape) - 1)).expand(-1, *shape[:-1])


def counted(
    inputs: int,
    real: Tensor | None,
    targets: Tensor | None,
    ignored: int,
    generator: torch.Generator,
    *,
    for_drift: bool = False,
) -> tuple[Tensor | slice, Tensor, Tensor | None]:
    """The rows of a batch that count, the input that each belongs to, and their targets.

    Without positions those are all. Otherwise a bounded number of each input's is drawn from those
    that are `real`, and whose label is not `ignored`. `for_drift`, the first few have any label.
    """
    if real is None:
        return slice(None), torch.arange(inputs), targets
    if targets is not None and targets.numel() != real.numel():
        raise ValueError(
            f"The labels have the shape {tuple(targets.shape)}, but the network gives outputs at "
            f"{tuple(real.shape)}. Pass a label for each position, and {ignored} to leave it out."
        )
    wanted = real if targets is None else real & (targets.view_as(real) != ignored)
    keys = torch.rand(real.shape, generator=generator).where(real, -1).flatten(1)
    first = keys.topk(min(_FOR_DRIFT * for_drift, keys.shape[1]), dim=1).indices
    keys = keys.where(wanted.flatten(1).scatter(1, first, True), -1)
    keys, drawn = keys.topk(min(_SAMPLED, keys.shape[1]), dim=1)
    owners = torch.arange(len(real))[:, None].expand_as(drawn)[keys >= 0]
    rows = owners * math.prod(real.shape[1:]) + drawn[keys >= 0]
    return rows, owners, None if targets is None else targets.flatten()[rows]


def places(owners: Tensor) -> Tensor:
    """Each row's number among those of its input, which stand together."""
    sizes: Tensor = owners.unique_consecutive(return_counts=True)[1]
    return torch.arange(len(owners)) - (sizes.cumsum(0) - sizes).repeat_interleave(sizes)


def mean_by_input(values: Tensor, owners: Tensor) -> Tensor:
    """Over the first few rows that were `counted` of each."""
    first = places(owners) < _FOR_DRIFT
    owners = owners[first].unique(return_inverse=True)[1]
    return owners.bincount(values[first]) / owners.bincount()
