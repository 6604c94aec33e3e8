"""Recording a forward pass on a few rows, and finding the network's last linear layer in it."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.intake.data.inputs import Inputs, repeated
from rgpr.intake.network.frozen import following
from rgpr.intake.network.hooks import Site, Watching, picked
from rgpr.intake.network.running import call, forward, on_few_rows, prepared
from rgpr.intake.network.steps import Recorder, Step
from rgpr.intake.network.trace import Run, Trace
from rgpr.precision import EXACT
from rgpr.torch_settings import rounds_products

_BENDS = ("relu", "clamp", "clip", "abs", "elu", "softplus")
_MASKS = {"masked_fill", "masked_fill_", "where", "add", "add_", "setitem"}  # may hit other rows
_POOLS = ("max", "min", "mean", "sum")


class _LinearRun(NamedTuple):
    site: Site  # Of its input.
    layer: nn.Linear
    features: Tensor


def record(network: nn.Module, x: Inputs) -> Trace:
    """A pass on two rows of `x`, or on one if the network takes no more."""
    return on_few_rows(partial(_record, network), x)


def _record(network: nn.Module, x: Inputs) -> Trace:
    network = following(network)  # The hooks on every module go away with this copy.
    modules, rows = dict(network.named_modules()), prepared(network, x)
    recorder, calls = Recorder(rows), Counter[str]()
    starts: dict[tuple[str, int], int] = {}
    runs: list[Run] = []
    linear: list[_LinearRun] = []
    types: dict[str, torch.dtype] = {}  # Of each module's result, which autocast may narrow.

    def visit(site: Site, value: Any) -> None:
        module, index = modules[site.module], recorder.latest.get(id(value))
        calls[site.module] = site.call
        start = starts.setdefault((site.module, site.call), len(recorder.steps))
        if index is not None:
            recorder.steps[index].sites.append(site)
        if index is not None and site.side == "output":
            runs.append(Run(site, range(start, len(recorder.steps)), index))
            types[site.module] = value.dtype
        if site.side == "input" and isinstance(module, nn.Linear):
            linear.append(_LinearRun(site, module, value))

    hooks = {(name, side) for name in modules for side in ("input", "output")}
    with Watching(network, hooks, visit), recorder:
        outputs = call(network, rows)
    _find_row_axes(network, x, recorder.steps)
    surest_last = sorted(recorder.padding_hints, key=lambda hint: hint[0])[::-1]
    padding_ids = {name: value for _, name, value in surest_last if name in recorder.indices}
    returned = recorder.latest.get(id(outputs))
    traced = Trace(recorder.steps, runs, calls, outputs, returned, recorder.indices, padding_ids)
    return _with_head(traced, linear, types) if linear else traced


def _find_row_axes(network: nn.Module, x: Inputs, steps: list[Step]) -> None:
    """Where several axes have as many entries as there are rows, see which grows with one more."""
    rows = len(x)
    doubtful = {step.sites[0]: step for step in steps if step.sites and step.shape.count(rows) > 1}
    for step in steps:
        step.rows = step.shape.index(rows) if rows in step.shape else None

    def visit(site: Site, value: Any) -> None:
        if site in doubtful and isinstance(value, Tensor) and not value.is_nested:
            sizes = list(zip(doubtful[site].shape, value.shape, strict=False))
            grown = (rows, rows + 1)
            doubtful[site].rows = sizes.index(grown) if grown in sizes else None

    if rows > 1 and any(len(step.shape) > 2 for step in doubtful.values()):
        with Watching(network, {site.hook for site in doubtful}, visit):
            forward(network, repeated(x, rows + 1))


def _with_head(traced: Trace, linear: list[_LinearRun], types: dict[str, torch.dtype]) -> Trace:
    outputs, ending = traced.outputs.reshape(len(traced.outputs), -1), " ".join(traced.ending())
    may_pick = not any(word in ending for word in _POOLS)
    for run in reversed(linear):
        site = _as_head(run, outputs, types.get(run.site.module, torch.float32), may_pick)
        if site is not None:
            # Equal values alone would miss a final ReLU on outputs that happen to be positive.
            bent = any(word in ending for word in _BENDS) or _MASKS.intersection(ending.split())
            return replace(traced, features=site, head=None if bent else site)
    site, layer, features = linear[-1]
    choices = features.ndim == 2 and layer.out_features == 1 and len(features) == outputs.numel()
    choices = choices and layer(features).view_as(outputs).to(outputs).allclose(outputs, 0.02, 1e-4)
    return replace(traced, features=site, scores_choices=choices)


def _as_head(run: _LinearRun, outputs: Tensor, dtype: torch.dtype, may_pick: bool) -> Site | None:
    """Where to read the features, if the outputs are this linear layer's formula.

    That is allowed the rounding of the layer's result, whose type is `dtype`, and of TF32.
    """
    (rows, size), layer = outputs.shape, run.layer
    if run.features.is_nested or layer.weight.shape != (size, run.features.shape[-1]):
        return None
    features, weight, outputs = EXACT(run.features), EXACT(layer.weight), EXACT(outputs)
    results = functional.linear(features, weight, None if layer.bias is None else EXACT(layer.bias))
    rounding = max(torch.finfo(dtype).eps, 2**-7 if rounds_products() else 1e-5)
    largest = functional.linear(features.abs(), weight.abs()).max() + results.abs().max()

    def are_outputs(values: Tensor) -> bool:
        return not ((values.reshape(rows, -1) - outputs).abs() > rounding * largest).any()

    if features.ndim == 3 and may_pick and features.numel() > rows * layer.in_features:
        for side, each in {"picked": results, "picked, time first": results.movedim(0, 1)}.items():
            if len(each) == rows and are_outputs(picked(each, each, outputs)):
                return run.site._replace(side=side)
    return run.site if results.numel() == outputs.numel() and are_outputs(results) else None
