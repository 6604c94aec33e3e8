"""`rgpr.fit`: the best that this project knows, in one call and one pass over the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from rgpr._core.arguments import count
from rgpr._core.context import evaluating
from rgpr._core.precision import widening, working
from rgpr._passes.data import batches, nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen, not_held_out
from rgpr._passes.network.tracing import trace
from rgpr._passes.record import Pass
from rgpr._passes.screening import screened
from rgpr._passes.taps.plan import choose_taps
from rgpr._passes.taps.views import Activations
from rgpr.decisions import conformal
from rgpr.likelihoods.outputs import Gaussian
from rgpr.novelty.radial import Radial
from rgpr.posteriors.laplace.last_layer import LastLayerLaplace
from rgpr.posteriors.one_pass import OnePassMethod
from rgpr.posteriors.point import PointEstimate
from rgpr.posteriors.temperature import TemperatureScaling
from rgpr.residual.model import RGPR
from rgpr.statistics.term import Goal, Term

Examples = Iterator[tuple[Inputs, Tensor]]
FEWEST_ROWS = conformal.FEWEST_ROWS + 5  # for validation: to calibrate, and to tune
_KRONECKER = 4096  # features or outputs, up to which their factors are decomposed
_GOAL = Goal("nll", 0.0, nll_tolerance=0.01)


def fit(
    network: nn.Module,
    train: batches.Data,
    validation: batches.Data,
    likelihood: str = "classification",
    *,
    layers: Sequence[str] | None = None,
    seed: int = 0,
    copy: bool = True,
) -> RGPR:
    """A tuned and calibrated RGPR with radial taps, this project's extension of the paper.

    Its base is last-layer Laplace, with a prior and a temperature chosen together; or the
    temperature alone if the network does not end in a linear layer. A regression takes its noise
    from the validation data. No outliers are needed, and the network is left as it was.

    Args:
        network: A trained network that returns logits or regression outputs.
        train: Its training data, with targets. They pass through it once.
        validation: Data with targets that it was not trained on. Half of the rows tune the model,
            and the other half calibrate it. The least is 24, and 2,000 are plenty.
        likelihood: "classification" or "regression".
        layers: The taps, as for `RGPR`.
        seed: Decides which validation rows do which.
        copy: The model keeps a frozen copy of the network. With False it shares the weights
            instead, to save their memory, and refuses to predict once they have changed.

    Examples:
        >>> model = rgpr.fit(network, train, validation)
        >>> prediction = model.predict(torch.tensor([[5.0, 0.0], [5000.0, 0.0]]))
        >>> prediction.confidence.round(decimals=1).tolist()  # near the data, and far away
        [1.0, 0.3]
        >>> (prediction.p_value <= 0.05).tolist()  # which to reject
        [False, True]
    """
    plain, seed = PointEstimate(network, likelihood), count("seed", seed, minimum=0)
    layers, plain._copies = RGPR(plain, layers).layers, copy
    with evaluating("Fitting"):
        plain._fix_networks()
        examples, rows = plain.examples(train), Seen()
        first = [next(examples)]  # a mistake in either set shows before the long pass
        held_out = _enough(plain.examples(validation), same=validation is train)
        base = _base(plain, first[0][0])
        term = Radial(choose_taps(base.network, first[0][0], layers), base._family)

        # Update the statistics on the training passes, and finalize them.
        curvature = base._statistic()
        for x, y in screened(chain([first.pop()], examples), term.plan, rows):
            seen = _run(base, term, term.observe, x, y)
            base._reader.finite(seen.outputs)
            curvature.update(seen)
            term.update(seen)
        base._finalize(curvature)
        model = RGPR(base, layers, taps="radial")._finalize(term, rows)

        # Tune on some validation rows.
        passes = (_run_widely(base, term, x, y) for x, y in rows.new(held_out))
        tuning, calibration = _halves(Pass.joined(passes), seed)
        base._tune_on(tuning)
        measured = model._measures(term, partial(_through, base, tuning))
        model._tune_on(model._joined([measured], tuning.targets), None, _GOAL)

        # Calibrate on the others.
        found = model._prediction(lambda: model._answer_for(*_through(base, calibration)))
        model._calibrate_on(found, calibration.known_targets)
    return model


def _base(plain: PointEstimate, x: Inputs) -> OnePassMethod:
    """Last-layer Laplace if the network ends in a linear layer, and else the best without it."""
    network, traced = plain.network, trace(plain.network, x)
    if traced.features is None or not traced.ends_linearly:
        return (
            plain if plain._family.HAS_NOISE else TemperatureScaling(network)._continue_from(plain)
        )
    size = max(network.get_submodule(traced.features.module).weight.shape)  # type: ignore[arg-type]
    structure = "kron" if size <= _KRONECKER else "diag"
    base = LastLayerLaplace(network, plain.likelihood, structure=structure)._continue_from(plain)
    base._read_features_at(traced.features, in_units=True)
    return base


def _run(
    base: OnePassMethod,
    term: Term,
    keep: Callable[[int, Activations], Tensor],
    x: Inputs,
    y: Tensor,
) -> Pass:
    """One pass of the network, for both the base and the term."""
    seen, taps = term.reader.during(partial(base._run, targets=y), x, base.network, keep)
    return replace(seen, taps=taps, predicted=base._family.predicted(seen.outputs))


def _run_widely(base: OnePassMethod, term: Term, x: Inputs, y: Tensor) -> Pass:
    run = partial(_run, base, term, term.keep, x, y)
    return widening(run, lambda seen: torch.stack([t.sum().cpu() for t in seen.taps.values()]))[0]


def _through(base: OnePassMethod, seen: Pass) -> tuple[Gaussian, Pass]:
    """The base's outputs for a pass, and that pass with their mean in place of the network's."""
    outputs = base._gaussian(seen)
    taps = {name: working(summary) for name, summary in seen.taps.items()}
    return outputs, replace(seen, outputs=outputs.mean, taps=taps)


def _enough(validation: Examples, *, same: bool) -> Examples:
    """Refuse too few rows at once, and the training data, which random crops could disguise."""
    if same:
        raise not_held_out(1.0)
    first = nested.first_rows(validation, FEWEST_ROWS)
    if (size := sum(len(y) for _, y in first)) < FEWEST_ROWS:
        raise ValueError(
            f"rgpr.fit needs at least {FEWEST_ROWS} validation rows, and got {size}. With fewer, "
            "no input could be rejected at 5 %. A few hundred are better."
        )
    return chain(first, validation)


def _halves(rows: Pass, seed: int) -> tuple[Pass, Pass]:
    """The rows that tune, and those that calibrate. Of few rows, the second get more than half."""
    size = len(rows.outputs)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
    first, second = order.tensor_split([size - max(size // 2, conformal.FEWEST_ROWS)])
    return rows[first], rows[second]
