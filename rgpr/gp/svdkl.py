"""Stochastic variational deep kernel learning (Wilson et al., 2016)."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from rgpr._core.arguments import count
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.frozen import trainable_copy
from rgpr.gp.deep_kernel import DeepKernelMethod
from rgpr.gp.layer import GPLayer
from rgpr.gp.variational import Marginals, spread

_MARGIN = 1.25  # the grid's half-width, in half-ranges of a feature on the training data


class SVDKL(DeepKernelMethod):
    """One 1-D RBF GP per feature of the last layer, on a grid, and a linear mix of these GPs.

    `fit` trains a copy of the network with the GPs, at 1/200 of their learning rate. Each GP
    starts as the identity and the mix as the last layer, so training starts from the network's own
    predictions. Features beyond the grid are clamped to it; RGPR taps them before that.

    Args:
        network: A trained network whose last layer is an `nn.Linear`.
        likelihood: "classification" or "regression".
        grid_size: Inducing points per feature.

    Examples:
        >>> base = rgpr.gp.SVDKL(network, grid_size=16).fit(train, epochs=3)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    _ARGUMENTS = ("likelihood", "grid_size")

    def __init__(
        self, network: nn.Module, likelihood: str = "classification", *, grid_size: int = 64
    ) -> None:
        super().__init__(network, likelihood)
        self.grid_size = count("grid_size", grid_size, minimum=4)

    def _lay_out(self, points: list[Tensor], y: Tensor) -> dict[str, Tensor]:
        features, outputs = points
        ones = torch.ones_like(outputs[0])
        low, high = features.aminmax(dim=0)
        radius = (high - low) / 2
        return {
            "centre": (high + low) / 2,
            "radius": radius.clamp(min=0.1 * radius.mean().item() or 1.0),
            "spread": spread(y - outputs) if y.is_floating_point() else ones,
            "units": spread(y) if y.is_floating_point() else ones,  # in which the mix is learnt
        }

    def _build(self) -> nn.ModuleDict:
        centre, radius = self._layout["centre"], self._layout["radius"]
        grid = torch.linspace(-_MARGIN, _MARGIN, self.grid_size, dtype=torch.float64)[:, None]
        gp = GPLayer(gpytorch.kernels.RBFKernel(), grid, len(centre), movable=False)
        gp.start_at(grid)

        head: Any = self.network.get_submodule(self._head.module)
        weight = head.weight.cpu().double()
        mixing = nn.Linear(len(centre), len(weight), dtype=torch.float64)
        bias, units = 0 if head.bias is None else head.bias.cpu(), self._layout["units"]
        mixing.weight.copy_(weight * radius / units[:, None])
        mixing.bias.copy_((weight @ centre + bias) / units)
        return nn.ModuleDict({"backbone": trainable_copy(self.network), "gp": gp, "mixing": mixing})

    def _learnt(self) -> dict[str, Tensor]:
        mixing: Any = self._parts["mixing"]
        units = self._layout["units"].to(mixing.bias)
        return {"weight": units[:, None] * mixing.weight, "bias": units * mixing.bias}

    def _marginals(self, x: Inputs) -> Marginals:
        features, gp = self._features(x), self._latent
        centre, radius, weight, bias = self._values(features, "centre", "radius", "weight", "bias")
        positions = ((features - centre) / radius).clamp(-_MARGIN, _MARGIN).T
        cross = gp.cross(positions.reshape(-1, 1)).unflatten(0, positions.shape)
        mean, variance = gp.conditional(cross, gp.prior_variance(features))
        return Marginals(mean @ weight.T + bias, variance, weight)
