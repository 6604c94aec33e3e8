"""Fitting a residual to training data, and checking how it is to be tuned."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from rgpr.checks import choice, positive
from rgpr.intake.data.batches import Data, peeked
from rgpr.intake.data.inputs import Inputs
from rgpr.intake.data.repeats import TrainingRows
from rgpr.intake.passes import in_blocks
from rgpr.intake.screening import Candidates, screened
from rgpr.intake.taps.choosing import choose_taps
from rgpr.intake.taps.plan import Plan
from rgpr.likelihoods import Likelihood, Numbers
from rgpr.predictor import Predictor
from rgpr.records import tensors_of
from rgpr.residual.tunable import Goal, Sums, Tunable, Variance
from rgpr.residual.tuning import TRADE_OFFS

MakeSums: TypeAlias = Callable[[Predictor, Plan], Sums]


def fitted(
    base: Predictor,
    data: Data,
    make_sums: MakeSums,
    layers: list[str] | None,
    variance: Variance | None,
) -> tuple[Tunable, TrainingRows]:
    """The residual for a base method, and the rows that it has seen."""
    reader, rows = base.reader, TrainingRows()
    first, inputs = peeked(reader.inputs(data))
    require_one_position(base, "fit()")
    sums = make_sums(base, choose_taps(base.networks, reader, first, layers))
    del first

    def ordinary(inputs: Iterable[Inputs], rows: TrainingRows) -> Iterator[Inputs]:
        candidates = (Candidates.at_taps(x, None, sums.plan) for x in inputs)
        return (batch.x for batch in screened(candidates, rows))

    central = base.posterior.central().placed(reader.place())
    for seen in in_blocks(central.read(base.batch(x), sums)[1] for x in ordinary(inputs, rows)):
        reader.finite(seen.outputs)
        sums.add(seen)
    residual = sums.finished()
    for tensor in tensors_of(residual):
        reader.finite(tensor)

    def training() -> Iterator[Inputs]:
        return ordinary(reader.inputs(data), TrainingRows())

    return residual.started(base, training, rows.distinct(), variance), rows


def require_one_position(predictor: Predictor, action: str) -> None:
    """Refuse a tagger or a segmenter."""
    if predictor.reader.schema.class_axis is not None:
        raise ValueError(f"Outputs at many positions have no {action}: call rgpr.fit again.")


def checked_goal(
    likelihood: Likelihood, name: str, trade_off: float | None, tolerance: float | None, seed: int
) -> Goal:
    """The arguments of `tune`, if they go with the likelihood."""
    if choice("objective", name, TRADE_OFFS) not in likelihood.OBJECTIVES:
        raise ValueError(
            "Without exclusive classes, as in a regression, the objective must be 'nll'."
        )
    if isinstance(likelihood, Numbers) and likelihood.noise is None:
        raise ValueError("A regression is tuned on its noise, so fit the base to data first.")
    if tolerance is not None:
        positive("nll_tolerance", tolerance, or_zero=True)
    weight = TRADE_OFFS[name] if trade_off is None else trade_off
    return Goal(name, positive("trade_off", weight, or_zero=True), tolerance, seed)
