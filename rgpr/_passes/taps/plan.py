"""Where RGPR reads a network: choosing taps, naming them, and finding their layout.

A tap is "input", "features" (the input of the last linear layer) or a module's name, for its
output. `name@2` is the second run of a module that runs several times, `name:input` a module's
input, and `features:output` the output of a module that is itself called "features". A network's
further inputs are `input:NAME`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rgpr._core.arguments import suggest
from rgpr._passes.data import nested, padding
from rgpr._passes.data.nested import FIRST, Inputs
from rgpr._passes.data.schema import Schema
from rgpr._passes.network.hooks import Site
from rgpr._passes.network.measuring import padding_rules
from rgpr._passes.network.running import forward
from rgpr._passes.network.steps import RECURRENT, Step
from rgpr._passes.network.tracing import Trace, trace
from rgpr._passes.taps.structure import hidden_sites
from rgpr._passes.taps.views import View

_RESERVED = (FIRST, "features")


class Tap(NamedTuple):
    """A place where the kernel reads. An input has no site."""

    name: str
    site: Site | None
    view: View


class Plan(NamedTuple):
    """The taps, how to tell padding, and which inputs are token ids."""

    taps: list[Tap]
    padding: list[padding.Rule]
    indices: list[str]
    head: str | None = None  # the linear layer that makes the outputs from what the last tap reads

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Plan:
        """From the plain lists that a file holds."""
        taps = [Tap(name, site and Site(*site), View(*view)) for name, site, view in state["taps"]]
        rules = [padding.Rule(*rule) for rule in state["padding"]]
        return cls(taps, rules, state["indices"], state["head"])


def choose_taps(
    network: nn.Module | None, x: Inputs, layers: Sequence[str] | None, schema: Schema
) -> Plan:
    """The taps named in `layers`, or the default ones, for inputs like `x`."""
    if network is None:
        names = [name for layer in layers or [FIRST] for name in _runs(layer, [FIRST])]
        return Plan([Tap(name, None, View()) for name in names], [], [])
    traced = trace(network, x)
    rules, tensors = padding_rules(network, x, traced), nested.named(x)
    measured = [name for name, tensor in tensors.items() if _is_quantity(name, tensor, traced)]
    measured = [name for name in measured if name not in {rule.name for rule in rules}]
    known: dict[str, tuple[Site | None, Step]] = {n: (None, traced.inputs[n]) for n in measured}
    steps = {site: step for step in traced.steps if step.rows is not None for site in step.sites}
    features = _features(traced, schema)
    head = None if features is None else features[1]
    known |= {} if features is None else {"features": features}
    known |= {_name(site, traced): (site, step) for site, step in steps.items() if site.module}
    if layers is None:
        hidden = hidden_sites(traced) if schema.class_axis is None else []
        names = [
            *measured,
            *(_name(s, traced) for s in hidden if head is None or s not in head.sites),
        ]
        names += ["features"] if head and head.operation != "input" else []
    else:
        for layer in set(layers) & {*tensors} - {*measured}:
            raise ValueError(
                f"The layer {layer!r} holds token ids or a mask, whose size means nothing: leave "
                "it out of layers."
            )
        names = [name for layer in layers for name in _runs(layer, known)]

    real, taps = padding.real_positions(rules, nested.repeated(x, len(traced.outputs))), []
    for name in dict.fromkeys(names):
        site, step = known[name]
        view = _input_view(network, x, name, traced) if site is None else _view(step)
        fitted: View | None = view
        if site is not None and site.side.startswith("picked"):
            fitted = View()
        elif name == "features" and traced.folded:
            fitted = View(0, 2, sequence=True, folded=True)
        elif site and schema.class_axis is not None and len(step.shape) == len(traced.shape):
            fitted = view._replace(each=True)
        elif fitted is not None:
            fitted = _with_padding(fitted, step, traced, real, partial(_shorter, network, x, site))
        if fitted is None and layers is not None:
            raise ValueError(
                f"The layer {name!r} has another length than the padded input, so its padding "
                "cannot be left out: choose another layer."
            )
        taps += [] if fitted is None else [Tap(name, site, fitted)]
    if not taps:
        raise ValueError(
            "RGPR found nothing to tap: the inputs are token ids, and the network has no linear "
            "layer. Name some of its modules in layers."
        )
    read = {tap.name for tap in taps}
    on_input = bool(head and head.operation == "input" and read == {FIRST} == head.roots)
    linear = traced.features if traced.ends_linearly and ("features" in read or on_input) else None
    return Plan(taps, rules, sorted(traced.indices), linear and linear.module)


def _features(traced: Trace, schema: Schema) -> tuple[Site, Step] | None:
    """What the last layer reads, or what an encoder returns."""
    if not schema.family.has_targets:
        return traced.runs[-1].site, traced.steps[traced.runs[-1].output]
    if schema.class_axis is not None and (final := traced.final) is not None:
        step = traced.steps[final.sources[0]]
        return next(((site, step) for site in step.sites[::-1] if site.side == "input"), None)
    entry = traced.features and traced.features._replace(side="input")
    steps = [s for s in traced.steps if entry in s.sites and (s.rows is not None or traced.folded)]
    return (traced.features, steps[0]) if traced.features and steps else None


def _shorter(network: nn.Module, x: Inputs, site: Site | None, length: int) -> tuple[int, ...]:
    """The shape at a site, for inputs that have lost the last of so many positions."""
    cut = nested.mapped(x, lambda _, t: t[:, :-1] if t.shape[1:2] == (length,) else t)
    with suppress(ValueError):
        return next((step.shape for step in trace(network, cut).steps if site in step.sites), ())
    return ()


def _is_quantity(name: str, tensor: Tensor, traced: Trace) -> bool:
    """Whether an input holds quantities, rather than ids, a mask or lengths, and is used."""
    used = any(name in step.roots for step in traced.steps if step.operation != "input")
    looked_up = name in traced.indices and not tensor.is_floating_point()
    quantity = tensor.is_floating_point() or name == FIRST or tensor.ndim > 2
    mask = nested.is_flags(name, tensor) and (tensor.ndim > 2 or bool((tensor < 0).any()))
    return (used or name == FIRST) and quantity and not looked_up and not mask


def _runs(layer: str, known: Collection[str]) -> list[str]:
    """The taps that a name stands for: several, if it names a module that runs several times."""
    runs = [name for name in known if re.fullmatch(rf"{re.escape(layer)}(@\d+)?", name)]
    if runs:
        return runs
    hint = suggest(layer, [name for name in known if not name.endswith(":input")])
    raise ValueError(
        f"Unknown layer {layer!r}: no module of that name runs and returns a tensor with a row "
        f"per input. {hint}"
    )


def _name(site: Site, traced: Trace) -> str:
    name = f"{site.module}@{site.call}" if traced.calls[site.module] > 1 else site.module
    return f"{name}:{site.side}" if site.side == "input" or name in _RESERVED else name


def _view(step: Step) -> View:
    rows = step.rows or 0
    if len(step.shape) < 3 or step.channel is None or step.channel == rows:
        return View(rows)
    channel = step.channel + (step.channel < rows)
    return View(rows, channel, sequence=len(step.shape) == 3 and channel == 2)


def _input_view(network: nn.Module, x: Inputs, name: str, traced: Trace) -> View:
    """An input's channels are those that the first layer with weights mixes."""
    steps, shape = traced.steps, traced.inputs[name].shape
    readers = (s for s in steps if name in s.roots and (s.has_weights or s.operation in RECURRENT))
    reader = next(readers, None)
    if reader is None or len(shape) < 2:
        return View()
    seen, convolved = steps[reader.sources[0]].shape, reader.operation.startswith("conv")
    if len(shape) == 2:  # a table, unless it is a signal of any length
        signal = len(seen) == 3 and _takes_shorter(network, x, name)
        return View(0, None, sequence=True) if signal else View()
    size = seen[1] if convolved else seen[-1] if len(seen) == len(shape) else None
    last = shape[-1] == size and not (convolved and shape[1] == size)
    return View(0, len(shape) - 1, sequence=len(shape) == 3) if last else View()


