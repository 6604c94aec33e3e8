"""A few inputs that a saved file can hold, so that `load` can try the network on them.

Each cell is a quartile of its values in some training rows. So it is a value that really occurs
there, which the network can take, and yet the whole is no one's row.
"""

import torch
from torch import Tensor

from rgpr.intake.data.inputs import Inputs, could_be_mask, replaced, shapes_of
from rgpr.intake.data.repeats import checksums
from rgpr.intake.data.schema import Schema
from rgpr.records import joined
from rgpr.sums.rare import FEWEST, first_copies

_ROWS = 16  # So many rows of a batch are looked at,
_BATCHES = 64  # in so many batches at most.


class FirstRows:
    """Keeps training rows until enough distinct ones have the same shape."""

    def __init__(self) -> None:
        self._by_shape: dict[str, list[Inputs]] = {}
        self._batches = 0

    def probe(self, x: Inputs) -> Inputs | None:
        """Take in one batch, and return the probe if it can be made now."""
        self._batches += 1
        if self._batches > _BATCHES:
            self._by_shape = {}
            return None
        alike = self._by_shape.setdefault(str(shapes_of(x)), [])
        alike.append(replaced(x[:_ROWS], _kept))
        rows = joined(alike)
        distinct = first_copies(checksums(rows))
        if len(distinct) < FEWEST:
            return None
        self._by_shape = {}
        return replaced(rows[distinct], _quartiles)


def probe_inputs(schema: Schema) -> Inputs | None:
    """The schema's probe, as the network takes it."""

    def whole(name: str, tensor: Tensor) -> Tensor:
        if tensor.ndim < 4:
            return tensor
        return tensor.expand(-1, -1, schema.shapes[name][1], *tensor.shape[3:]).contiguous()

    if schema.probe is None:
        return None
    return replaced(schema.probe[:1] if schema.one_row else schema.probe, whole)


def _kept(name: str, tensor: Tensor) -> Tensor:
    """Of an image only the middle line is kept, so that the file stays small."""
    if tensor.ndim > 3:
        tensor = tensor.narrow(2, tensor.shape[2] // 2, 1)
    return tensor.to("cpu", copy=True)


def _quartiles(name: str, tensor: Tensor) -> Tensor:
    last = len(tensor) - 1
    quartiles = tensor.double().sort(dim=0).values[[last // 4, last // 2, last - last // 4]]
    if tensor.is_floating_point() and not could_be_mask(name, tensor):
        # The quartiles take turns along a row, which would otherwise be nearly constant.
        turns = torch.arange(3)[:, None] + torch.arange(tensor[0].numel())
        quartiles = quartiles.gather(0, turns.view(quartiles.shape) % 3)
    return quartiles.to(tensor.dtype)
