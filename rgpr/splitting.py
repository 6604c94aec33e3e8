"""The data of `rgpr.fit`: which rows fit the statistics, which are held out, and the classes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from rgpr._core import dealing
from rgpr._passes.data import batches, classes, loaders, nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen, not_held_out
from rgpr._passes.network.tracing import Trace
from rgpr._passes.record import Pass
from rgpr._passes.screening import Batch, screened
from rgpr._passes.taps.reading import TapReader
from rgpr.decisions import conformal
from rgpr.posteriors.base import BaseMethod

Examples = Iterator[tuple[Inputs, Tensor]]
FEWEST_ROWS = conformal.FEWEST_ROWS + 5  # held out: to calibrate, and to tune
_HELD_OUT = 3 / 8  # of the validation rows, if there are no training rows


class Sources:
    """Starts to read both sets, so that a mistake in either shows before the long pass.

    Attributes:
        train: Its examples, or None.
        validation: Its examples.
        held_share: The share of the validation rows that tune and calibrate.
        first: A batch of inputs.
        labelled: Whether the rows that fit the statistics have targets.
        tunable: Whether the held-out rows have.
    """

    def __init__(
        self,
        base: BaseMethod,
        train: batches.Data | None,
        validation: batches.Data | None,
        names: Sequence[str] | None,
    ) -> None:
        if validation is None:
            raise ValueError(
                "rgpr.fit needs rows that the network was not trained on, or every level would be "
                "wrong. Pass them too, as in rgpr.fit(network, train, validation). If these rows "
                "are such, call rgpr.fit(network, validation=data)."
            )
        if validation is train:  # which random crops could disguise later
            raise not_held_out(1.0)

        def inspect(traced: Trace) -> None:
            base._inspect(traced)
            reader.schema.classes = _class_names(base, names, train, validation)

        reader = base._reader._replace(inspect=inspect)
        self.train: Examples | None = None
        self.held_share = _HELD_OUT if train is None else 1.0
        head = []
        if train is not None:
            examples = reader.examples(train, optional=True)
            head = [next(examples)]
            self.train = chain(head, examples)
        examples = reader.examples(loaders.unshuffled(validation), optional=True)
        start = nested.first_rows(examples, _fewest(self.held_share))
        _require_enough(sum(len(y) for _, y in start), self.held_share, "")
        self.validation: Examples = chain(start, examples)
        self.first, y = (head or start)[0]
        self.labelled = batches.given(y) is not None
        self.tunable = batches.given(start[0][1]) is not None


class Validation:
    """Passes the validation rows through the network, and then deals them out.

    Args:
        examples: The rows.
        run: Gives the pass of one batch.
        reader: Of the taps.
        held_share: The share of the rows that tune and calibrate. The others stand in for the
            training rows.
        seed: Decides which rows do which.
    """

    def __init__(
        self,
        examples: Examples,
        run: Callable[[Inputs, Tensor], Pass],
        reader: TapReader,
        held_share: float,
        seed: int,
    ) -> None:
        self._passes: list[Pass] = []
        parts, rows = list[Batch](), 0
        for x, y in examples:
            seen = run(x, y)
            self._passes.append(replace(seen, owners=seen.known_owners + rows))
            # The inputs are not kept, so their numbers stand for them.
            labels = y.clone() if y.ndim == 1 else torch.zeros(len(y), dtype=torch.long)
            numbers = torch.arange(rows, rows + len(y))
            parts.append(Batch.at_taps(x, labels, reader)._replace(x=numbers))
            rows += len(y)
        self._rows = Batch(*map(torch.cat, zip(*parts, strict=True)))
        generator = torch.Generator().manual_seed(seed)
        self._ranks = dealing.ranks(self._rows.keys, self._rows.y, generator)
        distinct = int(self._ranks.max()) + 1
        _require_enough(distinct, held_share, "distinct ")
        self._held = round(held_share * distinct)

    def training(self, seen: Seen) -> Iterator[Pass]:
        """The passes of the rows that stand in for the training rows, which are noted in `seen`."""
        kept = torch.zeros_like(self._ranks, dtype=torch.bool)
        for batch in screened([self._rows.rows(self._ranks >= self._held)], seen):
            kept[batch.x] = True  # type: ignore[index]
        return self._of(kept)

    def halves(self) -> tuple[Pass, Pass]:
        """The rows that tune, and those that calibrate. Of few, the second get more than half."""
        calibrates = self._ranks < max(self._held // 2, conformal.FEWEST_ROWS)
        tunes = (self._ranks < self._held) & ~calibrates
        halves = Pass.joined(self._of(tunes)), Pass.joined(self._of(calibrates))
        self._passes = []  # so that no row is held twice
        return halves

    def _of(self, inputs: Tensor) -> Iterator[Pass]:
        for seen in self._passes:
            rows = inputs[seen.known_owners].nonzero()[:, 0]
            if len(rows):
                yield seen[rows]


def _fewest(held_share: float) -> int:
    return round(FEWEST_ROWS / held_share)


def _require_enough(rows: int, held_share: float, kind: str) -> None:
    if rows < _fewest(held_share):
        raise ValueError(
            f"rgpr.fit needs at least {_fewest(held_share)} {kind}validation rows, and got {rows}. "
            "With fewer, no input could be rejected at 5 %. A few hundred are better."
        )


def _class_names(
    base: BaseMethod, given: Sequence[str] | None, *data: batches.Data
) -> list[str] | None:
    size = base._schema.class_count
    if given is None:
        return classes.of_logits(base.network, size, *map(classes.of_data, data))
    if isinstance(given, str) or not len(given) == len(set(given)) == size:
        raise ValueError(f"classes needs {size} distinct names, one for each class: got {given}.")
    return list(map(str, given))
