"""Stochastic variational deep kernel learning (Wilson et al., 2016)."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from rgpr.arguments import count
from rgpr.gp.variational import GPLayer, Marginals, VariationalMethod, spread
from rgpr.network import trainable_copy
from rgpr.tracing import Trace, features_and_outputs

_MARGIN = 1.25  # the grid's half-width, in half-ranges of a feature on the training data


class SVDKL(VariationalMethod):
    """One 1-D RBF GP per feature of the last layer, on a grid, and a linear mix of these GPs.

    `fit` trains a copy of the network with the GPs, at 1/200 of their learning rate. Each GP
    starts as the identity and the mix as the last layer, so training starts from the network's own
    predictions. Features beyond the grid are clamped to it; RGPR taps them before that.

    Args:
        network: A trained network whose last layer is an `nn.Linear`.
        likelihood: "classification" or "regression".
        grid_size: Inducing points per feature.
    """

    _STEPS = 300
    _REMEDY = "its training went astray. Lower lr, or train for more epochs"
    _ARGUMENTS = ("likelihood", "grid_size")
    _STATE = (*VariationalMethod._STATE, "_head")

    def __init__(
        self, network: nn.Module, likelihood: str = "classification", *, grid_size: int = 64
    ) -> None:
        super().__init__(network, likelihood)
        self.grid_size = count("grid_size", grid_size, minimum=4)

    @property
    def mean_network(self) -> nn.Module:
        """The trained copy of the network. Its last layer still runs, but is ignored."""
        return self._parts["backbone"]

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        self._head = traced.head(type(self).__name__).module

    def _lay_out(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        parts = [features_and_outputs(self.network, self._head, rows) for rows in x.split(128)]
        features, outputs = (
            self._finite(torch.cat(p)).cpu().double() for p in zip(*parts, strict=True)
        )
        low, high = features.aminmax(dim=0)
        radius = (high - low) / 2
        return {
            "centre": (high + low) / 2,
            "radius": radius.clamp(min=0.1 * radius.mean().item() or 1.0),
            "spread": spread(y - outputs) if y.is_floating_point() else torch.ones_like(outputs[0]),
        }

    def _build(self) -> nn.ModuleDict:
        centre, radius = self._layout["centre"], self._layout["radius"]
        grid = torch.linspace(-_MARGIN, _MARGIN, self.grid_size, dtype=torch.float64)[:, None]
        gp = GPLayer(gpytorch.kernels.RBFKernel(), grid, len(centre), movable=False)
        jitter = gp.variational_strategy.jitter_val * torch.eye(len(grid))
        root = torch.linalg.cholesky(gp.kernel(grid).to_dense() + jitter)
        gp.posterior.variational_mean.copy_(
            torch.linalg.solve_triangular(root, grid, upper=False).T
        )
        gp.posterior.chol_variational_covar.mul_(0.1)

        head: Any = self.network.get_submodule(self._head)
        weight = head.weight.cpu().double()
        mixing = nn.Linear(len(centre), len(weight), dtype=torch.float64)
        mixing.weight.copy_(weight * radius)
        mixing.bias.copy_(weight @ centre + (0 if head.bias is None else head.bias.cpu()))
        return nn.ModuleDict({"backbone": trainable_copy(self.network), "gp": gp, "mixing": mixing})

    def _rates(self, lr: float) -> list[dict[str, Any]]:
        rates = {"backbone": lr / 200, "gp": lr, "mixing": lr / 10}
        return [{"params": self._parts[name].parameters(), "lr": rates[name]} for name in rates]

    def _marginals(self, x: Tensor) -> Marginals:
        features = self._exact(features_and_outputs(self.mean_network, self._head, x)[0])
        centre, radius = self._exact(self._layout["centre"]), self._exact(self._layout["radius"])
        positions = ((features - centre) / radius).clamp(-_MARGIN, _MARGIN)
        mean, variance = self._gp.marginals(positions.T[..., None])
        mixing: Any = self._parts["mixing"]
        return Marginals(mixing(mean), variance, mixing.weight)
