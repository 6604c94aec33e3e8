"""The sparse variational GP (Hensman et al., 2015)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count
from rgpr._passes.data import batches
from rgpr._passes.data.nested import FIRST, Inputs
from rgpr.gp.inducing import groups
from rgpr.gp.layer import GPLayer, rbf
from rgpr.gp.variational import Marginals, VariationalMethod, spread


class SVGP(VariationalMethod):
    """One GP per output with an RBF kernel on the standardised inputs, and no network.

    RGPR can tap only its input. Each inducing point starts as the mean of some neighbouring
    training rows.

    Args:
        likelihood: "classification" or "regression".
        inducing_points: How many, up to a quarter of the distinct rows.

    Examples:
        >>> base = rgpr.gp.SVGP(inducing_points=10).fit(train, epochs=10)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    _ARGUMENTS: ClassVar[tuple[str, ...]] = ("likelihood", "inducing_points")
    _device = torch.device("cpu")

    def __init__(self, likelihood: str = "classification", *, inducing_points: int = 50) -> None:
        if isinstance(likelihood, nn.Module):
            raise TypeError(
                f"{type(self).__name__} takes no network. For a GP on one, use SVDKL, GPDNN or BNO."
            )
        self.likelihood = choice("likelihood", likelihood, self._LIKELIHOODS)
        self.inducing_points = count("inducing_points", inducing_points)
        self._given = []
        self._schema = self._new_schema()

    @property
    def mean_network(self) -> None:
        """There is none."""
        return None

    def _sample(
        self, data: batches.Data, generator: torch.Generator
    ) -> tuple[int, list[Tensor], Tensor]:
        def sizes() -> Iterator[int]:
            for _, y in self.examples(data):
                yield y.shape[1] if y.is_floating_point() else max(2, int(y.max()) + 1)

        self._schema.outputs = max(sizes())
        return super()._sample(data, generator)

    def _points(self, x: Inputs) -> list[Tensor]:
        assert isinstance(x, Tensor)
        return [self._exact(x)]

    def _lay_out(self, points: list[Tensor], y: Tensor) -> dict[str, Tensor]:
        x = points[0].reshape(len(y), -1)
        # Features of a table get their own scales; an image's near-constant pixels must not.
        scale = spread(x) if len(self._schema.shapes[FIRST]) == 1 else spread(x.flatten())
        standard = (x - x.mean(dim=0)) / scale
        return self._target_scales(y) | {
            "shift": x.mean(dim=0),
            "scale": scale,
            "inducing": standard[groups(standard, self.inducing_points)].mean(dim=1),
        }

    def _target_scales(self, y: Tensor) -> dict[str, Tensor]:
        assert self._schema.outputs is not None
        if y.is_floating_point():
            return {"offset": y.mean(dim=0), "spread": spread(y)}
        ones = torch.ones(self._schema.outputs).double()
        return {"offset": 0 * ones, "spread": ones}

    def _build(self) -> nn.ModuleDict:
        inducing, size = self._layout["inducing"], len(self._layout["spread"])
        return nn.ModuleDict({"gp": GPLayer(rbf(inducing), inducing, size, movable=True)})

    def _marginals(self, x: Inputs) -> Marginals:
        (points,) = self._points(x)
        shift, scale, offset, size = self._values(points, "shift", "scale", "offset", "spread")
        mean, variance = self._latent.marginals(
            (points.reshape(points.shape[0], -1) - shift) / scale
        )
        return Marginals(offset + size * mean, size.square() * variance)

    def _move(self, device: torch.device) -> None:
        self._device = device

    def _networks(self) -> list[nn.Module]:
        return []
