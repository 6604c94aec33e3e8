"""Where a layer of GPs starts: its inducing points, its length scales and its values."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from rgpr.gaussian_processes import Layer
from rgpr.sums.rare import FEWEST, first_copies

_MOST = 8  # So many distinct rows stand behind an inducing point at most.


def groups(points: Tensor, number: int) -> Tensor:
    """Up to `number` groups of neighbours, whose means can serve as inducing points.

    No row is in two groups, so the means cannot be solved for the rows. Nor are so few left
    over that the mean of all rows would give those away.

    Args:
        points: In random order, (n, d).
        number: How many groups are wanted. Few points give fewer.

    Returns:
        Row numbers, (groups, rows in each).
    """
    distinct = first_copies(points)
    spare = len(distinct) - FEWEST
    if spare < 0:
        raise ValueError(
            f"An inducing point is the mean of at least {FEWEST} distinct rows, and these data "
            f"have {len(distinct)}: pass more."
        )
    size = min(max(spare // number, FEWEST), _MOST)
    if spare < size:
        return distinct[None]
    distances = torch.cdist(points[distinct], points[distinct])
    taken = torch.zeros(len(distinct), dtype=torch.bool)
    found = []
    for _ in range(min(number, spare // size)):
        from_first = distances[taken.byte().argmin()].masked_fill(taken, torch.inf)
        nearest = from_first.topk(size, largest=False).indices
        taken[nearest] = True
        found.append(distinct[nearest])
    return torch.stack(found)


def spread(values: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 where it is constant."""
    deviation = values.double().std(dim=0, correction=0)
    return deviation.where(deviation > 1e-12 * values.abs().amax(dim=0), 1.0)


def median_length(points: Tensor) -> Tensor:
    """The raw length scale, (1,), at which an RBF kernel reaches as far as the median distance."""
    distances = torch.pdist(points)
    length = distances[distances > 0].median().nan_to_num(1.0)
    return (length + (-(-length).expm1()).log())[None]  # This is the inverse of softplus.


def prior_layer(
    inducing: Tensor, size: int, raw_lengths: Tensor | None, *, movable: bool, second_from: int = 0
) -> Layer:
    """So many GPs whose posterior is still their prior. What is to be trained is a parameter."""
    identity = torch.eye(len(inducing), dtype=torch.float64)
    return Layer(
        inducing=nn.Parameter(inducing) if movable else inducing,
        raw_scale=nn.Parameter(identity.new_zeros(())),
        raw_lengths=None if raw_lengths is None else nn.Parameter(raw_lengths),
        mean=nn.Parameter(identity.new_zeros(size, len(inducing))),
        root=nn.Parameter(identity.repeat(size, 1, 1)),
        second_from=second_from,
    )


def centred_on(layer: Layer, values: Tensor | None, jitter: float = 1e-6) -> Layer:
    """With a tenth of the prior's spread, around `values` (m, GPs) at the inducing points."""
    if values is not None:
        mean = layer.whiten(values, jitter).T.expand_as(layer.mean)
        layer = replace(layer, mean=nn.Parameter(mean.contiguous()))
    return replace(layer, root=nn.Parameter(0.1 * layer.root))
