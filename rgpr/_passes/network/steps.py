"""The operations of one forward pass, as a graph.

Operations are recorded rather than modules, so functional, in-place and reused layers all count.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.hooks import Site

_PRODUCTS = ("linear", "matmul", "addmm", "mm", "einsum")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_LOOKUPS = ("embedding", "embedding_bag", "one_hot")
_COMPARISONS = ("ne", "gt", "eq")


@dataclass
class Step:
    """One tensor that depends on the inputs, and the operation that made it."""

    operation: str
    shape: tuple[int, ...]
    sources: list[int]  # earlier steps
    roots: frozenset[str]  # the inputs that it depends on
    live: bool  # whether it holds activations, rather than indices or a mask
    channel: int | None = None  # the axis along which weights have mixed or made it
    rows: int | None = None  # the axis with one entry per input row; known for steps with sites
    training: bool = False  # whether it is a dropout or a BatchNorm that ignores eval mode
    idle: bool = False  # whether its module may give it a dropout rate in train mode alone
    sites: list[Site] = field(default_factory=list)  # in the order in which their hooks fire

    @property
    def has_weights(self) -> bool:
        """Whether a convolution or a matrix product made it."""
        return self.operation.startswith(("conv", *_PRODUCTS))

    @property
    def positions(self) -> tuple[int, ...]:
        """Its shape without the rows and the channels."""
        skipped = (self.rows or 0, 1 if self.channel is None else self.channel)
        return tuple(size for axis, size in enumerate(self.shape) if axis not in skipped)


class Recorder(TorchFunctionMode):
    """Records the block's operations on `x` and on what is made from it.

    Attributes:
        indices: The inputs that are looked up in a table, as token ids are.
        padding_ids: For those, the id that seems to stand for padding.
    """

    def __init__(self, x: Inputs) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.latest: dict[int, int] = {}  # an in-place operation moves a tensor on to a new step
        self.indices: set[str] = set()
        self._padding: list[tuple[int, str, int]] = []  # how doubtful, the input, the id
        self._tensors: list[Tensor] = []  # kept, so that no id is used twice
        for name, tensor in nested.named(x).items():
            live = tensor.is_floating_point() and not nested.is_flags(name, tensor)
            self._add(tensor, Step("input", _shape(tensor), [], frozenset([name]), live))

    @property
    def padding_ids(self) -> dict[str, int]:
        """See the class."""
        found = sorted(self._padding, key=lambda hint: hint[0])[::-1]
        return {name: value for _, name, value in found if name in self.indices}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run the operation, and note it."""
        options, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **options)
        given = _tensors([args, list(options.values())])
        sources = [self.latest[id(tensor)] for tensor in given if id(tensor) in self.latest]
        if not sources:
            return result
        name = name.strip("_") if name.startswith("__") else name
        before = [self.steps[source] for source in sources]
        self._note_indices(name, before[0], args, options)
        training = bool(options.get("training")) and options.get("p") != 0
        for tensor in _tensors(args[0] if name == "setitem" else result):
            roots = frozenset().union(*(step.roots for step in before))
            step = Step(name, _shape(tensor), sources, roots, False, training=training)
            step.idle = name == ATTENTION[0] or (name == "dropout" and options.get("p") == 0)
            made = step.has_weights or name in (*_LOOKUPS, *RECURRENT)
            step.live = made or (tensor.is_floating_point() and any(s.live for s in before))
            step.channel = self._channel(step, tensor)
            self._add(tensor, step)
        return result

    def _add(self, tensor: Tensor, step: Step) -> None:
        self.latest[id(tensor)] = len(self.steps)
        self._tensors.append(tensor)
        self.steps.append(step)

    def _note_indices(self, name: str, source: Step, args: Any, options: Any) -> None:
        if source.live or len(source.roots) != 1:
            return
        (root,) = source.roots
        table = name in ("getitem", "index_select") and id(args[0]) not in self.latest
        if name in _LOOKUPS or table:
            self.indices.add(root)
        if name == "embedding" and options.get("padding_idx") is not None:
            self._padding.append((0, root, options["padding_idx"]))
        if name in _COMPARISONS and source.operation == "input" and type(args[-1]) is int:
            self._padding.append((1 + _COMPARISONS.index(name), root, args[-1]))

    def _channel(self, step: Step, tensor: Tensor) -> int | None:
        """Follow the channel axis through transposes, reshapes and element-wise operations."""
        last = len(step.shape) - 1
        if step.operation.startswith("conv"):
            return 1
        if step.has_weights or step.operation in (*_LOOKUPS, *RECURRENT, *ATTENTION):
            return last
        known = [i for i in step.sources if self.steps[i].channel is not None]
        if not known or last < 1:
            return None
        index = max(known, key=lambda i: self._tensors[i].numel())
        shape, axis, source = (
            self.steps[index].shape,
            self.steps[index].channel,
            self._tensors[index],
        )
        assert axis is not None
        same = last if axis == len(shape) - 1 and (axis > 1 or last == 1) else min(axis, last)
        pairs = enumerate(zip(shape, step.shape, strict=False))
        if len(shape) == last + 1 and [i for i, (old, new) in pairs if old != new] == [axis]:
            return axis  # channels were joined, padded or cut
        fitting = [i for i in range(last + 1) if step.shape[i] == shape[axis]]
        if len(fitting) > 1 and tensor._is_view() and not (tensor.is_nested or source.is_nested):
            fitting = [i for i in fitting if tensor.stride(i) == source.stride(axis)] or fitting
        return same if same in fitting or not fitting else fitting[-1]


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
