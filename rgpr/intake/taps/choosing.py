"""Choosing the taps, naming them, and finding their layout.

A tap is "input", "features" (the input of the last linear layer) or a module's name, for its
output. `name@2` is the second run of a module that runs several times, `name:input` a module's
input, and `features:output` the output of a module that is itself called "features". A network's
further inputs are `input:NAME`.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from rgpr.checks import suggest
from rgpr.intake.data import padding
from rgpr.intake.data.inputs import FIRST, Inputs, could_be_mask, named, repeated, shortened
from rgpr.intake.network.hooks import Site
from rgpr.intake.network.recording import record
from rgpr.intake.network.running import RECURRENT, forward
from rgpr.intake.network.steps import Step
from rgpr.intake.network.trials import padding_rules
from rgpr.intake.reader import Reader
from rgpr.intake.taps.activations import View
from rgpr.intake.taps.plan import Plan, Tap
from rgpr.intake.taps.structure import hidden_sites

_LARGE_OFFSET = 100  # times the distance between a column's quartiles


def checked_layers(layers: Sequence[str] | None) -> list[str] | None:
    """Distinct names, or None for the default taps."""
    if layers is None:
        return None
    names = [layers] if isinstance(layers, str) else list(layers)
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(
            "layers must be None, or distinct names from network.named_modules(), 'input' and "
            f"'features', not {names!r}."
        )
    return names


def choose_taps(
    networks: list[nn.Module], reader: Reader, x: Inputs, layers: Sequence[str] | None
) -> Plan:
    """The taps named in `layers`, or the default ones, in the first network for inputs like `x`."""
    if not networks:
        names = [name for layer in layers or [FIRST] for name in _taps_called(layer, [FIRST])]
        return Plan([Tap(name, None, View()) for name in names], [], [], None)
    chooser = _Chooser(networks[0], reader, x)
    taps = []
    for name in dict.fromkeys(chooser.default() if layers is None else chooser.named(layers)):
        site, view = chooser.known[name][0], chooser.view(name)
        if view is not None:
            is_table = site is None and named(x)[name].ndim == 2 and not view.sequence
            taps.append(Tap(name, site, view, _origin(named(x)[name]) if is_table else None))
        elif layers is not None:
            raise ValueError(
                f"The layer {name!r} has another length than the padded input, so its padding "
                "cannot be left out: choose another layer."
            )
    if not taps:
        raise ValueError(
            "RGPR found nothing to tap: the inputs are token ids, and the network has no linear "
            "layer. Name some of its modules in layers."
        )
    head = chooser.head({tap.name for tap in taps})
    return Plan(taps, chooser.rules, sorted(chooser.traced.indices), head)


class _Chooser:
    def __init__(self, network: nn.Module, reader: Reader, x: Inputs) -> None:
        self._network, self._x = network, x
        self._has_positions = reader.schema.class_axis is not None
        self.traced = traced = record(network, x)
        self.rules = padding_rules(network, x, traced)
        marks = {rule.name for rule in self.rules}
        self._inputs = [name for name in named(x) if name not in marks and self._is_quantity(name)]
        self.known: dict[str, tuple[Site | None, Step]] = {
            name: (None, traced.input_steps()[name]) for name in self._inputs
        }
        features = self._features(is_encoder=reader.likelihood.NAME is None)
        if features is not None:
            self.known["features"] = features
        for step in traced.steps:
            if step.rows is not None:
                self.known |= {self._name(site): (site, step) for site in step.sites if site.module}

    def default(self) -> list[str]:
        hidden = [] if self._has_positions else hidden_sites(self.traced)
        if "features" not in self.known:
            return [*self._inputs, *map(self._name, hidden)]
        last = self.known["features"][1]
        names = [*self._inputs, *(self._name(site) for site in hidden if site not in last.sites)]
        return names if last.operation == "input" else [*names, "features"]

    def named(self, layers: Sequence[str]) -> list[str]:
        for layer in layers:
            if layer in named(self._x) and layer not in self._inputs:
                raise ValueError(
                    f"The layer {layer!r} holds token ids or a mask, whose size means nothing: "
                    "leave it out of layers."
                )
        return [name for layer in layers for name in _taps_called(layer, self.known)]

    def head(self, taps: set[str]) -> str | None:
        """The last linear layer, if it gives the outputs and a tap reads what it reads."""
        if self.traced.head is None or "features" not in self.known:
            return None
        step = self.known["features"][1]
        reads_input = step.operation == "input" and taps == {FIRST} == step.inputs
        return self.traced.head.module if "features" in taps or reads_input else None

    def view(self, name: str) -> View | None:
        """It is None if the tap's positions cannot be lined up with the inputs' padding."""
        site, step = self.known[name]
        if site is None:
            return self._with_padding(self._input_view(name), site, step)
        if site.side.startswith("picked"):
            return View()
        if name == "features" and self.traced.scores_choices:
            return View(0, 2, sequence=True, choices=True)
        view = View(step.rows or 0)
        if len(step.shape) > 2 and step.channel is not None and step.channel != view.rows:
            channel = step.channel + (step.channel < view.rows)
            view = View(view.rows, channel, sequence=len(step.shape) == 3 and channel == 2)
        if self._has_positions and len(step.shape) == self.traced.outputs.ndim:
            return view._replace(by_position=True)
        return self._with_padding(view, site, step)

    def _is_quantity(self, name: str) -> bool:
        """Whether an input is used, and holds neither ids nor a mask nor lengths."""
        tensor = named(self._x)[name]
        if name in self.traced.indices and not tensor.is_floating_point():
            return False
        if name == FIRST:
            return True
        if could_be_mask(name, tensor) and (tensor.ndim > 2 or (tensor < 0).any()):
            return False
        used = any(name in step.inputs for step in self.traced.steps if step.sources)
        return used and (tensor.is_floating_point() or tensor.ndim > 2)

    def _features(self, *, is_encoder: bool) -> tuple[Site, Step] | None:
        """What the last layer reads, or what an encoder returns."""
        traced = self.traced
        if is_encoder:
            return traced.runs[-1].site, traced.steps[traced.runs[-1].output]
        last = traced.last_weights() if self._has_positions else None
        if last is not None:
            step = traced.steps[last.sources[0]]
            return next(((site, step) for site in step.sites[::-1] if site.side == "input"), None)
        if traced.features is None:
            return None
        entry = traced.features._replace(side="input")
        for step in traced.steps:
            if entry in step.sites and (step.rows is not None or traced.scores_choices):
                return traced.features, step
        return None

    def _name(self, site: Site) -> str:
        name = f"{site.module}@{site.call}" if self.traced.calls[site.module] > 1 else site.module
        needs_side = site.side == "input" or name in (FIRST, "features")
        return f"{name}:{site.side}" if needs_side else name

    def _input_view(self, name: str) -> View:
        """An input's channels are those that the first layer with weights mixes."""
        steps, shape = self.traced.steps, named(self._x)[name].shape
        layers = (step for step in steps if step.has_weights or step.operation in RECURRENT)
        first = next((step for step in layers if name in step.inputs), None)
        if first is None or len(shape) < 2:
            return View()
        seen, convolved = steps[first.sources[0]].shape, first.operation.startswith("conv")
        if len(shape) == 2:  # It is a table, unless it is a signal of any length.
            with suppress(ValueError):
                if len(seen) == 3:
                    forward(self._network, shortened(self._x[:2], shape[1], shape[1] * 3 // 4))
                    return View(0, None, sequence=True)
            return View()
        if convolved:
            channels_last = shape[-1] == seen[1] != shape[1]
        else:
            channels_last = shape[-1] == seen[-1] and len(seen) == len(shape)
        return View(0, len(shape) - 1, sequence=len(shape) == 3) if channels_last else View()

    def _with_padding(self, view: View, site: Site | None, step: Step) -> View | None:
        shape = [size for axis, size in enumerate(step.shape) if axis != view.rows]
        if view.channel is not None and len(shape) != 2:
            return view
        as_text = view._replace(sequence=True, ragged=True)
        unpadded = as_text if step.inputs & self.traced.indices else view
        real = padding.real_positions(self.rules, repeated(self._x, len(self.traced.outputs)))
        if real is None:
            return unpadded
        longest = int(
            real.max() if real.ndim == 1 else real.sum(dim=0).ne(0).cumsum(0).argmax() + 1
        )
        length = shape[1 if view.channel == 1 else 0]
        sources = [named(self._x)[name].shape[1:] for name in step.inputs]
        sizes = [size for each in sources if len(each) < 3 for size in each if size >= longest]
        if real.ndim == 2:
            full = real.shape[1]
        else:
            full = length if length in sizes else next(iter(sizes), 0)
        if full not in sizes:  # The tap comes from other inputs, such as an image beside a text.
            return unpadded
        # Further positions are tokens that the network puts first, if their number stays the same.
        if length in (longest, full) or (length > full and length - 1 in self._shorter(site, full)):
            return as_text._replace(padded=True, added=max(0, length - full))
        return None

    def _shorter(self, site: Site | None, length: int) -> tuple[int, ...]:
        """The shape at a site, for inputs that have lost the last of so many positions."""
        with suppress(ValueError):
            steps = record(self._network, shortened(self._x, length, length - 1)).steps
            return next((step.shape for step in steps if site in step.sites), ())
        return ()


def _taps_called(layer: str, known: Collection[str]) -> list[str]:
    """There are several if the name is that of a module which runs several times."""
    runs = [name for name in known if re.fullmatch(rf"{re.escape(layer)}(@\d+)?", name)]
    if runs:
        return runs
    hint = suggest(layer, [name for name in known if not name.endswith(":input")])
    raise ValueError(
        f"Unknown layer {layer!r}: no module of that name runs and returns a tensor with a row "
        f"per input. {hint}"
    )


def _origin(table: Tensor) -> Tensor | None:
    """For the columns with a large offset their centre, rounded to float32, and else zero."""
    quartiles = torch.tensor([0.25, 0.5, 0.75], dtype=torch.float64)
    low, _, high = table.cpu().double().nanquantile(quartiles, dim=0)
    centre = (low + high) / 2
    offset = (high > low) & (centre.abs() > _LARGE_OFFSET * (high - low))
    return centre.float().where(offset, 0) if offset.any() else None
