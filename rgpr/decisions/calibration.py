"""All that a model keeps of its held-out rows."""

from typing import Self

from torch import Tensor

from rgpr.decisions.acceptance import Acceptance
from rgpr.decisions.coverage import Coverage
from rgpr.decisions.drift import Counts
from rgpr.decisions.p_values import FEWEST_ROWS, PValues
from rgpr.intake import positions
from rgpr.likelihoods import Classes, Columns, Likelihood
from rgpr.records import Record, mapped

UNCALIBRATED = "call model.calibrate(held_out), and predict again"


class Predicted(Record):
    """The prediction for some rows. An input's positions stand together, in a random order."""

    columns: Columns
    targets: Tensor | None
    inputs: Tensor  # The number of the input that each row comes from.

    def __getitem__(self, rows: Tensor) -> "Predicted":
        chosen: Predicted = mapped(self, lambda tensor: tensor[rows])
        return chosen

    def one_each(self) -> "Predicted":
        """One position of each input. These rows are independent."""
        return self[positions.number_in_input(self.inputs) == 0]

    def watched(self, likelihood: Likelihood) -> tuple[Tensor, Counts]:
        """What the drift compares: each input's novelty, and the counts."""
        novelty = positions.mean_by_input(self.columns["novelty"], self.inputs)
        return novelty, Counts.of(likelihood, self.one_each().columns)


class Calibration(Record):
    """Each decision is there as far as the held-out rows allow it."""

    count: int  # Of the held-out inputs.
    drawing: tuple[str, int | None] | None  # It holds for this link and so many samples.
    coverage: Coverage | None
    p_values: PValues | None
    acceptance: Acceptance | None
    novelty_by_input: Tensor | None = None  # The drift needs these two.
    counts: Counts | None = None

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        found: Predicted,
        drawing: tuple[str, int | None],
        *,
        ignored: int,
        detects: bool,
    ) -> Self:
        """From held-out rows.

        Args:
            likelihood: The model's.
            found: Its prediction for them.
            drawing: The link and the samples of that prediction.
            ignored: The label of positions that count only for the drift.
            detects: Whether the model's novelty is sure to be high far from the data.
        """
        if found.targets is None and not detects:
            raise ValueError("A base method alone has no p-values, so calibrate() needs targets.")
        by_input, counts = found.watched(likelihood)
        classes = None
        if isinstance(likelihood, Classes) and found.targets is not None:
            found = found[found.targets != ignored]
            classes = found.targets
        columns, targets, inputs = found.columns, found.targets, found.inputs
        count = len(inputs.unique())
        coverage = acceptance = None
        if targets is not None:
            scores, labels, rows = likelihood.nonconformity(columns, targets)
            coverage = Coverage.of(scores, labels, inputs[rows], count) if len(rows) else None
        if targets is not None and detects and "probs" in columns:
            acceptance = _acceptance(likelihood, found.one_each())
        if not detects or count < FEWEST_ROWS:
            return cls(count, drawing, coverage, None, acceptance)
        p_values = PValues.of(columns, classes, inputs)
        return cls(count, drawing, coverage, p_values, acceptance, by_input.sort().values, counts)


def _acceptance(likelihood: Likelihood, found: Predicted) -> Acceptance:
    """The strangest rows set the limit beyond which `p_value` is 0.01 or less."""
    decided, novelty = likelihood.decided(found.columns), found.columns["novelty"]
    assert found.targets is not None
    wrong = (decided["labels"] != found.targets).reshape(len(novelty), -1).any(dim=1)
    others, strangest = novelty.argsort().tensor_split([-max(1, (len(novelty) + 1) // 100)])
    return Acceptance.of(decided["confidence"][others], wrong[others], novelty[strangest[0]].item())


def coverage_in(calibration: Calibration | str, what: str) -> Coverage:
    """If there is none, the error says how to get `what`. A text says why it is not calibrated."""
    if isinstance(calibration, str):
        raise RuntimeError(f"There are no {what}: {calibration}.")
    if calibration.coverage is None:
        raise RuntimeError(f"{what.capitalize()} need targets: calibrate on rows that have them.")
    return calibration.coverage
