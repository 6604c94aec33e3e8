"""The data of `rgpr.fit`: which rows fit the statistics, which tune, and which calibrate."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from rgpr.decisions import p_values
from rgpr.extension import dealing
from rgpr.extension.damage import Originals
from rgpr.intake.data import loaders, names
from rgpr.intake.data.batches import Data, peeked
from rgpr.intake.data.inputs import Inputs, Rows
from rgpr.intake.data.repeats import TrainingRows, not_held_out
from rgpr.intake.network.hooks import Site
from rgpr.intake.passes import Keeper, Pass
from rgpr.intake.screening import Candidates, screened
from rgpr.precision import surely_finite
from rgpr.predictor import Predictor
from rgpr.records import joined, mapped

_FEWEST = p_values.FEWEST_ROWS + 5  # So many rows are held out at least, to calibrate and to tune.
_HELD_OUT = 3 / 8  # This share of the validation rows is, if there are no training rows.


class Sources:
    """Starts to read both sets, so that a mistake in either shows before the long pass.

    Attributes:
        first: A batch of inputs.
        labelled: Whether the rows that fit the statistics have targets.
        tunable: Whether the held-out rows have.
        rows: The training rows, once they have passed.
    """

    def __init__(self, plain: Predictor, train: Data, validation: Data, seed: int) -> None:
        if validation is None:
            raise ValueError(
                "rgpr.fit needs rows that the network was not trained on, or every level would be "
                "wrong. Pass them too, as in rgpr.fit(network, train, validation). If these rows "
                "are such, call rgpr.fit(network, validation=data)."
            )
        if validation is train:  # Random crops could disguise that later.
            raise not_held_out(1.0)
        self._plain, self._seed, self.rows = plain, seed, TrainingRows()
        self._random = torch.Generator().manual_seed(seed)
        self._held_share = _HELD_OUT if train is None else 1.0
        self._train = first = None
        if train is not None:
            listed = [names.of_data(validation)]
            examples = plain.reader.rows(train, "Fitting", batch_size=None, other_names=listed)
            first, self._train = peeked(examples)
        examples = plain.reader.rows(loaders.unshuffled(validation), "Fitting", batch_size=None)
        start: list[Rows] = []
        for x, y in examples:  # They are copied, since a generator may fill the same tensors again.
            start.append((mapped(x, Tensor.clone), mapped(y, Tensor.clone)))
            if sum(len(x) for x, _ in start) >= _FEWEST / self._held_share:
                break
        self._require_enough(sum(len(x) for x, _ in start), "validation rows")
        self._validation = chain(start, examples)
        self.first, y = first or start[0]
        self.labelled, self.tunable = y is not None, start[0][1] is not None

    def training(self, keeper: Keeper, head: Site | None, originals: Originals) -> Iterator[Pass]:
        """The passes that fit the statistics. `originals` is to get some of the tuning rows."""
        self._keeper, self._head, self._originals = keeper, head, originals
        if self._train is None:
            self._deal(self._validation)
            kept = torch.zeros_like(self._ranks, dtype=torch.bool)
            for batch in screened(self._candidates.chosen(self._ranks >= self._held), self.rows):
                kept[batch.x] = True  # type: ignore[index]
            yield from map(self.counted, self._passes_of(kept))
            return
        candidates = (Candidates.at_taps(x, y, keeper.plan) for x, y in self._train)
        for batch in screened(candidates, self.rows):
            yield self._run(batch.x, batch.y, held_out=False)

    def held_out(self) -> tuple[Pass, Pass]:
        """The rows that tune, and those that calibrate. Of few, the second get more than half."""
        if self._train is not None:
            self._deal(self.rows.require_new(self._validation))
        calibrates = self._ranks < max(self._held // 2, p_values.FEWEST_ROWS)
        tunes = (self._ranks < self._held) & ~calibrates
        self._originals.only(tunes)
        halves = joined(list(self._passes_of(tunes))), joined(list(self._passes_of(calibrates)))
        self._passes.clear()  # So no row is held twice.
        both = joined(
            [Pass(half.outputs, targets=half.targets, inputs=half.inputs) for half in halves]
        )
        self._plain.check_labels(both.outputs, both.targets, both.inputs)
        return self.counted(halves[0]), halves[1]

    def counted(self, seen: Pass) -> Pass:
        """Without the positions whose label is to be ignored, which count only for the drift."""
        schema = self._plain.reader.schema
        if schema.class_axis is None or seen.targets is None:
            return seen
        return seen[seen.targets != schema.ignore_index]

    def _run(self, x: Inputs, y: Tensor | None, *, held_out: bool) -> Pass:
        """One pass of the network. A held-out one is made again in float64 if it overflows."""
        plain = self._plain
        seen = plain.batch(x).run(self._keeper, self._head)
        plain.reader.finite(seen.outputs)
        if held_out and not surely_finite(torch.stack([tap.sum() for tap in seen.taps.values()])):
            seen = plain.batch(x, plain.reader.place().widened()).run(self._keeper, self._head)
        padding = self._keeper.plan.padding
        rows, inputs, targets = plain.drawn(x, y, seen.grid, padding, self._random, held_out)
        return replace(seen[rows], targets=targets, inputs=inputs)

    def _deal(self, examples: Iterator[Rows]) -> None:
        """Pass the validation rows through the network, and give each its rank."""
        self._passes: list[Pass] = []
        candidates, done = [], 0
        for x, y in self._originals.observing(examples):
            seen = mapped(self._run(x, y, held_out=True), Tensor.clone)
            self._passes.append(replace(seen, inputs=seen.inputs + done))
            labels = y.clone() if y is not None and y.ndim == 1 else None
            numbers = torch.arange(done, done + len(x))  # They stand for the inputs from now on.
            candidates.append(replace(Candidates.at_taps(x, labels, self._keeper.plan), x=numbers))
            done += len(x)
        self._candidates = rows = joined(candidates)
        self._ranks = dealing.ranks(rows.keys, rows.y, torch.Generator().manual_seed(self._seed))
        distinct = int(self._ranks.max()) + 1
        self._require_enough(distinct, "distinct validation rows")
        self._held = round(self._held_share * distinct)

    def _passes_of(self, inputs: Tensor) -> Iterator[Pass]:
        for seen in self._passes:
            rows = inputs[seen.inputs].nonzero()[:, 0]
            if len(rows):
                yield seen[rows]

    def _require_enough(self, rows: int, kind: str) -> None:
        fewest = round(_FEWEST / self._held_share)
        if rows < fewest:
            raise ValueError(
                f"rgpr.fit needs at least {fewest} {kind}, and got {rows}. With fewer, no input "
                "could be rejected at 5 %. A few hundred are better."
            )
