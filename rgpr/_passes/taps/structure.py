"""Where a traced network's blocks, stages or hidden layers end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

from rgpr._passes.network.hooks import Site
from rgpr._passes.network.steps import ATTENTION, RECURRENT, Step
from rgpr._passes.network.tracing import Run, Trace

_BLOCKS = 4  # that are tapped in a transformer
_LAYOUT = ("layer_norm", "permute", "contiguous")  # with which a ConvNeXt begins its next stage


def hidden_sites(traced: Trace) -> list[Site]:
    """After some blocks of a transformer, each resolution of a CNN, or else each hidden layer."""
    steps = traced.steps
    attention = [i for i in range(len(steps)) if _attends(steps, i)]
    blocks = list(dict.fromkeys(filter(None, (_block(traced, i, attention) for i in attention))))
    if blocks:
        return _evenly([run.site for run in blocks])
    cuts = [i for i in _cuts(steps) if steps[i].rows is not None]
    if len(attention) < 2 and any(step.operation.startswith("conv") for step in steps):
        ends = _stage_ends(steps, cuts)
    else:
        cuts = [i for i in cuts if steps[i].sites or not traced.indices]  # packing has no name
        tokens = ("embedding", "embedding_bag", *RECURRENT) if traced.indices else ()
        weighted = [i for i, s in enumerate(steps) if s.has_weights or s.operation in tokens]
        entries = sorted({max((c for c in cuts if c < i), default=0) for i in weighted})
        ends = [cut for cut in entries if cut >= min(weighted)]
    features = traced.features and traced.features._replace(side="input")
    chosen = [steps[i] for i in ends if steps[i].sites and features not in steps[i].sites]
    sites = list(dict.fromkeys(_best_site(step) for step in chosen))
    return _evenly(sites) if attention else sites


def _evenly(sites: Sequence[Site]) -> list[Site]:
    places = sorted({-(-len(sites) * (i + 1) // _BLOCKS) - 1 for i in range(_BLOCKS)})
    return [sites[place] for place in places if sites]


def _attends(steps: list[Step], index: int) -> bool:
    """Whether the step is a fused attention, or the softmax of one that is written out."""
    step = steps[index]
    if step.operation in ATTENTION:  # which may return its weights too
        return steps[index - 1].operation != step.operation
    return step.operation == "softmax" and len(step.shape) == 4 and step.live


def _block(traced: Trace, index: int, attention: list[int]) -> Run | None:
    """The module around an attention that maps the residual stream to itself, with its MLP."""
    steps = traced.steps
    residual = [run for run in traced.holders(index) if _has_skip(steps, run, index)]
    if not residual:
        return None
    inside = [sum(i in run.steps for i in attention) for run in residual]
    outermost = [run for run, count in zip(residual, inside, strict=True) if count == inside[0]][-1]
    return next(run for run in residual if run.output == outermost.output)


def _has_skip(steps: list[Step], run: Run, index: int) -> bool:
    """Whether the run's output has the shape of an input that reaches it around step `index`."""
    shape = steps[run.output].shape
    reached = {
        source
        for i in run.steps
        for source in steps[i].sources
        if source < run.steps.start and steps[source].live and steps[source].shape == shape
    }
    for i in run.steps:
        # The values of an attention that is written out pass by its softmax, but through weights.
        direct = i != index and not steps[i].has_weights
        if direct and not reached.isdisjoint(steps[i].sources):
            reached.add(i)
    return run.output in reached and steps[run.output].rows is not None


def _cuts(steps: list[Step]) -> list[int]:
    """The steps through which all activations pass, so none inside a residual block."""
    live = [i for i, step in enumerate(steps) if step.live]
    last_use = {source: i for i in live for source in steps[i].sources}
    cuts, needed_until = [], 0
    for i in live:
        if needed_until <= i:
            cuts.append(i)
        needed_until = max(needed_until, last_use.get(i, 0))
    return cuts


def _stage_ends(steps: list[Step], cuts: list[int]) -> list[int]:
    def spatial(step: Step) -> bool:
        return any(size > 1 for size in step.positions)

    def with_sites(indices: Iterable[int]) -> list[int]:
        return [i for i in indices if steps[i].sites]

    ends, previous = [], 0
    for _, group in groupby(cuts, key=lambda i: steps[i].positions):
        stage = list(group)
        start, previous = previous + 1, stage[-1]
        convolved = any(step.has_weights for step in steps[start : previous + 1])
        if not convolved or not spatial(steps[previous]):
            continue
        later = [i for i in cuts if i > previous]
        if later and "pool" in steps[later[0]].operation and spatial(steps[later[0]]):
            # A functional pool has no name: take its result where a module first meets it.
            ends += with_sites(later)[:1]
        else:
            own = with_sites(i for i in stage if steps[i].operation not in _LAYOUT)
            ends += (own or with_sites(stage))[-1:]
    return ends


def _best_site(step: Step) -> Site:
    """The outermost module that made the step's tensor, or else the innermost that takes it."""
    made = list(takewhile(lambda site: site.side == "output", step.sites))
    return made[-1] if made else [site for site in step.sites if site.side == "input"][-1]
