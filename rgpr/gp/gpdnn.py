"""GPDNN (Bradshaw et al., 2017): an inducing-point GP in place of a network's last layer."""

from __future__ import annotations

from torch import Tensor, nn

from rgpr._core.arguments import count
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.frozen import trainable_copy
from rgpr.gp.deep_kernel import DeepKernelMethod
from rgpr.gp.inducing import groups
from rgpr.gp.layer import GPLayer, rbf
from rgpr.gp.variational import Marginals, spread


class GPDNN(DeepKernelMethod):
    """One GP per output, with an RBF kernel on the features of the last layer.

    `fit` trains a copy of the network with the GPs, at 1/200 of their learning rate. Each inducing
    point starts as the mean features of some training rows, and its value as their mean output.

    Args:
        network: A trained network whose last layer is an `nn.Linear`.
        likelihood: "classification" or "regression".
        inducing_points: How many, up to a quarter of the distinct rows.

    Examples:
        >>> base = rgpr.gp.GPDNN(network, inducing_points=20).fit(train, epochs=3)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    _ARGUMENTS = ("likelihood", "inducing_points")

    def __init__(
        self, network: nn.Module, likelihood: str = "classification", *, inducing_points: int = 100
    ) -> None:
        super().__init__(network, likelihood)
        self.inducing_points = count("inducing_points", inducing_points)

    def _lay_out(self, points: list[Tensor], y: Tensor) -> dict[str, Tensor]:
        features, outputs = points
        scale, offset = spread((features - features.mean(dim=0)).flatten()), outputs.mean(dim=0)
        rows = groups(features, self.inducing_points)
        return {
            "scale": scale,
            "inducing": features[rows].mean(dim=1) / scale,
            "values": (outputs[rows].mean(dim=1) - offset) / spread(outputs),
            "offset": offset,
            "spread": spread(outputs),
        }

    def _build(self) -> nn.ModuleDict:
        inducing, values = self._layout["inducing"], self._layout["values"]
        gp = GPLayer(rbf(inducing), inducing, values.shape[1], movable=True)
        gp.start_at(values, jitter=1e-3)
        return nn.ModuleDict({"backbone": trainable_copy(self.network), "gp": gp})

    def _marginals(self, x: Inputs) -> Marginals:
        features = self._features(x)
        scale, offset, size = self._values(features, "scale", "offset", "spread")
        mean, variance = self._latent.marginals(features / scale)
        return Marginals(offset + size * mean, size.square() * variance)
