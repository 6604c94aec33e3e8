"""What one recorded forward pass shows of a network's structure."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr._core.context import rounds_products
from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.frozen import following
from rgpr._passes.network.hooks import Site, Watching, picked
from rgpr._passes.network.running import (
    as_matrix,
    call_for_any_shape,
    forward,
    on_few_rows,
    prepare,
)
from rgpr._passes.network.steps import Recorder, Step

_BENDS = ("relu", "clamp", "clip", "abs", "elu", "softplus")
_MASKS = {"masked_fill", "masked_fill_", "where", "add", "add_", "setitem"}  # may hit other rows
_POOLS = ("max", "min", "mean", "sum")


class Run(NamedTuple):
    """One run of a module."""

    site: Site  # of its output
    steps: range  # that it made
    output: int  # the step that it returned


@dataclass(frozen=True)
class Trace:
    """What one pass showed."""

    steps: list[Step]  # the inputs come first
    runs: list[Run]  # inner modules come before those that hold them
    calls: Counter[str]  # how often each module ran
    outputs: Tensor  # (rows, all outputs)
    last: int | None  # the step that the network returned, with the outputs in their own shape
    features: Site | None  # the input of the nn.Linear that gives the outputs, or else the last
    ends_linearly: bool  # whether that layer's result is the network's output
    folded: bool  # whether it instead gives one output each for several rows of every input
    indices: set[str]  # the inputs that are token ids
    padding_ids: dict[str, int]

    @property
    def inputs(self) -> dict[str, Step]:
        """The inputs' steps by name."""
        return {min(step.roots): step for step in self.steps if step.operation == "input"}

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the outputs, as the network returns them."""
        return tuple(self.outputs.shape) if self.last is None else self.steps[self.last].shape

    @property
    def final(self) -> Step | None:
        """The last step with weights on the way to the outputs."""
        needed = {self.last}
        for index in reversed(range(len(self.steps))):
            if index in needed and self.steps[index].has_weights:
                return self.steps[index]
            needed |= {*self.steps[index].sources} if index in needed else set()
        return None

    @property
    def class_axis(self) -> int | None:
        """Where outputs with positions have their channels: as that step mixed them, or last."""
        if sum(size > 1 for size in self.shape[1:]) < 2 or self.last is None:
            return None
        axis, final = self.steps[self.last].channel, self.final
        mixed = axis and final and self.shape[axis] == final.shape[final.channel or 1]
        return axis if mixed else len(self.shape) - 1

    def require_logits(self) -> None:
        """Refuse a classifier that returns probabilities or their logarithms."""
        tail, out = _tail(self.steps), self.outputs.cpu().double()
        if (axis := self.class_axis) is not None:
            out = out.view(self.shape).movedim(axis, -1).flatten(0, -2)
        normalised = {
            "log-softmax": "softmax" in tail and (out.logsumexp(1).abs() < 0.05).all(),
            "softmax": "softmax" in tail and (out >= 0).all() and (out.sum(1) < 1.05).all(),
            "sigmoid": "sigmoid" in tail and ((out >= 0) & (out <= 1)).all(),
        }
        for ending, found in normalised.items():
            if found:
                raise ValueError(
                    f"The network ends in {ending}, but logits are needed: "
                    "pass it without that last step."
                )

    def require_repeatable(self, allowed: str | None = None) -> None:
        """Refuse layers that make a row's outputs random, or dependent on the other rows."""
        remedies = {
            "dropout": "dropout that stays on in eval mode. Pass it training=self.training, or use "
            "MCDropout",
            "batch_norm": "BatchNorm without running statistics, so each row would depend on its "
            "batch. Train it with track_running_stats=True",
        }
        for kind, remedy in remedies.items():
            if kind != allowed and any(s.training and kind in s.operation for s in self.steps):
                raise ValueError(f"The network has {remedy}.")

    def head(self, method: str) -> Site:
        """The input of the linear layer that gives the outputs, which `method` needs."""
        if self.features is None or not self.ends_linearly:
            raise ValueError(
                f"{method} needs a network whose last layer is an nn.Linear, with nothing after "
                "it but the choice of one position. Remove what follows, or use another base "
                "method, such as KroneckerLaplace."
            )
        return self.features

    def holders(self, index: int) -> list[Run]:
        """The runs of modules within which a step was made, from the innermost outwards."""
        return [run for run in self.runs if index in run.steps]

    def tables(self) -> dict[str, str]:
        """The linear layers that read a matrix of the user's own columns, with its name."""
        found: dict[str, str] = {}
        for run in self.runs:
            step = self.steps[run.output]
            if step.operation == "linear" and len(step.shape) == 2 and len(run.steps) == 1:
                source = self.steps[step.sources[0]]
                found |= {run.site.module: min(source.roots)} if not source.sources else {}
        return found


def trace(network: nn.Module, x: Inputs) -> Trace:
    """Record a pass on two rows of `x`, or on one if the network takes no more."""
    return on_few_rows(partial(_trace, network), x)


