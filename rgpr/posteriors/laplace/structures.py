"""Three forms of the last layer's Gauss-Newton matrix, H = Σₙ Λₙ ⊗ φₙφₙᵀ.

φ is the layer's input, and Λ = diag(d) − qqᵀ the Hessian of the NLL in the outputs. Each form
sums `terms` over batches, stores H by its eigenvalues, and gives the outputs' `gaussian` under
any prior. "eigenvalues" is (outputs, features), with one more column if the layer has a bias.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr._core.precision import Constants, double, eigen, widening
from rgpr.prediction import Gaussian

_FULL_LIMIT = 8192  # weights
_CHUNK = 2**22  # elements in a temporary


def require_small(layer: nn.Linear) -> None:
    """Refuse a full matrix that would be too large to decompose."""
    size = layer.out_features * (layer.in_features + (layer.bias is not None))
    if size > _FULL_LIMIT:
        raise ValueError(
            f"structure='full' is limited to {_FULL_LIMIT:,} last-layer weights. These {size:,} "
            f"would need about {4 * 8 * size**2 / 1e9:,.1f} GB of memory: use structure='kron'."
        )


def _with_bias(features: Tensor, bias: bool) -> Tensor:
    return functional.pad(features, (0, 1), value=1.0) if bias else features


def _has_bias(curvature: Constants, features: Tensor) -> bool:
    return curvature["eigenvalues"].shape[1] > features.shape[1]


class Kronecker:
    """H ≈ (Σₙ Λₙ) ⊗ mean(φφᵀ), with the bias as a block of its own, as in laplace-torch."""

    @staticmethod
    def terms(features: Tensor, d: Tensor, q: Tensor, bias: bool) -> list[Tensor]:
        """One batch's share of both factors."""
        return [features.T @ features, d.sum(dim=0).diag() - q.T @ q]

    @staticmethod
    def decompose(sums: list[Tensor], rows: int, bias: bool) -> Constants:
        """The eigenvalues of a Kronecker product are the products of its factors'."""
        (a, inputs), (g, outputs) = eigen(sums[0] / rows), eigen(sums[1])
        values = g[:, None] * _with_bias(a, bias)
        return Constants({"eigenvalues": values, "input_basis": inputs, "output_basis": outputs})

    @staticmethod
    def gaussian(curvature: Constants, features: Tensor, mean: Tensor, prior: float) -> Gaussian:
        """The covariance is diagonal in the output factor's eigenbasis."""

        def spectrum(rows: Tensor) -> Tensor:
            return _diagonal_variance(curvature, curvature.multiply(rows, "input_basis"), prior)

        return Gaussian(mean, widening(spectrum, features), basis=curvature["output_basis"])


class Diagonal:
    """The diagonal of H."""

    @staticmethod
    def terms(features: Tensor, d: Tensor, q: Tensor, bias: bool) -> list[Tensor]:
        """One batch's share of the diagonal."""
        return [(d - q.square()).T @ _with_bias(features, bias).square()]

    @staticmethod
    def decompose(sums: list[Tensor], rows: int, bias: bool) -> Constants:
        """A diagonal matrix holds its own eigenvalues."""
        return Constants({"eigenvalues": sums[0].clamp(min=0)})

    @staticmethod
    def gaussian(curvature: Constants, features: Tensor, mean: Tensor, prior: float) -> Gaussian:
        """The outputs are independent."""
        return Gaussian(
            mean, widening(lambda rows: _diagonal_variance(curvature, rows, prior), features)
        )


def _diagonal_variance(curvature: Constants, features: Tensor, prior: float) -> Tensor:
    inverse = (curvature.like("eigenvalues", features) + prior).reciprocal_()
    size = features.shape[1]
    variance = (inverse[:, :size] @ features.square().T).T  # twice as fast as the other order
    return variance + inverse[:, size:].sum(dim=1)


class Full:
    """H itself."""

    @staticmethod
    def terms(features: Tensor, d: Tensor, q: Tensor, bias: bool) -> list[Tensor]:
        """One batch's share of H, as (outputs, features, outputs, features)."""
        features = _with_bias(features, bias)
        mixed = q[:, :, None] * features[:, None]  # (n, outputs, features)
        total = torch.tensordot(-mixed, mixed, dims=([0], [0]))
        for c, weight in enumerate(d.T):
            total[c, :, c] += features.T @ (weight[:, None] * features)
        return [total]

    @staticmethod
    def decompose(sums: list[Tensor], rows: int, bias: bool) -> Constants:
        """The basis is (outputs, features, eigenvectors)."""
        shape = sums[0].shape[:2]
        values, vectors = eigen(sums[0].reshape(shape.numel(), -1))
        basis = vectors.reshape(*shape, -1)
        return Constants({"eigenvalues": values.reshape(shape), "basis": basis})

    @staticmethod
    def gaussian(curvature: Constants, features: Tensor, mean: Tensor, prior: float) -> Gaussian:
        """The covariance is RRᵀ, with R the features' projection on the scaled eigenvectors."""
        features = _with_bias(double(features), _has_bias(curvature, features))
        basis = curvature.like("basis", features)
        scale = (curvature.like("eigenvalues", features).flatten() + prior).rsqrt()
        chunks = features.split(max(1, _CHUNK // (len(basis) * len(scale))))
        roots = ((chunk @ basis).transpose(0, 1) * scale for chunk in chunks)
        return Gaussian(mean, torch.cat([root @ root.mT for root in roots]))


STRUCTURES: dict[str, type[Kronecker | Full | Diagonal]] = {
    "kron": Kronecker,
    "full": Full,
    "diag": Diagonal,
}
