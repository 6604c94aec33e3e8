"""The posteriors of the GP methods in `rgpr.gp`: a layer of variational GPs, and what it reads.

The same records serve while they train, when some of their tensors are parameters.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.bases.training import trainable_copy
from rgpr.formula import Posterior
from rgpr.intake.data.inputs import Nested, describe, named, shapes_of
from rgpr.intake.network.hooks import Site
from rgpr.intake.passes import Batch
from rgpr.kernels import dscs_gram
from rgpr.outputs import Gaussian
from rgpr.precision import Place
from rgpr.records import Record

MARGIN = 1.25  # SVDKL's grid reaches so many half-ranges of a feature from its centre.
_JITTER = 1e-6
_PAIRS_AT_ONCE = 2**22  # of patches


class Layer(Record):
    """Independent zero-mean GPs with one kernel, and a Gaussian over their whitened values u."""

    inducing: Tensor  # The points of those values, (m, d).
    raw_scale: Tensor  # Its softplus is the kernel's variance.
    raw_lengths: Tensor | None  # Likewise for each RBF kernel's length. Without any it is DSCS.
    mean: Tensor  # Of u, (GPs, m).
    root: Tensor  # The lower triangle is the Cholesky factor of u's covariance, (GPs, m, m).
    second_from: int = 0  # If it is not 0, a second RBF kernel reads the coordinates from here on.
    whitener: Tensor | None = None  # L⁻¹, where LLᵀ is the prior covariance of the values.

    def placed(self, place: Place) -> Any:
        layer = super().placed(place)
        return replace(layer, whitener=layer.whiten(torch.eye(len(self.inducing)).to(layer.mean)))

    def whiten(self, values: Tensor, jitter: float = _JITTER) -> Tensor:
        """L⁻¹·values."""
        gram = self.kernel(self.inducing, self.inducing)
        root = torch.linalg.cholesky(gram + jitter * torch.eye(len(gram)).to(gram))
        return torch.linalg.solve_triangular(root, values, upper=False)  # type: ignore[no-any-return]

    def kernel(self, a: Tensor, b: Tensor) -> Tensor:
        """The prior covariance between (..., n, d) and (..., m, d)."""
        scale = functional.softplus(self.raw_scale)
        if self.raw_lengths is None:
            return scale * dscs_gram(a, b)
        centre = b.mean(dim=-2, keepdim=True)  # On a's centre, one far row would spoil all others.
        cuts = [self.second_from] if self.second_from else []
        lengths = functional.softplus(self.raw_lengths).unbind()
        terms = []
        for length, u, v in zip(
            lengths,
            (a - centre).tensor_split(cuts, -1),
            (b - centre).tensor_split(cuts, -1),
            strict=True,
        ):
            u, v = u / length, v / length
            squares = (u * u).sum(-1)[..., None] + (v * v).sum(-1)[..., None, :] - 2 * u @ v.mT
            terms.append((squares.clamp(min=0) / -2).exp())
        return scale * sum(terms[1:], terms[0])

    def prior_variance(self, points: Tensor) -> Tensor:
        """At each point, or one number for RBF kernels."""
        scale = functional.softplus(self.raw_scale)
        if self.raw_lengths is None:
            return scale * points.abs().pow(3).mean(dim=1) / 3 + _JITTER
        return scale * self.raw_lengths.shape[0] + _JITTER

    def at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of each GP, (n, GPs)."""
        return self.conditional(self.kernel(points, self.inducing), self.prior_variance(points))

    def conditional(self, cross: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """The same for any linear functionals of the GPs. The layer must have been placed.

        Args:
            cross: Their covariance with the inducing values: (n, m), or one such for each GP.
            prior: Their prior variance, (n,) or one number.
        """
        assert self.whitener is not None
        a = cross @ self.whitener.T
        explained, kept = a.square().sum(dim=-1), (a @ self.root.tril()).square().sum(dim=-1)
        mean = (a @ self.mean[..., None])[..., 0]
        return mean.T, (prior - explained + kept).T.clamp(min=1e-12)

    def divergence(self) -> Tensor:
        """KL[q(u) ‖ N(0, I)], summed over the GPs."""
        log_determinant = self.root.diagonal(dim1=1, dim2=2).square().log().sum()
        squares = self.root.tril().square().sum() + self.mean.square().sum()
        return (squares - self.mean.numel() - log_determinant) / 2


class GaussianProcess(Posterior):
    """It computes in float64 throughout."""

    single_pass = True

    layer: Layer
    from_rows: bool  # Early releases took single training rows for inducing points.

    @property
    def holds_rows(self) -> bool:  # type: ignore[override]
        return self.from_rows

    def placed(self, place: Place) -> Any:
        return super().placed(place.widened())

    def central(self) -> Posterior:
        return self

    def _exact(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.layer.mean.device).to(self.layer.mean.dtype)


class OnInputs(GaussianProcess):
    """SVGP's. Each output is offset + size · its GP, at the standardised inputs."""

    centre: Tensor
    scale: Tensor
    offset: Tensor
    size: Tensor

    def outputs(self, batch: Batch) -> Gaussian:
        assert isinstance(batch.x, Tensor)
        points = self._exact(batch.x).reshape(batch.x.shape[0], -1)
        mean, variance = self.layer.at((points - self.centre) / self.scale)
        return Gaussian(self.offset + self.size * mean, self.size.square() * variance)


class OnPatches(GaussianProcess):
    """ConvGP's. Each output is offset + size · the weighted sum of its GP over the patches."""

    patch: int
    stride: int
    weights: Tensor
    scale: Tensor
    offset: Tensor
    size: Tensor

    def outputs(self, batch: Batch) -> Gaussian:
        assert isinstance(batch.x, Tensor)
        patches = patches_of(self._exact(batch.x) / self.scale, self.patch, self.stride)
        weights, layer = self.weights / math.sqrt(len(self.weights)), self.layer
        whole = torch.compiler.is_compiling()  # The number of rows is a symbol then.
        cross, prior = [], []
        for part in (
            [patches] if whole else patches.split(max(1, _PAIRS_AT_ONCE // len(weights) ** 2))
        ):
            each = layer.kernel(part.flatten(0, 1), layer.inducing)
            cross.append(weights @ each.unflatten(0, part.shape[:2]))
            prior.append(layer.kernel(part, part) @ weights @ weights)
        mean, variance = layer.conditional(torch.cat(cross), torch.cat(prior))
        return Gaussian(self.offset + self.size * mean, self.size.square() * variance)


def patches_of(images: Tensor, size: int, stride: int) -> Tensor:
    """(n, patches, values)."""
    if images.ndim != 4 or min(images.shape[2:]) < size:
        raise ValueError(
            f"ConvGP takes images (rows, channels, height, width) no smaller than patch={size}, "
            f"not shape {tuple(images.shape)}. For tables use SVGP."
        )
    return functional.unfold(images, size, stride=stride).mT


class OnResiduals(GaussianProcess):
    """BNO's. Each output is the network's, plus size · its GP at the inputs."""

    units: Tensor
    size: Tensor

    def outputs(self, batch: Batch) -> Gaussian:
        parts = flat_inputs(batch)
        outputs = self._exact(batch.outputs())
        parts = [self._exact(part) for part in parts]
        if self.layer.second_from:
            parts.append(outputs)
        mean, variance = self.layer.at(torch.cat(parts, dim=1) / self.units)
        return Gaussian(outputs + self.size * mean, self.size.square() * variance)


def flat_inputs(batch: Batch) -> list[Tensor]:
    """Each input as a matrix, for a kernel that measures distances between them."""
    tensors, fitted = named(batch.x), batch.reader.schema.shapes
    if isinstance(batch.x, Nested) and not all(t.is_floating_point() for t in tensors.values()):
        raise TypeError(
            "BNO's kernel measures distances between inputs, and token ids and masks have none: "
            "use another base method, such as LastLayerLaplace."
        )
    if shapes_of(batch.x) != fitted:
        shapes = " and ".join(str(tuple(shape)) for shape in fitted.values())
        raise ValueError(
            f"BNO's kernel takes rows of shape {shapes} alone, not {describe(batch.x)}: resize "
            "the inputs."
        )
    return [tensors[name].reshape(tensors[name].shape[0], -1) for name in fitted]


class DeepKernel(GaussianProcess):
    """A GP on the features of a trained copy of the network, whose last layer is ignored."""

    head: Site
    backbone: dict[str, Tensor]  # That copy's `state_dict`.

    def networks(self, given: list[nn.Module]) -> list[nn.Module]:
        network = trainable_copy(given[0]).eval()  # It was saved so, which matters to adapters.
        network.load_state_dict(self.backbone)
        return [network]

    def placed(self, place: Place) -> Any:
        return GaussianProcess.placed(replace(self, backbone={}), place)

    def features_at(self) -> Site:
        return self.head

    def _features(self, batch: Batch) -> Tensor:
        features = batch.run(head=self.head).features
        assert features is not None
        return self._exact(features)


class OnFeatures(DeepKernel):
    """GPDNN's. Each output is offset + size · its GP."""

    scale: Tensor
    offset: Tensor
    size: Tensor

    def outputs(self, batch: Batch) -> Gaussian:
        mean, variance = self.layer.at(self._features(batch) / self.scale)
        return Gaussian(self.offset + self.size * mean, self.size.square() * variance)


class OnGrid(DeepKernel):
    """SVDKL's. Each feature has a GP of its own, and the outputs are a linear mix of these."""

    centre: Tensor
    radius: Tensor
    weight: Tensor
    offset: Tensor
    units: Tensor  # The mix is learnt in these units of the outputs.

    def outputs(self, batch: Batch) -> Gaussian:
        features, layer = self._features(batch), self.layer
        points = ((features - self.centre) / self.radius).clamp(-MARGIN, MARGIN).T
        cross = layer.kernel(points.reshape(-1, 1), layer.inducing).unflatten(0, points.shape)
        mean, variance = layer.conditional(cross, layer.prior_variance(features))
        mixing = self.units[:, None] * self.weight
        return Gaussian(mean @ mixing.T + self.units * self.offset, variance, basis=mixing)
