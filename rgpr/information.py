"""The mutual information between a row's target and its outputs: what more data could settle."""

from typing import NamedTuple

import torch
from torch import Tensor

from rgpr.likelihoods import Likelihood
from rgpr.outputs import Gaussian, Outputs, Samples

_KEPT = 32  # Up to so many numbers for each output of a row are kept for later.
_AT_ONCE = 2**14  # outputs


class Information(NamedTuple):
    """How to get it from a column of a prediction. That takes draws, so it waits until wanted.

    Attributes:
        form: What the column holds: the "samples", the "matrices" of covariance, the "variances"
            (along `basis`, if there is one), or else the "result" itself.
        basis: See `Gaussian`.
        shares: Each output's share of the residual, if the outputs have units of their own.
    """

    form: str
    basis: Tensor | None = None
    shares: Tensor | None = None

    @classmethod
    def of(
        cls, likelihood: Likelihood, outputs: Outputs, added: Tensor, shares: Tensor | None
    ) -> tuple["Information", Tensor]:
        """For one batch: the recipe, and its column (n, k)."""
        if isinstance(outputs, Samples):
            recipe, column = cls("samples", None, shares), outputs.values.transpose(0, 1).flatten(1)
        else:
            form = "matrices" if outputs.covariance.ndim == 3 else "variances"
            recipe, column = cls(form, outputs.basis, shares), outputs.covariance.flatten(1)
        if column.shape[1] <= _KEPT * outputs.mean.shape[1]:
            return recipe, column
        try:
            return cls("result"), recipe.value(likelihood, outputs.mean, column, added)[:, None]
        except AttributeError:  # The likelihood has none, and will say so if it is asked.
            return recipe, column

    def value(self, likelihood: Likelihood, mean: Tensor, column: Tensor, added: Tensor) -> Tensor:
        """In nats, (n,). `added` is the residual variance, (n, 1)."""
        if self.form == "result" or not len(mean):
            return column[:, 0]
        added = added if self.shares is None else added * self.shares
        size = max(1, _AT_ONCE // mean.shape[1])
        found = []
        for start in range(0, len(mean), size):
            rows = slice(start, start + size)
            outputs = self._outputs(mean[rows], column[rows])
            found.append(likelihood.information(outputs, added[rows]))
        return torch.cat(found)

    def _outputs(self, mean: Tensor, column: Tensor) -> Outputs:
        if self.form == "variances":
            return Gaussian(mean, column, basis=self.basis)
        values = column.unflatten(1, (-1, mean.shape[1]))
        return Samples(values.transpose(0, 1)) if self.form == "samples" else Gaussian(mean, values)
