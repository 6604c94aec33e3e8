"""Last-layer Laplace (Kristiadi et al., 2020)."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice
from rgpr._core.precision import Constants, double
from rgpr._data import batches
from rgpr._network.tracing import Trace, features_and_outputs
from rgpr.posteriors.laplace.prior import Laplace, evidence_prior
from rgpr.posteriors.laplace.structures import STRUCTURES, require_small
from rgpr.posteriors.scoring import Cached
from rgpr.prediction import Gaussian


class LastLayerLaplace(Laplace):
    """A Gaussian over the weights of the last linear layer.

    The outputs are linear in those weights, so their covariance has a closed form.

    Args:
        network: A trained network whose last layer is an `nn.Linear`.
        likelihood: "classification" or "regression".
        prior_precision: τ of the prior N(0, I/τ). None maximises the marginal likelihood;
            `tune(validation)` picks it by validation NLL.
        structure: Of the Gauss-Newton matrix: "kron", "full" (up to 8,192 weights) or "diag".
    """

    single_pass = True
    _ARGUMENTS = ("likelihood", "structure")
    _STATE = (*Laplace._STATE, "_head", "_curvature")

    def __init__(
        self,
        network: nn.Module,
        likelihood: str = "classification",
        prior_precision: float | None = None,
        structure: str = "kron",
    ) -> None:
        super().__init__(network, likelihood, prior_precision)
        self.structure = choice("structure", structure, STRUCTURES)
        self._head, self._curvature = "", Constants()
        layers = [module for module in self.network.modules() if isinstance(module, nn.Linear)]
        if structure == "full" and layers:  # whichever of them turns out to be the last
            require_small(min(layers, key=lambda layer: layer.weight.numel()))

    def outputs(self, x: Tensor, samples: int | None, seed: int) -> Gaussian:
        """The exact Gaussian over the outputs."""
        assert self._prior is not None
        return self._gaussian(*features_and_outputs(self.network, self._head, x), self._prior)

    @property
    def _layer(self) -> nn.Linear:
        layer = self.network.get_submodule(self._head)
        assert isinstance(layer, nn.Linear)
        return layer

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        self._head = traced.head(type(self).__name__).module
        if self.structure == "full":
            require_small(self._layer)

    def _learn_curvature(self, data: batches.Data) -> None:
        structure = STRUCTURES[self.structure]
        sums: list[Tensor] = []
        rows = 0
        for x, _ in self.examples(data):
            features, outputs = features_and_outputs(self.network, self._head, x)
            bias = self._layer.bias is not None
            terms = structure.terms(double(features), *self._hessian(outputs), bias)
            sums = [a.add_(b) for a, b in zip(sums, terms, strict=True)] if sums else terms
            rows += len(x)
        self._curvature = structure.decompose(sums, rows, bias)

    def _default_prior(self) -> float:
        weights = [
            weight for weight in (self._layer.weight, self._layer.bias) if weight is not None
        ]
        return evidence_prior([self._curvature["eigenvalues"]], weights)

    def _gaussian(self, features: Tensor, mean: Tensor, prior: float) -> Gaussian:
        return STRUCTURES[self.structure].gaussian(self._curvature, features, mean, prior)

    def _validation_outputs(self, data: batches.Data, priors: list[float]) -> Iterator[Cached]:
        passes = [
            (features_and_outputs(self.network, self._head, x), y) for x, y in self.examples(data)
        ]
        targets = torch.cat([y for _, y in passes])
        for prior in priors:
            parts = (self._gaussian(*result, prior) for result, _ in passes)
            yield Cached.of(parts, targets, self._noise_std)
