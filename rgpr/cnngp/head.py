"""Gaussian processes, shallow or deep, on top of convolutional features."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rgpr.checks import count, probability
from rgpr.cnngp.features import RandomFeatures
from rgpr.cnngp.inference import DropoutLayer


class GPHead(nn.Module):
    """GP layers F = ΦW, with the prior W ~ N(0, I) and dropout on the rows of W.

    Each layer after the first sees the previous one's output joined with the head's input.

    Args:
        in_features: How many values the backbone gives per example; they are flattened.
        outputs: How many logits.
        num_features: The width of each Φ; by default `in_features`.
        depth: How many GP layers.
        width: The outputs of each layer but the last.
        keep: π, the probability that a row of W is kept.
        features: Makes a Φ from its input width and `num_features`: `RandomFeatures`, `SORF`, or
            a `functools.partial` of either.

    Examples:
        >>> rgpr.cnngp.GPHead(2, 3, depth=2, features=rgpr.cnngp.SORF)(x).shape
        torch.Size([300, 3])
    """

    def __init__(
        self,
        in_features: int,
        outputs: int,
        num_features: int | None = None,
        *,
        depth: int = 1,
        width: int = 32,
        keep: float = 0.95,
        features: Callable[[int, int], nn.Module] = RandomFeatures,
    ) -> None:
        super().__init__()
        in_features, keep = count("in_features", in_features), probability("keep", keep)
        size = in_features if num_features is None else count("num_features", num_features)
        hidden = [count("width", width)] * (count("depth", depth) - 1)
        if isinstance(features, nn.Module) or not callable(features):
            raise TypeError(
                f"features must be a class, such as SORF, or a partial of one, not {features!r}."
            )
        self.layers = nn.ModuleList(
            nn.Sequential(
                features(in_features + before, size),
                DropoutLayer(nn.Linear(size, after, bias=False), keep),
            )
            for before, after in zip(
                [0, *hidden], [*hidden, count("outputs", outputs)], strict=True
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        """(n, ...) to (n, outputs)."""
        x, (first, *later) = x.flatten(1), self.layers
        f: Tensor = first(x)
        for layer in later:
            f = layer(torch.cat([f, x], dim=1))
        return f