def _takes_shorter(network: nn.Module, x: Inputs, name: str) -> bool:
    """Whether the network also takes three quarters of the input's second axis."""
    size = nested.named(x)[name].shape[1]
    cut = nested.mapped(x[:2], lambda _, t: t[:, : size * 3 // 4] if t.shape[1:2] == (size,) else t)
    try:
        forward(network, cut)
    except ValueError:
        return False
    return True


def _with_padding(
    view: View,
    step: Step,
    traced: Trace,
    real: Tensor | None,
    shorter: Callable[[int], tuple[int, ...]],
) -> View | None:
    """Line the tap's positions up with the inputs' padding; None if that cannot be done."""
    shape = [size for axis, size in enumerate(step.shape) if axis != view.rows]
    if view.channel is not None and len(shape) != 2:
        return view
    unpadded = view._replace(sequence=True, ragged=True) if step.roots & traced.indices else view
    if real is None:
        return unpadded
    ends = real if real.ndim == 1 else real * torch.arange(1, real.shape[1] + 1, device=real.device)
    longest, length = int(ends.max()), shape[1 if view.channel == 1 else 0]
    sources = [traced.inputs[name].shape[1:] for name in step.roots]
    sizes = [n for each in sources if len(each) < 3 for n in each if n >= longest]
    full = real.shape[1] if real.ndim == 2 else length if length in sizes else next(iter(sizes), 0)
    if full not in sizes:  # the tap comes from other inputs, such as an image beside a text
        return unpadded
    # Further positions are tokens that the network puts first, if their number stays the same.
    if length not in (longest, full) and (length < full or length - 1 not in shorter(full)):
        return None
    return view._replace(sequence=True, padded=True, added=max(0, length - full), ragged=True)
