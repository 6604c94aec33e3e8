"""What one run of a network shows of one batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

_BLOCK, _NUMBERS = 1024, 2**21  # the rows of a block, and its outputs in all


@dataclass(frozen=True)
class Pass:
    """Plain tensors, with the rows first. It is all that a `Statistic` sees."""

    outputs: Tensor  # (n, outputs)
    features: Tensor | None = None  # (n, d): what the last linear layer reads
    taps: dict[str, Tensor] = field(default_factory=dict)  # what is kept of each, such as a summary
    predicted: Tensor | None = None  # (n,): each row's class, if there are classes
    targets: Tensor | None = None
    owners: Tensor | None = None  # (n,): the input that each row belongs to
    grid: tuple[int, ...] | None = None  # while the rows are all positions of a batch: their shape

    @property
    def known_targets(self) -> Tensor:
        """The targets of a pass that has them."""
        assert self.targets is not None
        return self.targets

    @property
    def known_owners(self) -> Tensor:
        """The inputs of a pass that has them."""
        assert self.owners is not None
        return self.owners

    def __getitem__(self, rows: Tensor | slice) -> Pass:
        """Some of the rows."""
        return _combined([self], lambda tensors: tensors[0][rows])

    def copied(self) -> Pass:
        """To keep. Features may be a view of all the tokens, which must not be kept alive."""
        return _combined([self], lambda tensors: tensors[0].clone())

    @staticmethod
    def joined(passes: Iterable[Pass]) -> Pass:
        """Those of successive batches, as one."""
        return _combined([*passes], torch.cat)

    @staticmethod
    def in_blocks(passes: Iterable[Pass]) -> Iterator[Pass]:
        """Successive passes, joined into blocks that are large enough for fast matrix products."""
        waiting, rows = list[Pass](), 0
        for seen in passes:
            waiting.append(seen.copied())
            rows += len(seen.outputs)
            if rows >= min(_BLOCK, _NUMBERS / seen.outputs.shape[1]):
                block, waiting, rows = Pass.joined(waiting), [], 0
                yield block
        if waiting:
            yield Pass.joined(waiting)


def _combined(passes: list[Pass], combine: Callable[[list[Tensor]], Tensor]) -> Pass:
    def of(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            return {name: of([each[name] for each in values]) for name in values[0]}
        return combine(values) if isinstance(values[0], Tensor) else None

    return Pass(**of([vars(each) for each in passes]))
