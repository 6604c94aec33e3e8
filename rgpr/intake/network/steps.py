"""The operations of one forward pass, as a graph.

Operations are recorded rather than modules, so functional, in-place and reused layers all count.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from rgpr.intake.data.inputs import Inputs, could_be_mask, named
from rgpr.intake.network.hooks import Site
from rgpr.intake.network.running import RECURRENT

ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_WITH_WEIGHTS = ("conv", "linear", "matmul", "addmm", "mm", "einsum")
_LOOKUPS = ("embedding", "embedding_bag", "one_hot")
_COMPARISONS = ("ne", "gt", "eq")


@dataclass
class Step:
    """One tensor that depends on the inputs, and the operation that made it."""

    operation: str
    shape: tuple[int, ...]
    sources: list[int]  # These are earlier steps.
    inputs: frozenset[str]  # It depends on these.
    is_activation: bool = False  # Otherwise it holds indices or a mask.
    channel: int | None = None  # Weights have mixed or made it along this axis.
    rows: int | None = None  # This axis has one entry for each input. It is known if it has sites.
    ignores_eval: bool = False  # It is a dropout or a BatchNorm that acts as in training.
    may_drop: bool = False  # Its module may give it a dropout rate in train mode.
    sites: list[Site] = field(default_factory=list)  # In the order in which their hooks fire.

    @property
    def has_weights(self) -> bool:
        """Whether a convolution or a matrix product made it."""
        return self.operation.startswith(_WITH_WEIGHTS)

    @property
    def positions(self) -> tuple[int, ...]:
        """Its shape without the rows and the channels."""
        skipped = (self.rows or 0, 1 if self.channel is None else self.channel)
        return tuple(size for axis, size in enumerate(self.shape) if axis not in skipped)


class Recorder(TorchFunctionMode):
    """Records the block's operations on `x`, and on what is made from it.

    Attributes:
        steps: The inputs come first.
        latest: The step of each tensor, by its id. An in-place operation moves it to a new one.
        indices: The inputs that are looked up in a table, as token ids are.
        padding_hints: Ids that seem to stand for padding: how doubtful, the input, and the id.
    """

    def __init__(self, x: Inputs) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.latest: dict[int, int] = {}
        self.indices: set[str] = set()
        self.padding_hints: list[tuple[int, str, int]] = []
        self._tensors: list[Tensor] = []  # They are kept, so that no id is used twice.
        for name, tensor in named(x).items():
            is_activation = tensor.is_floating_point() and not could_be_mask(name, tensor)
            self._add(
                tensor, Step("input", tuple(tensor.shape), [], frozenset([name]), is_activation)
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        result = func(*args, **options)
        given = _tensors([args, list(options.values())])
        sources = [self.latest[id(tensor)] for tensor in given if id(tensor) in self.latest]
        if not sources:
            return result
        name = getattr(func, "__name__", "")
        name = name.strip("_") if name.startswith("__") else name
        before = [self.steps[source] for source in sources]
        self._note_indices(name, before[0], args, options)
        inputs = frozenset().union(*(step.inputs for step in before))
        from_activations = any(step.is_activation for step in before)
        for tensor in _tensors(args[0] if name == "setitem" else result):
            step = Step(name, () if tensor.is_nested else tuple(tensor.shape), sources, inputs)
            step.ignores_eval = bool(options.get("training")) and options.get("p") != 0
            step.may_drop = name == ATTENTION[0] or (name == "dropout" and options.get("p") == 0)
            learnt = step.has_weights or name in (*_LOOKUPS, *RECURRENT)
            step.is_activation = learnt or (from_activations and tensor.is_floating_point())
            if learnt or name in ATTENTION:
                step.channel = 1 if name.startswith("conv") else len(step.shape) - 1
            else:
                step.channel = self._channel(step, tensor)
            self._add(tensor, step)
        return result

    def _add(self, tensor: Tensor, step: Step) -> None:
        self.latest[id(tensor)] = len(self.steps)
        self._tensors.append(tensor)
        self.steps.append(step)

    def _note_indices(self, name: str, source: Step, args: Any, options: Any) -> None:
        if source.is_activation or len(source.inputs) != 1:
            return
        (input_name,) = source.inputs
        from_table = name in ("getitem", "index_select") and id(args[0]) not in self.latest
        if name in _LOOKUPS or from_table:
            self.indices.add(input_name)
        if name == "embedding" and options.get("padding_idx") is not None:
            self.padding_hints.append((0, input_name, options["padding_idx"]))
        if name in _COMPARISONS and source.operation == "input" and type(args[-1]) is int:
            self.padding_hints.append((1 + _COMPARISONS.index(name), input_name, args[-1]))

    def _channel(self, step: Step, tensor: Tensor) -> int | None:
        """Follow the channel axis through transposes, reshapes and element-wise operations."""
        last = len(step.shape) - 1
        known = [i for i in step.sources if self.steps[i].channel is not None]
        if not known or last < 1:
            return None
        largest = max(known, key=lambda i: self._tensors[i].numel())
        source, shape = self._tensors[largest], self.steps[largest].shape
        axis = self.steps[largest].channel or 0
        changed = [i for i, size in enumerate(shape[: last + 1]) if size != step.shape[i]]
        if len(shape) == last + 1 and changed == [axis]:
            return axis  # Channels were joined, padded or cut.
        stays_last = axis == len(shape) - 1 and (axis > 1 or last == 1)
        same = last if stays_last else min(axis, last)
        fitting = [i for i, size in enumerate(step.shape) if size == shape[axis]]
        if len(fitting) > 1 and tensor._is_view() and not (tensor.is_nested or source.is_nested):
            fitting = [i for i in fitting if tensor.stride(i) == source.stride(axis)] or fitting
        return same if same in fitting or not fitting else fitting[-1]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
