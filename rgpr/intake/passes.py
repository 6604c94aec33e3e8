"""Running one batch through a network, and what that shows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rgpr.intake import positions
from rgpr.intake.data.inputs import Inputs, row_count
from rgpr.intake.network.hooks import Site, Watching
from rgpr.intake.network.running import call, prepared
from rgpr.intake.reader import Reader
from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Plan, Tap
from rgpr.precision import EXACT, Place
from rgpr.records import Record, joined, mapped

T = TypeVar("T")
_BLOCK_ROWS, _BLOCK_OUTPUTS = 1024, 2**21
_MASKED = -1e4  # A logit this low rules its class out,
_ORDINARY = 1e3  # if the row's largest is within this of zero.


class Pass(Record):
    """Plain tensors, with the rows first."""

    outputs: Tensor  # (n, outputs)
    features: Tensor | None = None  # What the last linear layer reads, (n, d).
    taps: dict[str, Tensor] = field(default_factory=dict)  # What is kept of each.
    predicted: Tensor | None = None  # Each row's class, if exactly one applies.
    grid: positions.Grid | None = None  # The rows' shape, while they are all positions of a batch.
    targets: Tensor | None = None  # These two are on the CPU.
    inputs: Tensor | None = None  # The number of the input that each row comes from.

    def __getitem__(self, rows: Tensor | slice) -> "Pass":
        chosen: Pass = mapped(replace(self, grid=None), lambda tensor: tensor[rows])
        return chosen

    def placed(self, place: Place) -> Any:
        return Record.placed(replace(self, targets=None, inputs=None), place)


def in_blocks(passes: Iterable[Pass]) -> Iterator[Pass]:
    """Successive passes, joined into blocks that are large enough for fast matrix products."""
    waiting: list[Pass] = []
    for seen in passes:
        # Features may be a view of all the tokens, which must not be kept alive.
        waiting.append(mapped(seen, Tensor.clone))
        rows = sum(len(each.outputs) for each in waiting)
        if rows >= min(_BLOCK_ROWS, _BLOCK_OUTPUTS / seen.outputs.shape[1]):
            block, waiting = joined(waiting), []
            yield block
    if waiting:
        yield joined(waiting)


class Keeper(Protocol):
    """Whoever reads the taps."""

    @property
    def plan(self) -> Plan:
        """The taps."""

    def keep(self, tap: Tap, h: Activations) -> Tensor:
        """A new tensor, (n, ...), with all that will be needed of these activations."""


@dataclass(frozen=True)
class Batch:
    """Inputs, with the networks that they are to pass through."""

    x: Inputs
    networks: list[nn.Module]  # The taps lie in the first.
    reader: Reader
    place: Place  # Of the large products.
    final: Place = EXACT  # Of the results.
    samples: int | None = None
    seed: int = 0

    def outputs(self, network: nn.Module | None = None) -> Tensor:
        """Those of one network, by default the first: (rows, outputs)."""
        return self._outputs(self.networks[0] if network is None else network)[0]

    def run(self, keeper: Keeper | None = None, head: Site | None = None) -> Pass:
        """One pass of the first network. It has features if there is a `head` to read them at."""
        network = self.networks[0]
        runs: dict[int, Tensor] = {}  # The head's input in each of its runs.
        hooks = [] if head is None else [head.hook]
        with Watching(network, hooks, lambda site, h: runs.update({site.call: h})):
            (outputs, grid), taps = self.during(lambda: self._outputs(network), keeper)
        features = None
        if head is not None:
            features = self.place(runs.get(head.call, runs[max(runs)]))
            features = features if features.ndim == 2 else features.reshape(outputs.shape[0], -1)
        if grid is not None:
            taps = {name: positions.as_rows(tap, grid) for name, tap in taps.items()}
        predicted = self.reader.likelihood.predicted(outputs) if taps else None
        return Pass(outputs, features, taps, predicted, grid)

    def during(
        self, compute: Callable[[], T], keeper: Keeper | None
    ) -> tuple[T, dict[str, Tensor]]:
        """Compute something that runs the first network once on each row, and read its taps."""
        if keeper is None:
            return compute(), {}
        plan, rows = keeper.plan, row_count(self.x)
        real = plan.real_positions(self.x)
        parts: dict[str, list[Tensor]] = {tap.name: [] for tap in plan.taps}

        def visit(site: Site, values: Tensor) -> None:
            for tap in plan.taps:
                if tap.site == site:
                    own = real
                    if own is not None and values.size(tap.view.rows) < rows:  # They come in turns.
                        own = own.narrow(
                            0, sum(map(len, parts[tap.name])), values.size(tap.view.rows)
                        )
                    h = Activations.of(values, tap.view, own, self.place, rows)
                    parts[tap.name].append(keeper.keep(tap, h))

        for tap, h in plan.at_inputs(self.x, self.place):
            parts[tap.name].append(keeper.keep(tap, h))
        if self.networks:
            with Watching(self.networks[0], plan.hooks(), visit):
                result = compute()
        else:
            result = compute()
        taps = {}
        for name, each in parts.items():
            if sum(part.shape[0] for part in each) != rows:
                raise ValueError(
                    f"The tap {name!r} did not see each row exactly once. Choose layers that run "
                    "for every input."
                )
            taps[name] = each[0] if len(each) == 1 else torch.cat(each)
        return result, taps

    def _outputs(self, network: nn.Module) -> tuple[Tensor, positions.Grid | None]:
        schema, grid = self.reader.schema, None
        outputs = self.place(call(network, prepared(network, self.x)))
        if schema.class_axis is not None:
            outputs = outputs.movedim(schema.class_axis, -1)
            grid = tuple(outputs.shape[:-1])
            outputs = outputs.flatten(0, -2)
        elif outputs.ndim != 2:
            outputs = outputs.reshape(outputs.shape[0], -1)
        if schema.outputs not in (0, outputs.shape[1]):
            raise ValueError(
                f"The network gives {outputs.shape[1]} outputs for these inputs, and gave "
                f"{schema.outputs} before. Pass inputs of the shape that the model was fitted on."
            )
        return _with_masked_classes_raised(outputs) if schema.masks_classes else outputs, grid


def _with_masked_classes_raised(logits: Tensor) -> Tensor:
    """A class that is ruled out by −inf or a huge negative number gets a merely very low logit.

    Its probability stays next to nothing, and the means and spreads of the logits keep a meaning.
    """
    ordinary = logits.amax(dim=1, keepdim=True).abs() < _ORDINARY
    masked = (logits <= _MASKED) & ordinary
    lowest = logits.masked_fill(masked, torch.inf).amin(dim=1, keepdim=True)
    return logits.where(~masked, lowest - 30)
