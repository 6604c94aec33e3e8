"""Kronecker-factored Laplace over all layers (Ritter et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count, warn
from rgpr._core.constants import Constants
from rgpr._core.precision import double
from rgpr._passes.data import batches, nested, padding
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.measuring import padding_rules
from rgpr._passes.network.running import forward
from rgpr._passes.network.tracing import Trace, trace
from rgpr.likelihoods.outputs import Gaussian, Outputs, Samples
from rgpr.likelihoods.scoring import Cached
from rgpr.posteriors.laplace import factors
from rgpr.posteriors.laplace.layers import differentiate, matrix_shape, plain_layers
from rgpr.posteriors.laplace.prior import Examples, Laplace, evidence_prior

_FACTOR_LIMIT = 8192  # rows of a Kronecker factor
_GRADIENTS_AT_ONCE = 2**24  # numbers
_SAMPLES = 20


class KroneckerLaplace(Laplace):
    """A Gaussian over the weights of every linear and convolutional layer, one block per layer.

    Args:
        network: A trained network.
        likelihood: "classification", "regression" or "multilabel".
        prior_precision: τ of the prior N(0, I/τ). "evidence" maximises the marginal likelihood,
            which is far too wide over all layers. None tightens that until it shrinks the
            logits by at most 5 %. `tune(validation)` picks it by validation NLL.
        predictive: "linearized" is eq. 1, at one backward pass per output. "sampled" runs the
            network with weight samples, 20 unless `predict` says otherwise.
        curvature: "fisher" draws one label per example from the network. "ggn" is the exact
            expectation, at one backward pass per output; it is always used for a single output.
        seed: For those labels.

    Attributes:
        layers: After `fit`, the layers that the Gaussian covers.
        fixed_layers: The other modules with parameters, such as BatchNorm, which keep their values.

    Examples:
        >>> base = rgpr.KroneckerLaplace(network).fit(train).tune(validation)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    _ARGUMENTS = ("likelihood", "predictive", "curvature", "seed")
    _STATE = (*Laplace._STATE, "_factors", "_activations")

    def __init__(
        self,
        network: nn.Module,
        likelihood: str = "classification",
        prior_precision: float | str | None = None,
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

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Outputs:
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
        if self.predictive == "linearized" and traced.outputs.shape[1] > _FACTOR_LIMIT:
            raise ValueError(
                f"The linearised predictive is limited to {_FACTOR_LIMIT:,} outputs: use "
                'predictive="sampled", or LastLayerLaplace with structure="diag".'
            )
        self._head = traced.features.module if traced.features and traced.ends_linearly else None
        sizes = {  # of the results that have one row per input
            site.module: math.prod(step.shape[1:])
            for step in traced.steps
            for site in step.sites
            if site.side == "output" and step.rows == 0
        }
        layers = {name: m for name, m in plain_layers(self.network).items() if name in sizes}
        wide = [name for name, m in layers.items() if max(matrix_shape(m)[1:]) > _FACTOR_LIMIT]
        if wide:
            warn(
                f"KroneckerLaplace leaves {', '.join(wide)} at the trained values: a factor of "
                f"more than {_FACTOR_LIMIT:,} rows is too large to decompose."
            )
        self._factors = {name: Constants() for name in layers if name not in wide}
        if not self._factors:
            raise ValueError(
                "KroneckerLaplace found no nn.Linear or convolution that it can cover in the "
                "network's forward pass: use another base method."
            )
        self._activations = sum(sizes[name] * traced.calls[name] for name in self._factors)

    def _chunks(self, x: Inputs, directions: int) -> Iterator[Inputs]:
        return nested.split(x, max(1, _GRADIENTS_AT_ONCE // (directions * self._activations)))

    def learn(self, data: batches.Data) -> None:
        """Estimate the noise of a regression, accumulate H, and choose τ."""
        units = None
        if self._family.HAS_NOISE:
            residuals = self._residuals(self.examples(data))
            self._noise_std = self._curvature_noise = residuals.size
            units = None if self._given_prior else residuals.units
        self._learn_curvature(data, units)
        self._prior = self._given_prior or self._evidence_prior(units)

    def _logit_factor(self) -> float | None:
        """Only the linearised predictive keeps the network's outputs as its mean."""
        return 1.0 if self.predictive == "linearized" else None

    def _reads_once(self) -> bool:
        return not self._family.HAS_NOISE

    def _learn_curvature(self, data: batches.Data, units: Tensor | None) -> None:
        random = np.random.RandomState(self.seed)  # one stream, whatever the batch size
        sums: dict[str, factors.Sums] = {}
        rules: list[padding.Rule] = []
        for x, _ in self.examples(data):
            self._columns.note(x)
            size = self._schema.outputs or 1
            rules = rules or padding_rules(self.network, x, trace(self.network, x))
            exact = self.curvature == "ggn" or size == 1
            directions = self._hessian_root if exact else partial(self._sampled_gradient, random)
            for chunk in self._chunks(x, size if exact else 1):
                real = padding.real_positions(rules, chunk)
                for name, a, g in differentiate(self.network, self.layers, chunk, directions)[1]:
                    sums.setdefault(name, factors.Sums()).add(a, g, _tokens(real, a))
        layers = plain_layers(self.network)
        self._factors = {
            name: sums.pop(name).decompose(layers[name].bias is not None, *self._units(name, units))
            for name in list(sums)
        }
        self._drawn = None, []

    def _units(self, layer: str, targets: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Those of what the layer reads and of what it gives, where the user has chosen them."""
        return self._columns.read_by(layer), targets if layer == self._head else None

    def _scale_curvature(self, shares: Tensor) -> None:
        """The hidden layers' factors mix the outputs, so all get the geometric mean."""
        factor, scaled = shares.log().mean().exp(), ("output_values", "bias_values")
        self._factors = {
            name: Constants({key: factor * v if key in scaled else v for key, v in parts.items()})
            for name, parts in self._factors.items()
        }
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
        return self._family.drawn_gradient(*self._hessian(outputs), random)[None]

    def _evidence_prior(self, units: Tensor | None) -> float:
        weights = []
        for name in self._factors:
            layer: Any = self.network.get_submodule(name)
            columns, targets = (1 if unit is None else unit for unit in self._units(name, units))
            weights.append((double(layer.weight).cpu().flatten(1) * columns).T / targets)
            weights += [] if layer.bias is None else [double(layer.bias).cpu() / targets]
        values = (piece for each in self._factors.values() for piece in factors.eigenvalues(each))
        return evidence_prior(values, weights)

    def _for_export(self) -> NoReturn:
        """Even the linearised predictive needs a backward pass for each output."""
        raise TypeError(
            "KroneckerLaplace has no module(), since it needs more than one pass of its network. "
            "Use predict(), or LastLayerLaplace."
        )

    def _jacobians(
        self, x: Inputs, *, centred: bool
    ) -> Iterator[tuple[Tensor, Iterator[tuple[str, Tensor, Tensor]]]]:
        """Differentiate each output, less their mean if `centred`, a few rows at a time."""
        assert self._schema.outputs is not None
        size = self._schema.outputs
        rows = torch.eye(size, dtype=torch.float64) - (1 / size if centred and size > 1 else 0)
        for chunk in self._chunks(x, size):
            yield differentiate(
                self.network, self.layers, chunk, lambda f: rows[:, None].expand(-1, *f.shape)
            )

    def _sampled(self, x: Inputs, prior: float, samples: int, seed: int) -> Samples:
        key, draws = self._drawn
        if key != (prior, samples, seed):
            generator = torch.Generator().manual_seed(seed)
            draws = [self._draw(prior, generator) for _ in range(samples)]
            self._drawn = (prior, samples, seed), draws
        return Samples(torch.stack([forward(self.network, x, each) for each in draws]))

    def _draw(self, prior: float, generator: torch.Generator) -> dict[str, Tensor]:
        weights = {}
        for name, factor in self._factors.items():
            layer = self.network.get_submodule(name)
            for kind, noise in factors.draw(factor, prior, generator).items():
                mean = getattr(layer, kind)
                weights[f"{name}.{kind}".lstrip(".")] = mean + noise.reshape(mean.shape).to(mean)
        return weights

    def _validation_outputs(self, examples: Examples, priors: list[float]) -> Iterator[Cached]:
        noise = self._noise_std
        if self.predictive == "sampled":
            for prior in priors:
                pairs = [(self._sampled(x, prior, _SAMPLES, 0), y) for x, y in examples()]
                yield Cached.of(
                    self._family,
                    (each for each, _ in pairs),
                    torch.cat([y for _, y in pairs]),
                    noise,
                )
            return
        means, variances, labels = [], [], []
        for x, y in examples():  # one pass gives the variances under all priors
            labels.append(y)
            for mean, layers in self._jacobians(x, centred=self._family.HAS_CLASSES):
                shares = (factors.variances(self._factors[n], a, g, priors) for n, a, g in layers)
                means.append(double(mean).cpu())
                variances.append(sum(shares, torch.zeros(())).cpu())
        for variance in torch.cat(variances).unbind(dim=2):
            total = variance if noise is None else variance + noise.square()
            yield Cached(self._family, torch.cat(means)[None], total, torch.cat(labels))


def _tokens(real: Tensor | None, patches: Tensor) -> Tensor | None:
    """Which of a layer's positions are not padding, if it runs on the tokens of a padded batch."""
    positions = patches.shape[-1]
    if real is None or positions == 1:
        return None
    fits = positions >= real.max() if real.ndim == 1 else positions == real.shape[1]
    return padding.aligned(real, patches, positions, 0) if fits else None
