"""The mutual information between a row's target and the outputs: what more data could settle."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.outputs import Gaussian, Outputs, Samples

_KEPT = 32  # numbers for each output of a row, up to which its distribution is kept for later
_AT_ONCE = 2**14  # outputs


class Information(NamedTuple):
    """How to get it from a prediction's columns. It takes draws, so that waits until it is wanted.

    Attributes:
        form: What the column holds: the "samples", the "matrices" of covariance, the "variances"
            (along `basis`, if there is one), or else the "result" itself.
        basis: See `Gaussian`.
    """

    form: str
    basis: Tensor | None = None

    @classmethod
    def of(
        cls, family: Likelihood, outputs: Outputs, added: Tensor, noise: Tensor | None
    ) -> tuple[Information, Tensor]:
        """For one batch: the recipe, and its column (n, k)."""
        if isinstance(outputs, Samples):
            found, column = cls("samples"), outputs.values.transpose(0, 1).flatten(1)
        else:
            spread = outputs._covariance
            found = cls("matrices" if spread.ndim == 3 else "variances", outputs._basis)
            column = spread.flatten(1)
        large = column.shape[1] > _KEPT * outputs.mean.shape[1]
        if large and (noise is not None or family.HAS_LOGITS):
            return cls("result"), found.value(family, outputs.mean, column, added, noise)[:, None]
        return found, column

    def value(
        self, family: Likelihood, mean: Tensor, column: Tensor, added: Tensor, noise: Tensor | None
    ) -> Tensor:
        """In nats, (n,). `added` is the residual variance, (n, 1) or (n, outputs)."""
        if self.form == "result" or not len(mean):
            return column[:, 0]
        rows = max(1, _AT_ONCE // mean.shape[1])
        pieces = zip(*(each.split(rows) for each in (mean, column, added)), strict=True)
        return torch.cat([family.information(self._outputs(m, c), a, noise) for m, c, a in pieces])

    def _outputs(self, mean: Tensor, column: Tensor) -> Outputs:
        if self.form == "variances":
            return Gaussian(mean, column, basis=self.basis)
        values = column.unflatten(1, (-1, mean.shape[1]))
        return Samples(values.transpose(0, 1)) if self.form == "samples" else Gaussian(mean, values)
