"""Blight and Ott's method (1975): a GP on what a trained network gets wrong."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count
from rgpr._network.running import forward
from rgpr.gp.kernel import DSCSKernel
from rgpr.gp.variational import GPLayer, Marginals, VariationalMethod, rbf, spread


class BNO(VariationalMethod):
    """One variational GP per output on the inputs, with the frozen network as its mean.

    The inducing points are training rows, and a saved model contains them.

    Args:
        network: A trained network.
        likelihood: "classification" or "regression".
        kernel: "dscs", or "rio" for the sum of an RBF kernel on the inputs and one on the
            network's outputs (Qiu et al., 2020).
        inducing_points: How many.
    """

    _ARGUMENTS = ("likelihood", "kernel", "inducing_points")

    def __init__(
        self,
        network: nn.Module,
        likelihood: str = "classification",
        *,
        kernel: str = "dscs",
        inducing_points: int = 64,
    ) -> None:
        super().__init__(network, likelihood)
        self.kernel = choice("kernel", kernel, ("dscs", "rio"))
        self.inducing_points = count("inducing_points", inducing_points)

    def _points(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What the kernel sees, and the network's outputs."""
        if list(x.shape[1:]) != self._input_shape:
            raise ValueError(
                f"BNO's kernel takes rows of shape {tuple(self._row_shape(x))} alone, not "
                f"{tuple(x.shape[1:])}: resize the inputs."
            )
        with torch.no_grad():
            outputs = self._exact(forward(self.network, x))
        points = self._exact(x).reshape(len(x), -1)
        return torch.cat([points, outputs], dim=1) if self.kernel == "rio" else points, outputs

    def _lay_out(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        points, outputs = zip(*map(self._points, x.split(128)), strict=True)
        mean = self._finite(torch.cat(outputs)).cpu()
        return {
            "inducing": torch.cat(points)[: self.inducing_points].cpu(),
            "spread": spread(y - mean) if y.is_floating_point() else torch.ones_like(mean[0]),
        }

    def _build(self) -> nn.ModuleDict:
        inducing, size = self._layout["inducing"], len(self._layout["spread"])
        kernel = DSCSKernel()
        if self.kernel == "rio":
            halves = torch.arange(inducing.shape[1]).tensor_split([-size])
            first, second = (rbf(inducing[:, half], active_dims=half) for half in halves)
            kernel = first + second
        return nn.ModuleDict({"gp": GPLayer(kernel, inducing, size, movable=False)})

    def _marginals(self, x: Tensor) -> Marginals:
        points, outputs = self._points(x)
        mean, variance = self._gp.marginals(points)
        size = self._exact(self._layout["spread"])
        return Marginals(outputs + size * mean, size.square() * variance)
