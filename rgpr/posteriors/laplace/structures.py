"""Three forms of the last layer's Gauss-Newton matrix, H = Σₙ Λₙ ⊗ φₙφₙᵀ.

φ is the layer's input, and Λ = diag(d) − qqᵀ the Hessian of the NLL in the outputs. Each form
sums `terms` over batches, and stores H by its eigenvalues. From those and a prior it prepares a
`posterior`, which gives the outputs' `gaussian` for any features. "eigenvalues" is (outputs,
features), with one more column if the layer has a bias.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr._core.constants import Constants
from rgpr._core.precision import MODE, double, eigen, pieces, working
from rgpr.likelihoods.outputs import Gaussian, Summarised
from rgpr.statistics.gram import Eigen

_FULL_LIMIT = 8192  # weights
_KRONECKER_LIMIT = 16_384  # outputs
_CHUNK = 2**22  # elements in a temporary


def require_small(layer: nn.Linear, structure: str) -> None:
    """Refuse a matrix that would be too large to decompose."""
    outputs = layer.out_features
    size = outputs * (layer.in_features + (layer.bias is not None))
    if structure == "full" and size > _FULL_LIMIT:
        raise ValueError(
            f"structure='full' is limited to {_FULL_LIMIT:,} last-layer weights. These {size:,} "
            f"would need about {4 * 8 * size**2 / 1e9:,.1f} GB of memory: use structure="
            f"{'kron' if outputs <= _KRONECKER_LIMIT else 'diag'!r}."
        )
    if structure == "kron" and outputs > _KRONECKER_LIMIT:
        raise ValueError(
            f"structure='kron' is limited to {_KRONECKER_LIMIT:,} outputs. These {outputs:,} would "
            f'need about {6 * 8 * outputs**2 / 1e9:,.0f} GB of memory: use structure="diag".'
        )


def _with_bias(features: Tensor, bias: bool) -> Tensor:
    return functional.pad(features, (0, 1), value=1.0) if bias else features


def _by_feature(each: Tensor, size: int) -> dict[str, Tensor]:
    """Variances (outputs, features and any bias), as a map from the squared features."""
    return {"slopes": each[:, :size].T, "minus_offsets": -each[:, size:].sum(dim=1)}


def variances(posterior: Constants, squares: Tensor) -> Tensor:
    """A posterior's variances, given its structure's `squares`."""
    return posterior.multiply(squares, "slopes", less=posterior.like("minus_offsets", squares))


class Kronecker:
    """H ≈ (Σₙ Λₙ) ⊗ mean(φφᵀ), with the bias as a block of its own, as in laplace-torch."""

    @staticmethod
    def terms(features: Tensor, d: Tensor, q: Tensor, bias: bool) -> list[Tensor]:
        """One batch's share of the output factor. A `Gram` sums the other."""
        return [d.sum(dim=0).diag().addmm_(q.T, q, alpha=-1)]

    @staticmethod
    def decompose(sums: list[Tensor], inputs: Eigen, bias: bool) -> Constants:
        """The eigenvalues of a Kronecker product are the products of its factors'."""
        g, outputs = eigen(sums[0])
        values = g[:, None] * _with_bias(inputs.values, bias)
        return Constants(
            {"eigenvalues": values, "input_basis": inputs.vectors, "output_basis": outputs}
        )

    @staticmethod
    def scaled(curvature: Constants, factors: Tensor) -> Constants:
        """A regression's H, whose outputs are independent, with each one's share multiplied."""
        values = factors[:, None] * (
            curvature["output_basis"].double() ** 2 @ curvature["eigenvalues"]
        )
        identity = torch.eye(len(factors), dtype=values.dtype)
        return curvature.replaced(eigenvalues=values, output_basis=identity)

    @staticmethod
    def posterior(curvature: Constants, prior: float, size: int, drawing: bool) -> Constants:
        """The variance of each logit, and of each less their mean, is linear in φ's squares.

        So is that along each of the output factor's eigenvectors, which only `drawing` needs.
        """
        basis, size = curvature["output_basis"].double(), curvature["input_basis"].shape[1]
        inverse = (curvature["eigenvalues"] + prior).reciprocal()
        centred = basis - basis.mean(dim=0) if len(basis) > 1 else basis
        each = torch.cat(
            [basis.square() @ inverse, centred.square() @ inverse, *[inverse] * drawing]
        )
        return Constants({"input_basis": curvature["input_basis"]} | _by_feature(each, size))

    @staticmethod
    def shared(curvature: Constants, prior: float, size: int) -> Constants:
        """One variance for independent logits, of which eq. 2 sees as much on average."""
        basis, size = curvature["output_basis"].double(), curvature["input_basis"].shape[1]
        inverse = (curvature["eigenvalues"] + prior).reciprocal()
        others = len(basis) - 1  # a shift of all logits does not count
        weights = (1 - basis.sum(dim=0).square() / len(basis)) / others if others else basis[0] ** 2
        shared = _by_feature(weights.clamp(min=0)[None] @ inverse, size)
        return Constants({"input_basis": curvature["input_basis"]} | shared)

    @staticmethod
    def squares(posterior: Constants, features: Tensor) -> Tensor:
        """Those that the variances are linear in, under any prior."""
        projected = posterior.multiply(working(features), "input_basis")
        return projected * projected

    @staticmethod
    def gaussian(
        posterior: Constants, features: Tensor, mean: Tensor, curvature: Constants
    ) -> Gaussian:
        """The covariance is diagonal in the output factor's eigenbasis."""
        basis = None if MODE.exported else curvature.like("output_basis", curvature["eigenvalues"])
        return Summarised(mean, variances(posterior, Kronecker.squares(posterior, features)), basis)


