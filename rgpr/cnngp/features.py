"""ReLU random features of the order-one arc-cosine kernel."""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.checks import choice, count, positive, probability
from rgpr.cnngp import masks
from rgpr.cnngp.inference import Variational, dropout_kl
from rgpr.kernels import Lengthscale, lengthscales


class ArcCosineFeatures(Variational):
    """Φ = √(2σ²/N)·max(0, xΩ), for any way of making xΩ. σ² and ℓ are learned as logarithms."""

    def __init__(
        self,
        in_features: int,
        num_features: int,
        variance: float,
        lengthscale: Lengthscale,
        keep: float,
    ) -> None:
        super().__init__()
        self.in_features = count("in_features", in_features)
        self.num_features = count("num_features", num_features)
        self.keep = probability("keep", keep)
        self.log_variance = nn.Parameter(torch.tensor(math.log(positive("variance", variance))))
        logs = lengthscales(lengthscale, in_features).log()
        self.log_lengthscale = nn.Parameter(logs.detach().to(self.log_variance))

    @property
    def variance(self) -> Tensor:
        """σ²."""
        return self.log_variance.exp()

    @property
    def lengthscale(self) -> Tensor:
        """ℓ, (in_features,)."""
        return self.log_lengthscale.exp()

    def forward(self, x: Tensor) -> Tensor:
        """(..., in_features) to (..., num_features)."""
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"{type(self).__name__} was built with in_features={self.in_features}, but got "
                f"shape {tuple(x.shape)}: build it with the number of features that it will get."
            )
        # The ReLU is homogeneous, so Φ's factor can join ℓ in one pass over the input.
        scale = (2 * self.variance / self.num_features).sqrt() / self.lengthscale
        projected = self._project(x.reshape(-1, self.in_features), scale)
        return projected.relu_().reshape(*x.shape[:-1], self.num_features)

    def extra_repr(self) -> str:
        """The sizes and settings."""
        names = ("omega", "diagonals", "keep")
        settings = (f"{name}={getattr(self, name)!r}" for name in names if hasattr(self, name))
        return ", ".join([str(self.in_features), str(self.num_features), *settings])

    @abstractmethod
    def _project(self, x: Tensor, scale: Tensor) -> Tensor:
        """A new tensor: x·scale times a matrix whose columns are like N(0, I)."""


class RandomFeatures(ArcCosineFeatures):
    """Φ = √(2σ²/N)·max(0, xΩ) with Ω ~ N(0, Λ⁻¹), so that ΦΦᵀ estimates `kernels.arc_cosine`.

    Ω is the transposed `weight`, with row i divided by ℓᵢ. So its KL term carries ℓ².

    Args:
        in_features: d.
        num_features: N.
        variance: The first σ².
        lengthscale: The first ℓ: one number, or one per input.
        omega: "fixed" keeps the random draw. "variational" learns it, with dropout on its rows.
        keep: π of a variational Ω; 1 learns it without dropout.

    Examples:
        >>> rgpr.cnngp.RandomFeatures(2, 128)(x).shape
        torch.Size([300, 128])
    """

    weight: Tensor

    def __init__(
        self,
        in_features: int,
        num_features: int,
        *,
        variance: float = 1.0,
        lengthscale: Lengthscale = 1.0,
        omega: str = "fixed",
        keep: float = 0.95,
    ) -> None:
        super().__init__(in_features, num_features, variance, lengthscale, keep)
        self.omega = choice("omega", omega, ("fixed", "variational"))
        draw = torch.randn(num_features, in_features)
        self.weight = nn.Buffer(draw) if omega == "fixed" else nn.Parameter(draw)

    def kl(self) -> Tensor:
        """(π/2)·Σᵢ ℓᵢ²‖Mᵢ‖² over the rows of Ω; zero if it is fixed."""
        fixed = self.omega == "fixed"
        return self.weight.new_zeros(()) if fixed else dropout_kl(self.weight, self.keep)

    def _project(self, x: Tensor, scale: Tensor) -> Tensor:
        if self.omega == "variational":
            x = masks.dropout(x, 1 - self.keep, self.training)
        return functional.linear(x * scale, self.weight)
