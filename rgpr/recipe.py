"""`rgpr.fit`: the best that this project knows, in one call and one pass over the data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rgpr._core import progress
from rgpr._core.arguments import count
from rgpr._core.outputs import probit
from rgpr._core.precision import result, widening
from rgpr._data import batches, nested
from rgpr._data.nested import Inputs
from rgpr._data.seen import Seen, not_held_out
from rgpr._network.copies import duplicate
from rgpr._network.hooks import Site
from rgpr._network.modes import Evaluating
from rgpr._network.running import features_and_outputs, forward
from rgpr._network.tracing import trace
from rgpr.decisions import conformal
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.laplace.last_layer import LastLayerLaplace
from rgpr.posteriors.point import PointEstimate
from rgpr.posteriors.temperature import TemperatureScaling
from rgpr.prediction import Prediction
from rgpr.residual.model import RGPR
from rgpr.residual.reading import Reader
from rgpr.residual.screening import screened
from rgpr.residual.spaces.radial import Radial
from rgpr.residual.taps import plan
from rgpr.residual.term import Learner, predicted_class
from rgpr.residual.tuning import Tapped

FEWEST_ROWS = conformal.FEWEST_ROWS + 5  # for validation: to calibrate, and to tune
_KRONECKER = 4096  # features or outputs, up to which their factors are decomposed


class _Rows(NamedTuple):
    """What is kept of the validation data, so that the network runs once."""

    features: Tensor  # what the last part of the network reads
    measures: Tensor
    targets: Tensor


def fit(
    network: nn.Module,
    train: batches.Data,
    validation: batches.Data,
    likelihood: str = "classification",
    *,
    layers: Sequence[str] | None = None,
    seed: int = 0,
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

    Examples:
        >>> model = rgpr.fit(network, train, validation)
        >>> prediction = model.predict(torch.tensor([[5.0, 0.0], [5000.0, 0.0]]))
        >>> prediction.confidence.round(decimals=1).tolist()  # near the data, and far away
        [1.0, 0.3]
        >>> (prediction.p_value <= 0.05).tolist()  # which to reject
        [False, True]
    """
    point = PointEstimate(network, likelihood)
    network, intake = point.network, point.intake
    layers, seed = RGPR(point, layers).layers, count("seed", seed, minimum=0)
    with Evaluating(network), progress.Task("Fitting"):
        examples, held_out, rows = intake.examples(train), intake.examples(validation), Seen()
        first = [next(examples)]  # a mistake in either set shows before the long pass
        held_out = _checked(held_out, same=validation is train)
        traced, taps = trace(network, first[0][0]), plan(network, first[0][0], layers)
        head, learner = (
            traced.features if traced.ends_linearly else None,
            Learner(taps, Radial, point),
        )

        # The base is fitted to the last part alone, on features from the pass that feeds the taps.
        def features(data: Iterator[tuple[Inputs, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
            for x, y in data:
                seen: list[Tensor] = []
                learner.add(x, partial(_run, network, head, seen))
                yield seen[-1], y

        last_part = _base(network, head, likelihood)
        last_part.fit_before_tuning(features(screened(chain([first.pop()], examples), taps, rows)))
        constants, reader = learner.constants(), Reader(taps)
        space = Radial(taps.taps, constants, [0.0])

        def measured(x: Inputs) -> tuple[Tensor, Tensor]:
            seen: list[Tensor] = []
            outputs, parts = reader.during(
                partial(_run, network, head, seen), x, network, space.read
            )
            return seen[-1].clone(), result(
                space.terms(parts, predicted_class(outputs, point, True))
            )

        passes = [
            (*widening(partial(measured, x), lambda found: found[1])[0], y)
            for x, y in rows.new(held_out)
        ]
        tuning, calibration = _halves(_Rows(*map(torch.cat, zip(*passes, strict=True))), seed)
        intake.finite(torch.cat([tuning.measures, calibration.measures]))

        last_part = _tuned(last_part, (tuning.features, tuning.targets))
        model = RGPR(last_part.moved_onto(intake, traced), layers, taps="radial")
        outputs, noise = last_part.outputs(tuning.features, None, 0), last_part.noise_std
        tapped = Tapped.of([(outputs, tuning.measures)], tuning.targets, noise)
        space = model.adopt(taps, constants, rows, tapped)
        model.calibrate_on(
            _predict(last_part, space, calibration, tapped.shares), calibration.targets
        )
    return model


def _run(network: nn.Module, head: Site | None, seen: list[Tensor], x: Inputs) -> Tensor:
    """One pass. What the last part reads goes to `seen`: the features, or else the outputs."""
    found = [forward(network, x)] if head is None else features_and_outputs(network, head, x)
    seen.append(found[0])
    return found[-1]


def _base(network: nn.Module, head: Site | None, likelihood: str) -> BaseMethod:
    if head is None:
        return PointEstimate(_Outputs(), likelihood)
    layer = duplicate(network.get_submodule(head.module))
    assert isinstance(layer, nn.Linear)
    structure = "kron" if max(layer.weight.shape) <= _KRONECKER else "diag"
    return LastLayerLaplace(layer, likelihood, structure=structure)


class _Outputs(nn.Identity):
    """The last part of a network that does not end in a linear layer: nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("precision", torch.zeros(0, dtype=torch.float64))


def _tuned(base: BaseMethod, rows: tuple[Tensor, Tensor]) -> BaseMethod:
    if base.likelihood == "regression":
        return base.tune(rows)
    if not isinstance(base, LastLayerLaplace):
        return TemperatureScaling(base.network).fit(rows)
    base.tune_with_temperature(rows)
    return base


def _checked(
    validation: Iterator[tuple[Inputs, Tensor]], *, same: bool
) -> Iterator[tuple[Inputs, Tensor]]:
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


def _halves(rows: _Rows, seed: int) -> tuple[_Rows, _Rows]:
    """The rows that tune, and those that calibrate. Of few rows, the second get more than half."""
    size = len(rows.targets)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
    parts = order.tensor_split([size - max(size // 2, conformal.FEWEST_ROWS)])
    first, second = (_Rows(*(each[part] for each in rows)) for part in parts)
    return first, second


def _predict(base: BaseMethod, space: Radial, rows: _Rows, shares: Tensor) -> Prediction:
    """What the whole model would predict for these rows."""
    outputs, noise = base.outputs(rows.features, None, 0), base.noise_std
    residual, _, novelty = space.scored(
        space.split(rows.measures), outputs.mean if noise is None else None
    )
    probs = probit(outputs, residual) if noise is None else None
    variance = outputs.variance + residual * shares
    return Prediction(outputs.mean, variance, residual[:, 0], probs, noise, {}, novelty)
