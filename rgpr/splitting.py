"""The data of `rgpr.fit`: which rows fit the statistics, which are held out, and the classes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from rgpr._passes.data import batches, nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen, not_held_out
from rgpr._passes.network.tracing import Trace
from rgpr.decisions import conformal
from rgpr.posteriors.base import BaseMethod

Examples = Iterator[tuple[Inputs, Tensor]]
FEWEST_ROWS = conformal.FEWEST_ROWS + 5  # held out: to calibrate, and to tune
_HELD, _OF = 3, 8  # without training data, so many of each so many rows are held out


class Splits:
    """Starts to read both sets, so that a mistake in either shows before the long pass.

    Attributes:
        first: A batch of inputs.
        labelled: Whether the rows that fit the statistics have targets.
        tunable: Whether the held-out rows have.
    """

    def __init__(
        self,
        base: BaseMethod,
        train: batches.Data | None,
        validation: batches.Data | None,
        classes: Sequence[str] | None,
    ) -> None:
        if validation is None:
            raise ValueError(
                "rgpr.fit needs rows that the network was not trained on, or every level would be "
                "wrong. Pass them too, as in rgpr.fit(network, train, validation). If these rows "
                "are such, call rgpr.fit(network, validation=data)."
            )
        if validation is train:  # which random crops could disguise later
            raise not_held_out(1.0)
        reader, self._shared = base._reader, train is None

        def inspect(traced: Trace) -> None:
            base._inspect(traced)
            reader.schema.classes = _names(base, validation if train is None else train, classes)

        reader = reader._replace(inspect=inspect)
        self._validation = reader.examples(validation, optional=True)
        self._train = self._validation if train is None else reader.examples(train, optional=True)
        head = [] if train is None else [next(self._train)]
        fewest = FEWEST_ROWS * _OF // _HELD if train is None else FEWEST_ROWS
        start = nested.first_rows(self._validation, fewest)
        require_enough(sum(len(y) for _, y in start), fewest)
        self.first, y = (head or start)[0]
        self.labelled, self.tunable = (batches.given(each) is not None for each in (y, start[0][1]))
        self._train, self._validation = chain(head, self._train), chain(start, self._validation)

    def training(self, hold_out: Callable[[Inputs, Tensor], None], seed: int) -> Examples:
        """The rows that fit the statistics. If there is one set, its others go to `hold_out`.

        They are drawn within each few rows, so the data need to be read only once, in any order.
        """
        if not self._shared:
            yield from self._train
            return
        generator, drawn = torch.Generator().manual_seed(seed), torch.empty(0, dtype=torch.bool)
        for x, y in self._validation:
            while len(drawn) < len(y):
                drawn = torch.cat([drawn, torch.randperm(_OF, generator=generator) < _HELD])
            held, drawn = drawn.tensor_split([len(y)])
            if held.any():
                hold_out(x[held], y[held])
            if not held.all():
                yield x[~held], y[~held]

    def held_out(self, training: Seen) -> Examples:
        """The validation rows that are left, which must not be among the training rows."""
        return training.new(self._validation)


def require_enough(rows: int, fewest: int) -> None:
    """Refuse too few validation rows."""
    if rows < fewest:
        raise ValueError(
            f"rgpr.fit needs at least {fewest} validation rows, and got {rows}. With fewer, no "
            "input could be rejected at 5 %. A few hundred are better."
        )


def _names(base: BaseMethod, data: batches.Data, given: Sequence[str] | None) -> list[str] | None:
    """Those that are given, or the first at hand that has one for each of the network's classes."""
    family, outputs = base._family, base._schema.outputs or 0
    size = max(outputs, 1 + family.HAS_CLASSES) if family.HAS_LOGITS else 0
    if given is not None:
        if isinstance(given, str) or not len(given) == len(set(given)) == size:
            raise ValueError(
                f"classes needs {size} distinct names, one for each class: got {given}."
            )
        return list(map(str, given))
    by_number = getattr(getattr(base.network, "config", None), "id2label", None) or {}
    own = [str(by_number[key]) for key in sorted(by_number, key=int)]
    return next(
        (names for names in (batches.class_names(data), own) if names and len(names) == size), None
    )
