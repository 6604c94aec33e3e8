"""Joining the columns of successive batches, without holding any row twice."""

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.likelihoods import Columns


class Collector:
    """Writes each batch into room that is made once. Batches of other shapes are kept apart."""

    def __init__(self) -> None:
        self._parts: list[Columns] = []
        self._filled = 0  # rows of the first part

    def add(self, columns: Columns, expected: int) -> None:
        """Take in one batch. From it on, at most so many rows are `expected`, if that is known."""
        rows = len(columns["mean"])
        if not self._parts and expected > rows:
            room = {name: c.new_empty(expected, *c.shape[1:]) for name, c in columns.items()}
            self._parts.append(room)
        if len(self._parts) == 1:
            span = slice(self._filled, self._filled + rows)
            if self._parts[0]["mean"][span].shape == columns["mean"].shape:
                for name, column in columns.items():
                    self._parts[0][name][span] = column
                self._filled += rows
                return
        self._filled += 0 if self._parts else rows
        self._parts.append(columns)

    def finished(self) -> Columns:
        """Where batches differ in their positions, zeros fill the ends."""
        first, *others = self._parts
        if self._filled < len(first["mean"]):
            first.update({name: column[: self._filled] for name, column in first.items()})
        if not others:
            return {name: column.contiguous() for name, column in first.items()}
        # Each piece is freed once it has been joined.
        return {name: _joined([part.pop(name) for part in self._parts]) for name in list(first)}


def _joined(pieces: list[Tensor]) -> Tensor:
    shapes = {piece.shape[1:] for piece in pieces}
    if len(shapes) > 1:
        largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        pieces = [_padded(piece, largest) for piece in pieces]
    return torch.cat(pieces)


def _padded(piece: Tensor, shape: list[int]) -> Tensor:
    lacking = [size - own for size, own in zip(shape, piece.shape[1:], strict=True)]
    return functional.pad(piece, [end for number in reversed(lacking) for end in (0, number)])
