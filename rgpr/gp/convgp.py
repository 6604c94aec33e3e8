"""The convolutional GP (van der Wilk et al., 2017)."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr._core.arguments import count
from rgpr._core.precision import pieces
from rgpr._passes.data.nested import Inputs
from rgpr.gp.inducing import groups
from rgpr.gp.layer import GPLayer, rbf
from rgpr.gp.svgp import SVGP
from rgpr.gp.variational import Marginals, spread

_PAIRS_AT_ONCE = 2**22  # of patches


class ConvGP(SVGP):
    """f(x) = Σₚ wₚ·g(xₚ): a weighted sum of one RBF GP g over an image's patches, per output.

    There is no network, so RGPR can tap only the input. Each inducing point starts as the mean of
    some similar patches of training images.

    Args:
        likelihood: "classification" or "regression".
        inducing_points: How many patches.
        patch: Their height and width.
        stride: The distance between neighbouring patches. The cost falls with its fourth power.

    Examples:
        >>> images, labels = torch.rand(40, 1, 8, 8), torch.arange(40) % 2
        >>> base = rgpr.gp.ConvGP(inducing_points=10, patch=3).fit((images, labels), epochs=1)
        >>> base.predict(images).probs.shape
        torch.Size([40, 2])
    """

    _ARGUMENTS = (*SVGP._ARGUMENTS, "patch", "stride")

    def __init__(
        self,
        likelihood: str = "classification",
        *,
        inducing_points: int = 100,
        patch: int = 5,
        stride: int = 1,
    ) -> None:
        super().__init__(likelihood, inducing_points=inducing_points)
        self.patch, self.stride = count("patch", patch), count("stride", stride)

    def _patches(self, x: Tensor) -> Tensor:
        """(n, patches, values)."""
        if x.ndim != 4 or min(x.shape[2:]) < self.patch:
            raise ValueError(
                f"ConvGP takes images (rows, channels, height, width) no smaller than "
                f"patch={self.patch}, not shape {tuple(x.shape)}. For tables use SVGP."
            )
        return functional.unfold(x, self.patch, stride=self.stride).mT

    def _lay_out(self, points: list[Tensor], y: Tensor) -> dict[str, Tensor]:
        (x,) = points
        scale = spread(x.flatten())
        patches = self._patches(x[: max(self.inducing_points, 100)].double() / scale)
        distinct = patches.flatten(0, 1).unique(dim=0)  # or most would be blank
        drawn = distinct[torch.randperm(len(distinct))[: 20 * self.inducing_points]]
        return self._target_scales(y) | {
            "scale": scale,
            "inducing": drawn[groups(drawn, self.inducing_points)].mean(dim=1),
            "weights": torch.ones_like(patches[0, :, 0]),
        }

    def _build(self) -> nn.ModuleDict:
        inducing, size = self._layout["inducing"], len(self._layout["spread"])
        gp = GPLayer(rbf(inducing), inducing, size, movable=True)
        gp.posterior.chol_variational_covar.mul_(0.1)
        return nn.ModuleDict({"gp": gp, "sum": nn.ParameterList([self._layout["weights"].clone()])})

    def _learnt(self) -> dict[str, Tensor]:
        return {"weights": next(self._parts["sum"].parameters())}

    def _marginals(self, x: Inputs) -> Marginals:
        (images,), gp = self._points(x), self._latent
        scale, offset, size, weights = self._values(images, "scale", "offset", "spread", "weights")
        patches, w = self._patches(images / scale), weights / len(weights) ** 0.5
        cross, prior = [], []
        for part in pieces(patches, _PAIRS_AT_ONCE // len(w) ** 2):
            cross.append(w @ gp.cross(part.flatten(0, 1)).unflatten(0, part.shape[:2]))
            prior.append(gp.gram(part) @ w @ w)
        mean, variance = gp.conditional(torch.cat(cross), torch.cat(prior))
        return Marginals(offset + size * mean, size.square() * variance)
