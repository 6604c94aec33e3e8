"""The one prediction path: checks and batches around a `Formula`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rgpr.about import About
from rgpr.checks import choice, count, warn
from rgpr.collecting import Collector
from rgpr.decisions.calibration import UNCALIBRATED, Calibration, Predicted
from rgpr.formula import Answer, Formula, Names, Posterior, Residual
from rgpr.information import Information
from rgpr.intake import positions
from rgpr.intake.data.batches import BATCH_SIZE, Data
from rgpr.intake.data.inputs import Inputs, Rows, named
from rgpr.intake.data.padding import Rule
from rgpr.intake.data.repeats import TrainingRows
from rgpr.intake.passes import Batch, Pass
from rgpr.intake.reader import Reader
from rgpr.likelihoods import Classes, Columns, Likelihood
from rgpr.outputs import Draws, Outputs
from rgpr.precision import EXACT, Place, surely_finite
from rgpr.prediction import Prediction
from rgpr.records import placed

NO_GRADIENT = "predict() has no gradient. For one, call model.module()"
_OF_ROWS = {"views", "column", "bins"}  # All steps of a forecast share these columns.
_CHANGED = f"the model has changed since it was calibrated, so {UNCALIBRATED}"


class Drawing(NamedTuple):
    """The arguments of `predict` that decide its random numbers."""

    link: str = "probit"
    samples: int | None = None
    seed: int = 0

    @classmethod
    def checked(cls, link: str, samples: int | None, seed: int) -> "Drawing":
        samples = None if samples is None else count("samples", samples)
        return cls(choice("link", link, ("probit", "mc")), samples, count("seed", seed, minimum=0))

    def draws(self) -> Draws | None:
        if self.link == "probit":
            return None
        return Draws(self.samples, torch.Generator().manual_seed(self.seed))


_USUAL = Drawing()


@dataclass(frozen=True, eq=False)
class Predictor:
    """All that a fitted model is. It never changes: fitting and tuning make a new one."""

    reader: Reader
    networks: list[nn.Module]  # The posterior runs these.
    likelihood: Likelihood
    posterior: Posterior
    residual: Residual | None = None
    calibration: Calibration | str = UNCALIBRATED  # A text says why there is none.
    training_rows: tuple[TrainingRows, ...] = ()  # A loaded model does not know them.
    fitted: bool = False  # Until then it follows the user's networks.
    tuned: bool = False
    revision: object = field(default_factory=object)  # A new one means other predictions.
    _formulas: dict[Place, Formula] = field(default_factory=dict, init=False)

    def changed(self, **changes: Any) -> Self:
        """With changes that alter its predictions, and so undo its calibration."""
        calibration = self.calibration if isinstance(self.calibration, str) else _CHANGED
        return replace(self, calibration=calibration, revision=object(), **changes)

    def formula(self, place: Place, final: Place = EXACT) -> Formula:
        """With its tensors where they are needed."""
        posterior, residual = self.posterior.placed(place), placed(self.residual, place)
        return Formula(self.likelihood.placed(final), posterior, residual)

    def batch(self, x: Inputs, place: Place | None = None, how: Drawing = _USUAL) -> Batch:
        """A method with many passes then sends a plain tensor to the device only once."""
        place = place or self.reader.place()
        if isinstance(x, Tensor) and x.dtype == place.dtype:
            x = place(x)
        return Batch(x, self.networks, self.reader, place, EXACT, how.samples, how.seed)

    def read(
        self, source: Inputs | Pass, place: Place, how: Drawing = _USUAL
    ) -> tuple[Formula, Outputs, Pass]:
        """The base's outputs and the taps: for some inputs, or for a pass that has been made."""
        if place not in self._formulas:
            self._formulas[place] = self.formula(place)
        formula = self._formulas[place]
        if isinstance(source, Pass):
            outputs, seen = formula.posterior.applied(source.placed(place), EXACT)
        else:
            outputs, seen = formula.posterior.read(self.batch(source, place, how), formula.residual)
        return formula, outputs, seen

    def answer(self, source: Inputs | Pass, how: Drawing = _USUAL) -> tuple[Answer, bool]:
        """It is computed again in float64 if it overflows. It comes with whether it is finite."""
        usual = self.reader.place()
        for place in dict.fromkeys([usual, usual.widened()]):
            formula, outputs, seen = self.read(source, place, how)
            answer = formula.answer(outputs, seen, EXACT)
            if surely_finite(answer.outputs.mean + answer.variance):
                return answer, True
        self.reader.require_finite_weights()
        return answer, False

    def columns(
        self, source: Inputs | Pass, how: Drawing = _USUAL, draws: Draws | None = None
    ) -> tuple[Columns, Answer]:
        """Those of the formula and the residual, with a row for every position."""
        answer, finite = self.answer(source, how)
        formula = next(iter(self._formulas.values()))
        columns = formula.columns(answer, EXACT, None if finite else torch.inf, draws)
        if formula.residual is not None and answer.scores is not None:
            explained = formula.residual.explained(answer.seen, answer.scores)
            columns |= {name: EXACT(column) for name, column in explained.items()}
        return columns, answer

    def predict(
        self, data: Data, how: Drawing, batch_size: int | None, *, warns: bool
    ) -> Prediction:
        """For every row. If it `warns`, inputs that require a gradient get a warning."""
        found, indexes, draws = Collector(), [], how.draws()
        size = self.usual_batch() if batch_size is None else batch_size
        for given, index, expected in self.reader.to_predict(data, size):
            if warns and any(tensor.requires_grad for tensor in named(given).values()):
                warn(f"The inputs require a gradient, but {NO_GRADIENT}; else detach them.")
            x = given if len(given) else self.reader.stand_in(given)
            columns, information = self._details(x, *self.columns(x, how, draws))
            found.add(columns if len(given) else {n: c[:0] for n, c in columns.items()}, expected)
            indexes.append(index)
        has_index = all(index is not None for index in indexes)
        index = indexes[0].append(indexes[1:]) if has_index else None
        return Prediction(found.finished(), self.about(how, information), index)

    def usual_batch(self) -> int | None:
        """None lets the reader go by the network's size, if the method adds little to that."""
        return None if self.posterior.light else BATCH_SIZE

    def about(self, how: Drawing = _USUAL, information: Information | None = None) -> About:
        """What a prediction needs beside its columns."""
        schema, calibration = self.reader.schema, self.calibration
        wanted = None if isinstance(calibration, str) else calibration.drawing
        if wanted and wanted != self.drawing(how):
            link, samples = wanted
            calibration = (
                f"the model was calibrated with {link=} and {samples=}, so predict with those"
            )
        return About(self.likelihood, schema.classes, calibration, information, self._names)

    @cached_property
    def _names(self) -> Names:
        return Names([], [], []) if self.residual is None else self.residual.names()

    def exclusive_classes(self) -> int:
        """Among how many classes each row gets one, or 0 if it gets none."""
        if not isinstance(self.likelihood, Classes):
            return 0
        return self.likelihood.class_count(self.reader.schema.outputs)

    def drawing(self, how: Drawing) -> tuple[str, int | None]:
        """The link and the samples, as far as they change the scores."""
        link = how.link if self.likelihood.class_count(1) else "probit"
        return link, how.samples if link == "mc" or not self.posterior.single_pass else None

    def held_out(self, examples: Iterator[Any]) -> Iterator[Any]:
        """The same examples, which are refused at their end if they are training rows."""
        for rows in self.training_rows:
            examples = rows.require_new(examples)
        return examples

    def sampled(
        self, examples: Iterable[Rows], how: Drawing = _USUAL, *, for_drift: bool = False
    ) -> Iterator[tuple[Inputs, Tensor | slice, Predicted]]:
        """For each batch its inputs, the rows that count, and their prediction."""
        done, draws, random = 0, how.draws(), torch.Generator().manual_seed(0)
        for x, y in examples:
            columns, answer = self.columns(x, how, draws)
            rows, inputs, targets = self.drawn(
                x, y, answer.seen.grid, self._padding(), random, for_drift
            )
            chosen = {name: column[rows] for name, column in columns.items()}
            yield x, rows, Predicted(chosen, targets, inputs + done)
            done += len(x)

    def drawn(
        self,
        x: Inputs,
        y: Tensor | None,
        grid: positions.Grid | None,
        padding: list[Rule],
        random: torch.Generator,
        for_drift: bool,
    ) -> positions.Drawn:
        """All rows of a batch count, but of its positions only a sample does."""
        if grid is None:
            return positions.Drawn(slice(None), torch.arange(len(x)), y)
        real, ignored = positions.valid(padding, x, grid), self.reader.schema.ignore_index
        return positions.drawn(real, y, ignored, random, held_out=for_drift)

    def check_labels(self, outputs: Tensor, targets: Tensor | None, inputs: Any) -> None:
        """Refuse held-out labels that cannot be the network's."""
        if targets is not None and targets.ndim == 1:
            counts = targets != self.reader.schema.ignore_index
            outputs, targets = outputs.cpu()[counts], targets[counts]
            self.likelihood.check_labels(outputs, targets, len(inputs[counts].unique()))

    def calibrated(self, found: Predicted, how: Drawing = _USUAL) -> Self:
        """The same model with decisions, given its prediction for held-out rows."""
        calibration = Calibration.of(
            self.likelihood,
            found,
            self.drawing(how),
            ignored=self.reader.schema.ignore_index,
            detects=self.residual is not None,
        )
        return replace(self, calibration=calibration)

    def _padding(self) -> list[Rule]:
        """Only RGPR has measured how it is marked."""
        return [] if self.residual is None else self.residual.plan.padding

    def _details(self, x: Inputs, columns: Columns, answer: Answer) -> tuple[Columns, Information]:
        """The columns with those that only `predict` gives, in the layout of the outputs."""
        residual, of_rows = self.residual, {}
        if residual is None or answer.scores is None:
            added, shares = answer.variance.new_zeros(len(answer.variance), 1), None
        else:
            added, shares = answer.scores.residual, residual.shares
            of_rows["by_tap"] = EXACT(answer.scores.by_tap)
        information, spread = Information.of(self.likelihood, answer.outputs, added, shares)
        of_rows |= {"spread": spread, "added": added}
        of_rows |= {name: columns.pop(name) for name in columns.keys() & _OF_ROWS}
        shape, grid = self.reader.schema.output_shape, answer.seen.grid
        if grid is not None:
            columns |= of_rows | {"valid": positions.valid(self._padding(), x, grid).flatten()}
        if shape is not None:
            columns = {name: positions.arranged(c, shape, grid) for name, c in columns.items()}
        return of_rows | columns, information
