"""How large a regression's errors on new rows will be, judged from its training rows alone.

A network can learn its training rows by heart, so its errors there prove nothing. A kernel
regression on the same inputs can be tested without each row in turn, which shows how much of a
target is really predictable.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rgpr.intake.data.inputs import Inputs, named
from rgpr.precision import eigen
from rgpr.sums import wild
from rgpr.sums.moments import ColumnUnits

_ROWS, _COLUMNS, _BINS = 512, 1024, 256
_WIDTHS = (0.1, 0.5, 3.0)  # Of the RBF kernel, times the median squared distance.
_RIDGES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)


class ExampleSample:
    """A random sample of the training examples, each as one row of numbers."""

    def __init__(self) -> None:
        self._random = np.random.RandomState(0)
        self._widths: dict[str, int] = {}
        self._kept: list[Tensor] = []  # A random key, the inputs and the targets, side by side.
        self._rows = 0

    def add(self, x: Inputs, y: Tensor) -> None:
        """Take in one batch, unless it has other inputs than the first."""
        keys = torch.from_numpy(self._random.random_sample((len(y), 1)))
        inputs = [self._numbers(name, tensor.cpu()) for name, tensor in named(x).items()]
        rows = torch.cat([keys, *inputs, y], dim=1)
        if all(kept.shape[1] == rows.shape[1] for kept in self._kept):
            rows = torch.cat([*self._kept, rows])
            self._kept = [rows[rows[:, 0].argsort()[:_ROWS]]]
            self._rows += len(y)

    def noise(self, training_error: Tensor, parameters: int) -> Tensor:
        """The error to expect on new rows, (outputs,).

        Fitting lowers the squared training error below the true noise by as much as it raises the
        error on new rows above it (Efron, 2004). And p parameters can shrink the error on n rows
        only by the factor 1 − p/n, which settles the matter for a small network on many rows.
        """
        examples = self._kept[0][:, 1:].unique(dim=0)
        if len(examples) < 3:
            return training_error
        inputs, targets = wild.clipped(examples).tensor_split([-len(training_error)], dim=1)
        true = _leave_one_out(inputs, targets).maximum(training_error.square())
        expected = (2 * true - training_error.square()).sqrt()
        if parameters >= self._rows:
            return expected
        return expected.minimum(training_error / (1 - parameters / self._rows))

    def _numbers(self, name: str, values: Tensor) -> Tensor:
        """Quantities are averaged down to a fixed width. Ids have no size, and are counted."""
        values = values.reshape(len(values), -1)
        if not values.is_floating_point():
            counts = torch.zeros(len(values), _BINS, dtype=torch.float64)
            return counts.scatter_add_(1, values.long() % _BINS, torch.ones_like(values).double())
        width = self._widths.setdefault(name, min(values.shape[1], _COLUMNS))
        return functional.adaptive_avg_pool1d(values.double().nan_to_num(0, 0, 0), width)


def _leave_one_out(inputs: Tensor, targets: Tensor) -> Tensor:
    """Each output's least mean squared error over some kernels, for rows that are left out."""
    inputs = inputs / ColumnUnits().add(inputs).units
    squares = torch.cdist(inputs, inputs).square()
    errors = []
    for width in _WIDTHS:
        values, vectors = eigen((-squares / (width * squares.median().item() or 1.0)).exp())
        for ridge in _RIDGES:
            scaled = vectors / (values + ridge)  # Times the vectors' transpose, it is (K + rI)⁻¹.
            left_out = scaled @ (vectors.T @ targets) / (scaled * vectors).sum(dim=1, keepdim=True)
            errors.append(left_out.square().mean(dim=0))
    return torch.stack(errors).amin(dim=0)
