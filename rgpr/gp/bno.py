"""Blight and Ott's method (1975): a GP on what a trained network gets wrong."""

from __future__ import annotations

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count
from rgpr._core.moments import Columns
from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs, Nested
from rgpr._passes.network.running import forward
from rgpr.gp.inducing import groups
from rgpr.gp.kernel import DSCSKernel
from rgpr.gp.layer import GPLayer, rbf
from rgpr.gp.variational import Marginals, VariationalMethod, spread


class BNO(VariationalMethod):
    """One variational GP per output on the inputs, with the frozen network as its mean.

    The inputs must be numbers of a fixed shape; a table's columns are divided by their spread. Each
    inducing point is the mean of some neighbouring training rows.

    Args:
        network: A trained network.
        likelihood: "classification" or "regression".
        kernel: "dscs", or "rio" for the sum of an RBF kernel on the inputs and one on the
            network's outputs (Qiu et al., 2020).
        inducing_points: How many, up to a quarter of the distinct rows.

    Examples:
        >>> base = rgpr.gp.BNO(network, inducing_points=10).fit(train, epochs=3)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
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

    def _points(self, x: Inputs) -> list[Tensor]:
        """What the kernel sees, and the network's outputs."""
        tensors = nested.named(x)
        shapes = {name: list(tensor.shape[1:]) for name, tensor in tensors.items()}
        if isinstance(x, Nested) and not all(t.is_floating_point() for t in tensors.values()):
            raise TypeError(
                "BNO's kernel measures distances between inputs, and token ids and masks have "
                "none: use another base method, such as LastLayerLaplace."
            )
        if shapes != self._schema.shapes:
            fitted = " and ".join(str(tuple(shape)) for shape in self._schema.shapes.values())
            raise ValueError(
                f"BNO's kernel takes rows of shape {fitted} alone, not "
                f"{nested.describe(x)}: resize the inputs."
            )
        with torch.no_grad() if self._frozen is None else nullcontext():  # only the GP trains
            outputs = self._exact(forward(self.network, x))
        parts = [
            self._exact(tensors[name]).reshape(outputs.shape[0], -1) for name in self._schema.shapes
        ]
        return [torch.cat(parts + [outputs] * (self.kernel == "rio"), dim=1), outputs]

    def _lay_out(self, points: list[Tensor], y: Tensor) -> dict[str, Tensor]:
        seen, mean = points[0], self._reader.finite(points[1])
        units, size = torch.ones_like(seen[0]), sum(map(math.prod, self._schema.shapes.values()))
        if all(len(shape) < 2 for shape in self._schema.shapes.values()):
            (columns := Columns()).add(seen[:, :size])
            units[:size] = columns.units
        if y.is_floating_point() and self.kernel == "rio":
            units[size:] = spread(y)
        seen = seen / units
        return {
            "units": units,
            "inducing": seen[groups(seen[:, :size], self.inducing_points)].mean(dim=1),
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

    def _marginals(self, x: Inputs) -> Marginals:
        points, outputs = self._points(x)
        units, size = self._values(points, "units", "spread")
        mean, variance = self._latent.marginals(points / units)
        return Marginals(outputs + size * mean, size.square() * variance)