class Diagonal:
    """The diagonal of H."""

    @staticmethod
    def terms(features: Tensor, d: Tensor, q: Tensor, bias: bool) -> list[Tensor]:
        """One batch's share of the diagonal."""
        return [(d - q.square()).T @ _with_bias(features, bias).square()]

    @staticmethod
    def in_units(sums: list[Tensor], units: Tensor, bias: bool) -> list[Tensor]:
        """The sums as if each feature had been divided by its unit."""
        return [sums[0] / _with_bias(units, bias).square()]

    @staticmethod
    def decompose(sums: list[Tensor]) -> Constants:
        """A diagonal matrix holds its own eigenvalues."""
        return Constants({"eigenvalues": sums[0].clamp(min=0)})

    @staticmethod
    def scaled(curvature: Constants, factors: Tensor) -> Constants:
        """H with each output's share multiplied."""
        return Constants({"eigenvalues": factors[:, None] * curvature["eigenvalues"]})

    @staticmethod
    def posterior(curvature: Constants, prior: float, size: int, drawing: bool) -> Constants:
        """Each weight's variance."""
        return Constants(_by_feature((curvature["eigenvalues"] + prior).reciprocal(), size))

    @staticmethod
    def shared(curvature: Constants, prior: float, size: int) -> Constants:
        """The mean of the outputs' variances."""
        inverse = (curvature["eigenvalues"] + prior).reciprocal()
        return Constants(_by_feature(inverse.mean(dim=0, keepdim=True), size))

    @staticmethod
    def squares(posterior: Constants, features: Tensor) -> Tensor:
        """Those that the variances are linear in, under any prior."""
        return working(features).square()

    @staticmethod
    def gaussian(posterior: Constants, features: Tensor, mean: Tensor, *_: object) -> Gaussian:
        """The outputs are independent."""
        return Gaussian(mean, variances(posterior, Diagonal.squares(posterior, features)))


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
    def in_units(sums: list[Tensor], units: Tensor, bias: bool) -> list[Tensor]:
        """The sums as if each feature had been divided by its unit."""
        units = _with_bias(units, bias)
        return [sums[0] / units[:, None, None] / units]

    @staticmethod
    def decompose(sums: list[Tensor]) -> Constants:
        """The basis is (outputs, features, eigenvectors)."""
        shape = sums[0].shape[:2]
        values, vectors = eigen(sums[0].reshape(shape.numel(), -1))
        basis = vectors.reshape(*shape, -1)
        return Constants({"eigenvalues": values.reshape(shape), "basis": basis})

    @staticmethod
    def scaled(curvature: Constants, factors: Tensor) -> Constants:
        """A regression's H, whose outputs are independent, with each one's share multiplied."""
        if len(factors) == 1:
            return curvature.replaced(eigenvalues=factors * curvature["eigenvalues"])
        root = (
            curvature["basis"]
            * (factors[:, None, None] * curvature["eigenvalues"].flatten()).sqrt()
        )
        return Full.decompose([torch.tensordot(root, root, dims=([2], [2]))])

    @staticmethod
    def posterior(curvature: Constants, prior: float, size: int, drawing: bool) -> Constants:
        """A root of the weights' covariance, as (features, outputs · eigenvectors)."""
        root = curvature["basis"] * (curvature["eigenvalues"].flatten() + prior).rsqrt()
        return Constants({"root": root.transpose(0, 1).flatten(1)})

    @staticmethod
    def gaussian(posterior: Constants, features: Tensor, mean: Tensor, *_: object) -> Gaussian:
        """The covariance is RRᵀ, with R the features' projection on that root."""
        size, width = posterior["root"].shape
        features = features if MODE.exported else double(features)
        features = _with_bias(working(features), size > features.shape[1])
        chunks = pieces(features, _CHUNK // width)
        roots = (posterior.multiply(c, "root").unflatten(1, (mean.shape[1], -1)) for c in chunks)
        return Gaussian(mean, torch.cat([root @ root.mT for root in roots]))


STRUCTURES: dict[str, type[Kronecker | Full | Diagonal]] = {
    "kron": Kronecker,
    "full": Full,
    "diag": Diagonal,
}
