"""Where a traced network's blocks, stages or hidden layers end."""

import math
from collections.abc import Sequence
from itertools import groupby, takewhile

from rgpr.intake.network.hooks import Site
from rgpr.intake.network.running import RECURRENT
from rgpr.intake.network.steps import ATTENTION, Step
from rgpr.intake.network.trace import Run, Trace

_BLOCKS = 4  # So many are tapped in a transformer.
_LAYOUT = ("layer_norm", "permute", "contiguous")  # A ConvNeXt begins its next stage with these.


def hidden_sites(traced: Trace) -> list[Site]:
    """After some blocks of a transformer, each resolution of a CNN, or else each hidden layer."""
    steps = traced.steps
    attention = [index for index in range(len(steps)) if _attends(steps, index)]
    blocks = filter(None, (_block(traced, index, attention) for index in attention))
    sites = [run.site for run in dict.fromkeys(blocks)]
    if sites:
        return _evenly(sites)
    cuts = [index for index in _cuts(steps) if steps[index].rows is not None]
    if len(attention) < 2 and any(step.operation.startswith("conv") for step in steps):
        ends = _stage_ends(steps, cuts)
    else:
        ends = _layer_ends(steps, cuts, has_tokens=bool(traced.indices))
    features = traced.features and traced.features._replace(side="input")
    chosen = [steps[i] for i in ends if steps[i].sites and features not in steps[i].sites]
    sites = list(dict.fromkeys(map(_best_site, chosen)))
    return _evenly(sites) if attention and sites else sites


def _evenly(sites: Sequence[Site]) -> list[Site]:
    counts = {math.ceil(len(sites) * (part + 1) / _BLOCKS) for part in range(_BLOCKS)}
    return [sites[count - 1] for count in sorted(counts)]


def _attends(steps: list[Step], index: int) -> bool:
    """Whether the step is a fused attention, or the softmax of one that is written out."""
    step = steps[index]
    if step.operation in ATTENTION:  # It may return its weights too, as a second step.
        return steps[index - 1].operation != step.operation
    return step.operation == "softmax" and len(step.shape) == 4 and step.is_activation


def _block(traced: Trace, index: int, attention: list[int]) -> Run | None:
    """The module around an attention that maps the residual stream to itself, with its MLP."""
    runs = [run for run in traced.runs_around(index) if _has_skip(traced.steps, run, index)]
    if not runs:
        return None
    inside = [sum(each in run.steps for each in attention) for run in runs]
    outermost = runs[inside.count(inside[0]) - 1]  # It holds no further attention.
    return next(run for run in runs if run.output == outermost.output)


def _has_skip(steps: list[Step], run: Run, index: int) -> bool:
    """Whether the run's output has the shape of an input that reaches it around step `index`."""
    output = steps[run.output]
    entering = {
        source for i in run.steps for source in steps[i].sources if source < run.steps.start
    }
    reached = {i for i in entering if steps[i].is_activation and steps[i].shape == output.shape}
    for i in run.steps:
        # The values of an attention that is written out pass by its softmax, but through weights.
        direct = i != index and not steps[i].has_weights
        if direct and reached.intersection(steps[i].sources):
            reached.add(i)
    return run.output in reached and output.rows is not None


def _cuts(steps: list[Step]) -> list[int]:
    """The steps through which all activations pass, so none inside a residual block."""
    activations = [index for index, step in enumerate(steps) if step.is_activation]
    last_use = {source: index for index in activations for source in steps[index].sources}
    cuts, needed_until = [], 0
    for index in activations:
        if needed_until <= index:
            cuts.append(index)
        needed_until = max(needed_until, last_use.get(index, 0))
    return cuts


def _layer_ends(steps: list[Step], cuts: list[int], *, has_tokens: bool) -> list[int]:
    """The last cut before each layer with weights but the first."""
    layers = [index for index, step in enumerate(steps) if step.has_weights]
    if has_tokens:
        cuts = [index for index in cuts if steps[index].sites]  # A packed sequence has no name.
        kinds = ("embedding", "embedding_bag", *RECURRENT)
        layers += [index for index, step in enumerate(steps) if step.operation in kinds]
    entries = {max((cut for cut in cuts if cut < layer), default=0) for layer in layers}
    return [cut for cut in sorted(entries) if cut >= min(layers)]


def _stage_ends(steps: list[Step], cuts: list[int]) -> list[int]:
    """The last cut at each resolution, or the pool that follows it."""
    ends, last = [], 0
    for positions, group in groupby(cuts, key=lambda index: steps[index].positions):
        stage = list(group)
        start, last = last + 1, stage[-1]
        convolved = any(step.has_weights for step in steps[start : last + 1])
        if not convolved or math.prod(positions) < 2:
            continue
        later = [index for index in cuts if index > last]
        after = steps[later[0]] if later else None
        if after and "pool" in after.operation and math.prod(after.positions) > 1:
            # A functional pool has no name, so its result is taken where a module first meets it.
            ends += [index for index in later if steps[index].sites][:1]
        else:
            with_names = [index for index in stage if steps[index].sites]
            own = [index for index in with_names if steps[index].operation not in _LAYOUT]
            ends += (own or with_names)[-1:]
    return ends


def _best_site(step: Step) -> Site:
    """The outermost module that made the step's tensor, or else the innermost that takes it."""
    made = list(takewhile(lambda site: site.side == "output", step.sites))
    return (made or [site for site in step.sites if site.side == "input"])[-1]
