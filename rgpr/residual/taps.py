"""Where RGPR reads a network: choosing taps, naming them, and reading them in a forward pass.

A tap is "input", "features" (the input of the last linear layer) or a module's name, for its
output. `name@2` is the second run of a module that runs several times, `name:input` a module's
input, and `features:output` the output of a module that is itself called "features".
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, takewhile
from typing import Any

from torch import Tensor, nn

from rgpr._core.arguments import suggest
from rgpr._network.tracing import ROWS, Site, Step, Trace, watching

_RESERVED = ("input", "features")


def resolve(traced: Trace | None, layers: Sequence[str] | None) -> dict[str, Site | None]:
    """The site of each tap; None for the input. `traced` is None if there is no network."""
    known: dict[str, Site | None] = {"input": None}
    if traced is not None:
        sites = [site for step in traced.steps if _has_rows(step) for site in step.sites]
        if traced.features in sites:
            known["features"] = traced.features
        known |= {_name(site, traced): site for site in sites if site.module}
        if layers is None:
            layers = ["input", *(_name(site, traced) for site in _hidden(traced))]
            if "features" in known and traced.features not in traced.steps[0].sites:
                layers.append("features")
    return {name: known[name] for layer in layers or ["input"] for name in _runs(layer, known)}


def _runs(layer: str, known: Collection[str]) -> list[str]:
    """The taps that a name stands for: several, if it names a module that runs several times."""
    runs = [name for name in known if re.fullmatch(rf"{re.escape(layer)}(@\d+)?", name)]
    if runs:
        return runs
    hint = suggest(layer, [name for name in known if not name.endswith(":input")])
    raise ValueError(
        f"Unknown layer {layer!r}: no module of that name runs and returns one tensor with a row "
        f"per input. {hint}"
    )


def _has_rows(step: Step) -> bool:
    return step.shape[:1] == (ROWS,)


def _name(site: Site, traced: Trace) -> str:
    name = f"{site.module}@{site.call}" if traced.calls[site.module] > 1 else site.module
    return f"{name}:{site.side}" if site.side == "input" or name in _RESERVED else name


def _hidden(traced: Trace) -> list[Site]:
    """The end of each resolution stage of a CNN, or else each hidden layer."""
    steps = traced.steps
    cuts = [i for i in _cuts(steps) if _has_rows(steps[i])]
    if any(step.operation.startswith("conv") for step in steps):
        ends = _stage_ends(steps, cuts)
    else:
        weighted = [i for i, step in enumerate(steps) if step.has_weights]
        entries = sorted({max((c for c in cuts if c < i), default=0) for i in weighted})
        ends = [cut for cut in entries if cut >= min(weighted)]
    chosen = [steps[i] for i in ends if steps[i].sites and traced.features not in steps[i].sites]
    return list(dict.fromkeys(_best_site(step) for step in chosen))


def _cuts(steps: list[Step]) -> list[int]:
    """The steps through which everything passes, so none inside a residual block."""
    last_use = {source: i for i, step in enumerate(steps) for source in step.sources}
    cuts, needed_until = [], 0
    for i in range(len(steps)):
        if needed_until <= i:
            cuts.append(i)
        needed_until = max(needed_until, last_use.get(i, 0))
    return cuts


def _stage_ends(steps: list[Step], cuts: list[int]) -> list[int]:
    def spatial(step: Step) -> bool:
        return any(size > 1 for size in step.shape[2:])

    ends, previous = [], 0
    for _, group in groupby(cuts, key=lambda i: steps[i].shape[2:]):
        stage = list(group)
        start, previous = previous + 1, stage[-1]
        convolved = any(step.has_weights for step in steps[start : previous + 1])
        if not convolved or not spatial(steps[previous]):
            continue
        later = [i for i in cuts if i > previous]
        if later and "pool" in steps[later[0]].operation and spatial(steps[later[0]]):
            # A functional pool has no name: take its result where a module first meets it.
            ends += [i for i in later if steps[i].sites][:1]
        else:
            ends += [i for i in stage if steps[i].sites][-1:]
    return ends


def _best_site(step: Step) -> Site:
    """The outermost module that made the step's tensor, or else the innermost that takes it."""
    made = list(takewhile(lambda site: site.side == "output", step.sites))
    return made[-1] if made else [site for site in step.sites if site.side == "input"][-1]


@contextmanager
def reading(
    network: nn.Module | None, readers: dict[Site, list[Callable[[Tensor], None]]]
) -> Iterator[None]:
    """Hand the tensor at each site to its readers as soon as it exists.

    Waiting until the pass ends would let in-place layers overwrite it.
    """
    if network is None or not readers:
        yield
        return

    def visit(site: Site, value: Any) -> None:
        for read in readers.get(site, ()):
            read(value.detach())

    with watching(network, {(site.module, site.side) for site in readers}, visit):
        yield
