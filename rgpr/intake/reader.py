"""The one way to read data: whatever the user passes becomes checked batches of tensors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from rgpr.intake.data import arrays, batches, loaders, names
from rgpr.intake.data.batches import BATCH_SIZE, Data
from rgpr.intake.data.binding import FORMS
from rgpr.intake.data.inputs import Example, Inputs, Rows, describe, replaced
from rgpr.intake.data.probe import FirstRows, probe_inputs
from rgpr.intake.gate import Gate
from rgpr.likelihoods import Classes, Labels
from rgpr.progress import counted
from rgpr.records import mapped


class Reader(Gate):
    """Reads data for a model's networks. Each `label` is that of a progress bar."""

    def examples(
        self,
        data: Data,
        label: str = "Fitting",
        batch_size: int = BATCH_SIZE,
        shuffle: torch.Generator | None = None,
    ) -> Iterator[Example]:
        """Inputs with targets. `shuffle` reorders tensors and Datasets, but no loader."""
        return self.rows(data, label, "required", batch_size, shuffle)  # type: ignore[return-value]

    def inputs(self, data: Data, label: str = "Fitting") -> Iterator[Inputs]:
        """The inputs alone."""
        return (x for x, _ in self.rows(data, label, "ignored"))

    def rows(
        self,
        data: Data,
        label: str,
        targets: str = "optional",
        batch_size: int | None = BATCH_SIZE,
        shuffle: torch.Generator | None = None,
        other_names: Sequence[list[str] | None] = (),
    ) -> Iterator[Rows]:
        """Batches whose `targets` are "required", "optional" or "ignored".

        Without a `batch_size`, arrays are cut into the pieces that suit the network best.
        """
        wanted = targets == "required" or (targets == "optional" and bool(self.likelihood.NAME))
        listed = names.of_data(data) if wanted and self.likelihood.class_count(1) else None
        paired = wanted and (targets == "required" or isinstance(data, tuple))
        source, _ = self._source(data, paired, batch_size, shuffle, label)
        first_rows, labelled = FirstRows(), set()
        done = kept = 0
        for batch in source:
            x, given = self.bind(batch, with_targets=wanted, learning=True)
            if given is None and targets == "required":
                raise ValueError(
                    f"The data have inputs but no targets. Pass {FORMS}; in a dict, call them "
                    "'labels'."
                )
            if not len(x):
                continue
            x, given = mapped(x, Tensor.detach), given if wanted else None
            _require_one_each(given, x)
            size = self.admit(x, batch_size, [listed, *other_names])
            y = None if given is None else self._targets(given, listed, done)
            labelled.add(y is not None)
            if len(labelled) > 1:
                raise ValueError("Only some batches have targets: give them to all, or to none.")
            for start, rows in _spans(len(x), size, shuffle if batch is data else None, label):
                piece = self.checked(x[rows], done + start)
                if self.schema.probe is None and self.networks:
                    self.note(probe=first_rows.probe(piece))
                piece, own = self._without_ignored(piece, None if y is None else y[rows])
                kept += len(piece)
                if len(piece):
                    yield piece, own
            done += len(x)
        if not done:
            raise batches.no_rows(data)
        if not kept:
            raise ValueError(f"Every label is {self.schema.ignore_index}: pass rows that count.")

    def to_predict(self, data: Data, batch_size: int | None) -> Iterator[tuple[Inputs, Any, int]]:
        """Every row in order. Empty data give one empty batch.

        With each batch come the index of any DataFrame, and about how many rows are left.
        """
        if isinstance(data, DataLoader):
            data = loaders.in_order(data)
        source, total = self._source(data, False, batch_size, None, "Predicting")
        done, last = 0, None
        for number, batch in enumerate(source):
            x, _ = self.bind(batch, with_targets=False, learning=False)
            index, left = arrays.index_of(batch), len(x) * max(total - number, 1)
            last = x, index, 0
            size = self.admit(x, batch_size) if len(x) else 1
            if 0 < len(x) <= size:
                yield self.checked(x, done), index, left
            else:
                for start, rows in _spans(len(x), size, None, "Predicting"):
                    own = None if index is None else index[rows]
                    yield self.checked(x[rows], done + start), own, left - start
            done += len(x)
        if last is None:
            raise batches.no_rows(data)
        if not done:
            yield last

    def stand_in(self, empty: Inputs) -> Inputs:
        """One row, from which a batch without rows can take the shapes of its results."""
        shapes, probe = self.schema.shapes, probe_inputs(self.schema)
        if probe is not None:
            return probe[:1]
        ones = replaced(empty, lambda name, t: t.new_ones(1, *shapes.get(name, t.shape[1:])))
        self.admit(ones, 1)
        return self.cast(ones)

    def _source(
        self,
        data: Data,
        paired: bool,
        size: int | None,
        shuffle: torch.Generator | None,
        label: str,
    ) -> tuple[Iterable[Any], int]:
        """The data's batches, and their number or 0."""
        if size is not None and (not isinstance(size, int) or size < 1):
            raise ValueError(f"batch_size must be a positive integer, not {size!r}")
        if batches.is_one_batch(data, self, with_targets=paired):
            return [data], 1
        return batches.batches_in(data, self, size or BATCH_SIZE, shuffle, label)

    def _targets(self, given: Any, listed: list[str] | None, offset: int) -> Tensor:
        """As the likelihood has them. Labels are numbered as the logits are."""
        likelihood, schema = self.likelihood, self.schema
        logits = names.Logits(schema.classes or [], likelihood.class_count(schema.outputs))
        if names.are_names(given):
            given = logits.for_names(given)
        elif isinstance(likelihood, Classes):
            given = logits.for_numbers(given, listed, schema.ignore_index)
        elif isinstance(likelihood, Labels):
            given = logits.for_columns(given, listed)
        y = self.tensor(given, "targets", learning=True).detach().cpu()
        arrays.require_finite(y, "targets", offset)
        if not isinstance(likelihood, Classes):
            return likelihood.targets(y, schema.outputs, offset)
        y = y if y.is_floating_point() else y.long()
        ignored = y == schema.ignore_index
        checked = y.masked_fill(ignored, 0) if ignored.any() else y
        if schema.class_axis is None:
            likelihood.targets(checked, schema.outputs, offset)
            return y.long().flatten()
        for ends in checked.reshape(len(y), -1).aminmax(dim=1):  # These speak for all positions.
            likelihood.targets(ends, schema.outputs, offset)
        return y.long()

    def _without_ignored(self, x: Inputs, y: Tensor | None) -> Rows:
        """Rows with the label to ignore are dropped. Positions keep it, until some are drawn."""
        if y is None or y.ndim > 1:
            return x, y
        counts = y != self.schema.ignore_index
        return (x, y) if counts.all() else (x[counts], y[counts])


def _require_one_each(targets: Any, x: Inputs) -> None:
    shape = (len(targets),) if isinstance(targets, list | tuple) else getattr(targets, "shape", ())
    if targets is not None and shape[:1] != (len(x),):
        raise ValueError(
            f"The batch has {describe(x)} and targets of shape {tuple(shape)}, but needs one "
            "target per row. Put single examples in a Dataset or a DataLoader."
        )


def _spans(
    rows: int, size: int, shuffle: torch.Generator | None, label: str
) -> Iterator[tuple[int, slice | Tensor]]:
    """The start and the rows of each piece of a batch."""
    order = None if shuffle is None else torch.randperm(rows, generator=shuffle)
    starts = range(0, rows, size)
    for start in counted(starts, len(starts), label):
        span = slice(start, start + size)
        yield start, span if order is None else order[span]