def _trace(network: nn.Module, x: Inputs) -> Trace:
    network = following(network)  # so that the hooks on every module go away again
    rows = prepare(network, x)
    modules, recorder = dict(network.named_modules()), Recorder(rows)
    calls: Counter[str] = Counter()
    starts: dict[tuple[str, int], int] = {}
    runs: list[Run] = []
    linear: list[tuple[Site, Tensor]] = []
    types: dict[str, torch.dtype] = {}  # of each module's result, which autocast may narrow

    def visit(site: Site, value: Any) -> None:
        calls[site.module], index = site.call, recorder.latest.get(id(value))
        start = starts.setdefault((site.module, site.call), len(recorder.steps))
        if index is not None:
            recorder.steps[index].sites.append(site)
        if index is not None and site.side == "output":
            runs.append(Run(site, range(start, len(recorder.steps)), index))
            types[site.module] = value.dtype
        if site.side == "input" and isinstance(modules[site.module], nn.Linear):
            linear.append((site, value))

    places = {(name, side) for name in modules for side in ("input", "output")}
    with Watching(network, places, visit), recorder:
        returned = call_for_any_shape(network, rows)
    steps, outputs = recorder.steps, as_matrix(returned)
    _find_rows(network, x, steps)
    # Equal values alone would miss a final ReLU on outputs that happen to be positive.
    tail = _tail(steps)
    picks = not any(word in tail for word in _POOLS)
    found = (
        _as_head(site, modules[site.module], h, outputs, types.get(site.module), picks=picks)
        for site, h in linear
    )
    heads = [site for site in found if site is not None]
    features = heads[-1] if heads else linear[-1][0] if linear else None
    bent = any(word in tail for word in _BENDS) or not _MASKS.isdisjoint(tail.split())
    folded = (
        not heads
        and bool(linear)
        and _is_folded(modules[linear[-1][0].module], linear[-1][1], outputs)
    )
    ends = recorder.latest.get(id(returned)), features, bool(heads) and not bent, folded
    return Trace(steps, runs, calls, outputs, *ends, recorder.indices, recorder.padding_ids)


def _is_folded(layer: Any, features: Tensor, outputs: Tensor) -> bool:
    """Whether the layer scores each of an input's choices, which lie one after another."""
    if features.ndim != 2 or layer.out_features != 1 or len(features) != outputs.numel():
        return False
    return bool(layer(features).view_as(outputs).to(outputs).allclose(outputs, 0.02, 1e-4))


def _find_rows(network: nn.Module, x: Inputs, steps: list[Step]) -> None:
    """Set each step's row axis. Where several have that size, see which grows with one more row."""
    rows = len(x)
    doubtful = {s.sites[0]: s for s in steps if s.sites and s.shape.count(rows) > 1}
    for step in steps:
        step.rows = step.shape.index(rows) if rows in step.shape else None

    def visit(site: Site, value: Any) -> None:
        if (step := doubtful.get(site)) and isinstance(value, Tensor) and not value.is_nested:
            pairs = list(zip(step.shape, value.shape, strict=False))
            step.rows = pairs.index((rows, rows + 1)) if (rows, rows + 1) in pairs else None

    if rows > 1 and any(len(step.shape) > 2 for step in doubtful.values()):
        with Watching(network, {(site.module, site.side) for site in doubtful}, visit):
            forward(network, nested.repeated(x, rows + 1))


def _as_head(
    site: Site, layer: Any, features: Tensor, outputs: Tensor, kind: Any, *, picks: bool
) -> Site | None:
    """Where to read the features, if the outputs are this linear layer's formula.

    That is allowed the rounding of the layer's result, whose type is `kind`, and of TF32.
    """
    rows, size = outputs.shape
    if layer.out_features != size or features.is_nested:
        return None
    h, weight, outputs = (each.cpu().double() for each in (features, layer.weight, outputs))
    bias = None if layer.bias is None else layer.bias.cpu().double()
    results = functional.linear(h, weight, bias)
    rounding = max(1e-5, torch.finfo(kind or torch.float32).eps, 2**-7 * rounds_products())
    allowed = rounding * (functional.linear(h.abs(), weight.abs()).max() + results.abs().max())

    def are_outputs(values: Tensor) -> bool:
        return not ((values.reshape(rows, -1) - outputs).abs() > allowed).any()

    if h.ndim == 3 and picks and h.numel() > rows * layer.in_features:
        for side, each in {"picked": results, "picked, time first": results.movedim(0, 1)}.items():
            if len(each) == rows and are_outputs(picked(each, each, outputs)):
                return site._replace(side=side)
    return site if results.numel() == outputs.numel() and are_outputs(results) else None


def _tail(steps: list[Step]) -> str:
    """The names of the operations on activations after the last one with weights."""
    last = max((i for i, step in enumerate(steps) if step.has_weights), default=0)
    return " ".join(step.operation for step in steps[last + 1 :] if step.live)
