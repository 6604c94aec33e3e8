"""Kronecker-factored Laplace over all layers (Ritter et al., 2018)."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count
from rgpr._core.precision import Constants, double
from rgpr._data import batches
from rgpr._network.running import forward
from rgpr._network.tracing import ROWS, Trace
from rgpr.posteriors.laplace import factors
from rgpr.posteriors.laplace.layers import differentiate, matrix_shape, plain_layers
from rgpr.posteriors.laplace.prior import Laplace, evidence_prior
from rgpr.posteriors.scoring import Cached
from rgpr.prediction import Gaussian, Outputs, Samples

_FACTOR_LIMIT = 8192  # rows of a Kronecker factor
_GRADIENTS_AT_ONCE = 2**24  # numbers
_SAMPLES = 20


class KroneckerLaplace(Laplace):
    """A Gaussian over the weights of every linear and convolutional layer, one block per layer.

    The marginal likelihood chooses too wide a prior here, so follow `fit` with `tune(validation)`.

    Args:
        network: A trained network.
        likelihood: "classification" or "regression".
        prior_precision: τ of the prior N(0, I/τ). None maximises the marginal likelihood for the
            linearised predictive, and leaves the sampled one to `tune`.
        predictive: "linearized" is eq. 1, at one backward pass per output. "sampled" runs the
            network with weight samples, 20 unless `predict` says otherwise.
        curvature: "fisher" draws one label per example from the network. "ggn" is the exact
            expectation, at one backward pass per output; it is always used for a single output.
        seed: For those labels.

    Attributes:
        layers: After `fit`, the layers that the Gaussian covers.
        fixed_layers: The other modules with parameters, such as BatchNorm, which keep their values.
    """

    _ARGUMENTS = ("likelihood", "predictive", "curvature", "seed")
    _STATE = (*Laplace._STATE, "_factors", "_activations")

    def __init__(
        self,
        network: nn.Module,
        likelihood: str = "classification",
        prior_precision: float | None = None,
        predictive: str = "linearized",
        *,
        curvature: str = "fisher",
        seed: int = 0,
    ) -> None:
        super().__init__(network, likelihood, prior_precision)
        self.predictive = choice("predictive", predictive, ("linearized", "sampled"))
        self.curvature = choice("curvature", curvature, ("fisher", "ggn"))
        self.seed = count("seed", seed, minimum=0)
        self.single_pass = predictive == "linearized"
        self._factors: dict[str, Constants] = {}
        self._activations = 1  # the size of the layers' results, per row
        self._drawn: tuple[Any, list[dict[str, Tensor]]] = None, []  # the latest weight samples

    @property
    def layers(self) -> list[str]:
        """The names of the layers that the Gaussian covers."""
        return list(self._factors)

    @property
    def fixed_layers(self) -> list[str]:
        """The names of the modules with parameters that keep their trained values."""
        modules = self.network.named_modules()
        return [name for name, m in modules if name not in self._factors and [*m.parameters(False)]]

    def outputs(self, x: Tensor, samples: int | None, seed: int) -> Outputs:
        """The linearised network's Gaussian, or one output per weight sample."""
        assert self._prior is not None
        if self.predictive == "sampled":
            return self._sampled(x, self._prior, samples or _SAMPLES, seed)
        means, covariances = [], []
        for mean, layers in self._jacobians(x, centred=False):
            shares = (factors.covariance(self._factors[n], a, g, self._prior) for n, a, g in layers)
            means.append(mean)
            covariances.append(sum(shares, torch.zeros(())))
        return Gaussian(torch.cat(means), torch.cat(covariances))

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""
        self._drawn = None, []
        return super().to(device)

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        sizes = {  # of the results that have one row per input
            site.module: math.prod(step.shape[1:])
            for step in traced.steps
            for site in step.sites
            if site.side == "output" and step.shape[:1] == (ROWS,)
        }
        layers = {name: m for name, m in plain_layers(self.network).items() if name in sizes}
        wide = [name for name, m in layers.items() if max(matrix_shape(m)[1:]) > _FACTOR_LIMIT]
        if wide:
            warnings.warn(
                f"KroneckerLaplace leaves {', '.join(wide)} at the trained values: a factor of "
                f"more than {_FACTOR_LIMIT:,} rows is too large to decompose.",
                stacklevel=2,
            )
        self._factors = {name: Constants() for name in layers if name not in wide}
        if not self._factors:
            raise ValueError(
                "KroneckerLaplace found no nn.Linear or convolution that it can cover in the "
                "network's forward pass: use another base method."
            )
        self._activations = sum(sizes[name] * traced.calls[name] for name in self._factors)

    def _chunks(self, x: Tensor, directions: int) -> tuple[Tensor, ...]:
        rows = max(1, _GRADIENTS_AT_ONCE // (directions * self._activations))
        return torch.split(x, rows)

    def _learn_curvature(self, data: batches.Data) -> None:
        random = np.random.RandomState(self.seed)  # one stream, whatever the batch size
        sums: dict[str, factors.Sums] = {}
        for x, _ in self.examples(data):
            assert self._output_size is not None
            exact = self.curvature == "ggn" or self._output_size == 1
            directions = self._hessian_root if exact else partial(self._sampled_gradient, random)
            for chunk in self._chunks(x, self._output_size if exact else 1):
                for name, a, g in differentiate(self.network, self.layers, chunk, directions)[1]:
                    sums.setdefault(name, factors.Sums()).add(a, g)
        layers = plain_layers(self.network)
        self._factors = {n: sums.pop(n).decompose(layers[n].bias is not None) for n in list(sums)}
        self._drawn = None, []

    def _hessian_root(self, outputs: Tensor) -> Tensor:
        """Directions r with Σₖ rₖrₖᵀ = diag(d) − qqᵀ, (k, n, outputs)."""
        d, q = self._hessian(outputs)
        if outputs.shape[1] == 1:
            return (d - q.square()).sqrt()[None]
        identity = torch.eye(outputs.shape[1]).to(d)
        return d.T.sqrt()[:, :, None] * (identity[:, None] - q)

    def _sampled_gradient(self, random: np.random.RandomState, outputs: Tensor) -> Tensor:
        """The gradient of the NLL of a target drawn from the network, (1, n, outputs)."""
        d, q = self._hessian(outputs)
        if self.likelihood == "regression":
            return (d.sqrt() * torch.from_numpy(random.standard_normal(d.shape)).to(d))[None]
        uniform = torch.from_numpy(random.random_sample((len(q), 1))).to(q)
        labels = (q.cumsum(dim=1)[:, :-1] < uniform).sum(dim=1)
        return (q - nn.functional.one_hot(labels, q.shape[1]))[None]

    def _default_prior(self) -> float | None:
        if self.predictive == "sampled":
            self._witnesses = None  # there is nothing to check until `tune`
            return None
        weights = (p for n in self._factors for p in self.network.get_submodule(n).parameters())
        values = (piece for each in self._factors.values() for piece in factors.eigenvalues(each))
        return evidence_prior(values, weights)

    def _require_ready(self, action: str) -> None:
        super()._require_ready(action)
        if self._prior is None:
            raise RuntimeError(
                f"KroneckerLaplace with predictive='sampled' needs tune(validation) or a "
                f"prior_precision before {action}: the marginal likelihood's prior is too wide."
            )

    def _jacobians(
        self, x: Tensor, *, centred: bool
    ) -> Iterator[tuple[Tensor, Iterator[tuple[str, Tensor, Tensor]]]]:
        """Differentiate each output, less their mean if `centred`, a few rows at a time."""
        assert self._output_size is not None
        size = self._output_size
        rows = torch.eye(size, dtype=torch.float64) - (1 / size if centred and size > 1 else 0)
        for chunk in self._chunks(x, size):
            yield differentiate(
                self.network, self.layers, chunk, lambda f: rows[:, None].expand(-1, *f.shape)
            )

    def _sampled(self, x: Tensor, prior: float, samples: int, seed: int) -> Samples:
        if self._drawn[0] != (prior, samples, seed):
            generator = torch.Generator().manual_seed(seed)
            draws = [self._draw(prior, generator) for _ in range(samples)]
            self._drawn = (prior, samples, seed), draws
        return Samples(torch.stack([forward(self.network, x, each) for each in self._drawn[1]]))

    def _draw(self, prior: float, generator: torch.Generator) -> dict[str, Tensor]:
        weights = {}
        for name, factor in self._factors.items():
            layer = self.network.get_submodule(name)
            for kind, noise in factors.draw(factor, prior, generator).items():
                mean = getattr(layer, kind)
                weights[f"{name}.{kind}".lstrip(".")] = mean + noise.reshape(mean.shape).to(mean)
        return weights

    def _validation_outputs(self, data: batches.Data, priors: list[float]) -> Iterator[Cached]:
        inputs, labels = zip(*self.examples(data), strict=True)
        targets, noise = torch.cat(labels), self._noise_std
        if self.predictive == "sampled":
            for prior in priors:
                parts = (self._sampled(x, prior, _SAMPLES, 0) for x in inputs)
                yield Cached.of(parts, targets, noise)
            return
        means, variances = [], []
        for x in inputs:  # one pass gives the variances under all priors
            for mean, layers in self._jacobians(x, centred=noise is None):
                shares = (factors.variances(self._factors[n], a, g, priors) for n, a, g in layers)
                means.append(double(mean).cpu())
                variances.append(sum(shares, torch.zeros(())).cpu())
        for variance in torch.cat(variances).unbind(dim=2):
            total = variance if noise is None else variance + noise.square()
            yield Cached(torch.cat(means)[None], total, targets)
