"""The covariance of the outputs under a Gaussian over the last layer's weights (eq. 1)."""

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.formula import Spread
from rgpr.outputs import Gaussian
from rgpr.precision import Place

_AT_ONCE = 2**22  # elements in a temporary


class FactoredSpread(Spread):
    """Every variance is linear in the squares of the features, once they are rotated."""

    rotation: Tensor | None  # (features, k)
    slopes: Tensor  # (k, variances), with one more row if the layer has a bias.
    # If the outputs are correlated, the variances are those of `Summarised`, and this is their
    # basis. It stands in a tuple, so that it stays on the CPU, where all draws are made.
    correlated: tuple[Tensor, ...] = ()

    def squares(self, features: Tensor) -> Tensor:
        rotated = features if self.rotation is None else features @ self.rotation
        return rotated * rotated

    def around(self, mean: Tensor, features: Tensor) -> Gaussian:
        return self.from_squares(mean, self.squares(features))

    def from_squares(self, mean: Tensor, squares: Tensor) -> Gaussian:
        if self.slopes.shape[0] == squares.shape[1]:
            variances = squares @ self.slopes
        else:
            variances = torch.addmm(self.slopes[-1], squares, self.slopes[:-1])
        if self.correlated:
            return Summarised(mean, variances, self.correlated[0])
        return Gaussian(mean, variances)


class Summarised(Gaussian):
    """A Gaussian with a basis, whose variances are at hand.

    Args:
        mean: (n, outputs).
        variances: Side by side, each (n, outputs): those of the outputs, the same as the probit
            link sees them, and those along the basis.
        basis: See `Gaussian`.
    """

    def __init__(self, mean: Tensor, variances: Tensor, basis: Tensor) -> None:
        self.mean, self.basis, self._variances = mean, basis, variances
        self._variance, self._centred, self.covariance = torch.split(variances, mean.shape[1], 1)

    @property
    def variance(self) -> Tensor:
        return self._variance

    def converted(self, place: Place) -> Gaussian:
        assert self.basis is not None
        return Summarised(place(self.mean), place(self._variances), self.basis)

    def for_probit(self) -> tuple[Tensor, Tensor]:
        return self.mean, self._centred


class FullSpread(Spread):
    """The covariance is RRᵀ, with R the features' projection on a root of the weights'."""

    root: Tensor  # (features, outputs · eigenvectors)

    def around(self, mean: Tensor, features: Tensor) -> Gaussian:
        size, width = self.root.shape
        features = functional.pad(features, (0, size - features.shape[1]), value=1.0)
        whole = torch.compiler.is_compiling()  # The number of rows is a symbol then.
        covariances = []
        for rows in [features] if whole else features.split(max(1, _AT_ONCE // width)):
            root = (rows @ self.root).unflatten(1, (mean.shape[1], -1))
            covariances.append(root @ root.mT)
        return Gaussian(mean, torch.cat(covariances))
