"""`rgpr.fit`: the best that this project knows, in one call and one pass over the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rgpr._core.arguments import count
from rgpr._core.context import evaluating
from rgpr._core.precision import widening, working
from rgpr._passes import positions
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen
from rgpr._passes.network.tracing import trace
from rgpr._passes.record import Pass
from rgpr._passes.screening import Batch, screened
from rgpr._passes.taps.plan import choose_taps
from rgpr.likelihoods import declared
from rgpr.likelihoods.outputs import Gaussian, own_mean
from rgpr.novelty.radial import Radial
from rgpr.posteriors.laplace.last_layer import LastLayerLaplace
from rgpr.posteriors.one_pass import OnePassMethod
from rgpr.posteriors.point import PointEstimate
from rgpr.posteriors.temperature import TemperatureScaling
from rgpr.residual.model import RGPR
from rgpr.splitting import Examples, Sources, Validation
from rgpr.statistics.noise_scale import NoiseScale
from rgpr.statistics.term import Goal, Term

_MOST_OUTPUTS = 25_000  # of a row or a position. A vocabulary has more, and would take many GB.
_KRONECKER = 1024, 4096  # the outputs and the features, up to which their factors are decomposed
_GOAL = Goal("nll", 0.0, nll_tolerance=0.01)


def fit(
    network: nn.Module,
    train: batches.Data | None = None,
    validation: batches.Data | None = None,
    likelihood: str | None = "auto",
    *,
    layers: Sequence[str] | None = None,
    seed: int = 0,
    copy: bool = True,
    classes: Sequence[str] | None = None,
    ignore_index: int = -100,
) -> RGPR:
    """A tuned and calibrated RGPR with radial taps, this project's extension of the paper.

    Its base is last-layer Laplace, with a prior and a temperature chosen together; or the
    temperature alone if the network does not end in a linear layer. A bias for each class is added
    if the validation data clearly show one. A regression takes its noise from them, and learns how
    that varies with the input. No outliers are needed, and the network is left as it was.

    Args:
        network: A trained network that returns logits or regression outputs, for each input or
            at each of its positions; or an encoder.
        train: Data like those that it was trained on, which pass through it once. Without them,
            five of every eight validation rows take their place.
        validation: Data that it was not trained on. Half of the rows tune the model, and the other
            half calibrate it. The least is 24, or 64 without `train`, and 2,000 are plenty.
            Without targets there are novelty and p-values, but no sets or intervals.
        likelihood: "classification", "regression", "multilabel", or None for an encoder. "auto" is
            the first, unless a model from `transformers` has another `problem_type`.
        layers: The taps, as for `RGPR`.
        seed: Decides which validation rows do which.
        copy: The model keeps a frozen copy of the network. With False it shares the weights
            instead, to save their memory, and refuses to predict once they have changed.
        classes: Their names, in the order of the logits. Targets may then be those names. By
            default they are the network's `config.id2label`, or else the data set's `classes`.
        ignore_index: The label of rows or positions that are to be left out.

    Returns:
        An `RGPR`. Its `predict` gives a `Prediction`, with probabilities, novelty and decisions.

    Raises:
        ValueError: If there are too few validation rows, if they are training rows, or if their
            labels do not match the network's classes.

    Examples:
        >>> model = rgpr.fit(network, train, validation)
        >>> prediction = model.predict(torch.tensor([[5.0, 0.0], [5000.0, 0.0]]))
        >>> prediction.confidence.round(decimals=1).tolist()  # near the data, and far away
        [1.0, 0.3]
        >>> (prediction.p_value <= 0.05).tolist()  # which to reject
        [False, True]
    """
    plain = _plain(network, likelihood, copy, ignore_index)
    layers, seed = RGPR(plain, layers).layers, count("seed", seed, 0)
    with evaluating("Fitting"):
        data = Sources(plain, train, validation, classes)
        base, rows = _base(plain, data), Seen()
        term = Radial(choose_taps(base.network, data.first, layers, base._schema), base._family)
        model = RGPR(base, layers, taps="radial")
        run = partial(_run, base, term, torch.Generator().manual_seed(seed))

        def dealt(examples: Examples) -> Validation:
            return Validation(examples, partial(_widely, run), term.reader, data.held_share, seed)

        # Update the statistics on the training passes, and finalize them.
        curvature, noise = base._statistic(), NoiseScale(term.last)
        statistics = [curvature, term, *[noise] * (base._family.HAS_NOISE and data.tunable)]
        if data.train is None:
            held_out = dealt(data.validation)
            passes = (_counted(base, seen) for seen in held_out.training(rows))
        else:
            examples = screened((Batch.at_taps(x, y, term.reader) for x, y in data.train), rows)
            passes = (run(batch.x, batch.y, held_out=False) for batch in examples)
        for seen in Pass.in_blocks(passes):
            for statistic in statistics:
                statistic.update(seen)
        base._finalize(curvature)
        model._finalize(term, rows)

        # Tune on some validation rows.
        if data.train is not None:
            held_out = dealt(rows.new(data.validation))
        tuning, calibration = held_out.halves()
        tuning = _counted(base, tuning)
        _check_labels(base, tuning, _counted(base, calibration))
        base._tune_with_bias(tuning)
        measured = model._measures(term, partial(_through, base, tuning))
        model._tune_on(model._joined([measured], tuning.targets), None, _GOAL)
        model._noise_scale = noise.tuned(tuning) if noise in statistics else None

        # Calibrate on the others.
        found, _ = model._prediction(lambda: model._answer_for(*_through(base, calibration)))
        model._calibrate_on(found, calibration.targets, calibration.known_owners)
    return model


def _plain(network: nn.Module, likelihood: str | None, copy: bool, ignored: int) -> PointEstimate:
    """The frozen network alone, which reads the data."""
    plain = PointEstimate(network, declared(network) if likelihood == "auto" else likelihood)
    plain._copies, plain._takes_positions = copy, True
    plain._schema.ignore_index = count("ignore_index", ignored, minimum=-(2**63))
    plain._fix_networks()
    return plain


def _base(plain: PointEstimate, data: Sources) -> OnePassMethod:
    """Last-layer Laplace if the network and the data allow it, and else the best without it."""
    network, family, traced = plain.network, plain._family, trace(plain.network, data.first)
    if (plain._schema.outputs or 0) > _MOST_OUTPUTS:
        raise ValueError(
            f"The network has {plain._schema.outputs:,} outputs, and rgpr.fit is limited to "
            f"{_MOST_OUTPUTS:,}. For a language model, pass its encoder with likelihood=None."
        )
    if not data.tunable or (family.HAS_NOISE and not data.labelled):
        return plain
    if traced.features is None or not traced.ends_linearly or plain._schema.class_axis:
        base = plain if family.HAS_NOISE else TemperatureScaling(network, plain.likelihood)
        return base._continue_from(plain)
    layer: Any = network.get_submodule(traced.features.module)
    small = all(size <= most for size, most in zip(layer.weight.shape, _KRONECKER, strict=True))
    structure = "kron" if small else "diag"
    laplace = LastLayerLaplace(network, plain.likelihood, structure=structure)._continue_from(plain)
    laplace._read_features_at(traced.features, in_units=True)
    laplace._exact = False
    return laplace


def _run(
    base: OnePassMethod,
    term: Term,
    generator: torch.Generator,
    x: Inputs,
    y: Tensor,
    *,
    held_out: bool = True,
) -> Pass:
    """One pass of the network, for both the base and the term. Of positions it keeps a sample."""
    seen, taps = term.reader.during(
        partial(base._run, targets=batches.given(y)), x, base.network, term.observe
    )
    taps = {name: positions.as_rows(tap, seen.grid) for name, tap in taps.items()}
    base._reader.finite(seen.outputs)
    seen = replace(seen, taps=taps, predicted=base._family.predicted(seen.outputs))
    real = positions.valid(term.plan.padding, x, seen.grid) if seen.grid else None
    ignored = base._schema.ignore_index
    rows, owners, targets = positions.counted(
        len(x), real, seen.targets, ignored, generator, for_drift=held_out
    )
    return replace(replace(seen, targets=None)[rows], owners=owners, targets=targets)


def _counted(base: OnePassMethod, seen: Pass) -> Pass:
    """Without the positions whose label is to be ignored, which count only for the drift."""
    if base._schema.class_axis is None or seen.targets is None:
        return seen
    return seen[seen.targets != base._schema.ignore_index]


def _check_labels(base: OnePassMethod, *halves: Pass) -> None:
    seen = Pass.joined(
        Pass(half.outputs, targets=half.targets, owners=half.owners) for half in halves
    )
    if seen.targets is not None:
        base._family.check_labels(seen.outputs, seen.targets, len(seen.known_owners.unique()))


def _widely(run: Callable[[Inputs, Tensor], Pass], x: Inputs, y: Tensor) -> Pass:
    """A held-out pass, in float64 if float32 overflows."""
    compute = partial(run, x, y)
    found, _ = widening(compute, lambda seen: torch.stack([t.sum() for t in seen.taps.values()]))
    return found.copied()


def _through(base: OnePassMethod, seen: Pass) -> tuple[Gaussian, Pass]:
    """The base's outputs for a pass, and that pass with their mean in place of the network's."""
    outputs = base._outputs_for(seen)
    taps = {name: working(summary) for name, summary in seen.taps.items()}
    return outputs, replace(seen, outputs=own_mean(outputs), taps=taps)
