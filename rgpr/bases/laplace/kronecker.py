"""Kronecker-factored Laplace over all layers (Ritter et al., 2018)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from rgpr.bases.laplace.all_layers import Linearized, Sampled, chunks
from rgpr.bases.laplace.factors import Factors, FactorSums
from rgpr.bases.laplace.layers import differentiate, matrix_shape, plain_layers
from rgpr.bases.laplace.prior import Examples, Laplace, UnderPriors, evidence_prior
from rgpr.bases.method import outputs_on
from rgpr.bases.table_units import TableUnits
from rgpr.checks import choice, count, warn
from rgpr.intake.data import padding
from rgpr.intake.data.batches import Data, peeked
from rgpr.intake.data.inputs import Example
from rgpr.intake.network.trials import padding_rules
from rgpr.likelihoods import Classes, Numbers
from rgpr.likelihoods.held_out import HeldOut
from rgpr.precision import EXACT, double
from rgpr.predictor import Predictor

_FACTOR_LIMIT = 8192  # rows of a Kronecker factor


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

    @property
    def layers(self) -> list[str]:
        """The names of the layers that the Gaussian covers."""
        return list(getattr(self._posterior, "factors", ()))

    @property
    def fixed_layers(self) -> list[str]:
        """The names of the modules with parameters that keep their trained values."""
        modules = self.network.named_modules()
        return [name for name, m in modules if name not in self.layers and [*m.parameters(False)]]

    def learn(self, data: Data) -> None:
        """Estimate the noise of a regression, accumulate H, and choose τ."""
        reader, prior, target_units = self.predictor.reader, self._given_prior, None
        if self.likelihood == Numbers.NAME:
            noise, target_units = self._errors(self.examples(data)).sizes()
            self._change(likelihood=Numbers(noise))
        columns = TableUnits(reader)
        examples = self.examples(data)
        sums, activations = self._sums(examples if prior else columns.measuring(examples))
        head = None if prior else reader.traced.head
        factors: dict[str, Factors] = {}
        weights = []
        for name in list(sums):
            layer: Any = self.network.get_submodule(name)
            reads, gives = columns.read_by(name), target_units if head and name == head[0] else None
            factors[name] = sums.pop(name).finished(layer.bias is not None, reads, gives)
            weights += _in_units(layer, reads, gives)
        if prior is None:
            eigenvalues = [piece for each in factors.values() for piece in each.eigenvalues()]
            prior = evidence_prior(eigenvalues, weights)
        kind = Linearized if self.predictive == "linearized" else Sampled
        self._change(posterior=kind(prior, self.noise_std, factors, activations))

    def exportable(self, action: str) -> NoReturn:
        """Even the linearised predictive needs a backward pass for each output."""
        raise TypeError(
            "KroneckerLaplace has no module(), since it needs more than one pass of its network. "
            "Use predict(), or LastLayerLaplace."
        )

    def _reads_once(self) -> bool:
        return type(self).learn is KroneckerLaplace.learn and self.likelihood != Numbers.NAME

    def _covered(self) -> dict[str, int]:
        """The layers to cover, each with the size of its results for one row."""
        traced = self.predictor.reader.traced
        if self.predictive == "linearized" and traced.outputs[0].numel() > _FACTOR_LIMIT:
            raise ValueError(
                f"The linearised predictive is limited to {_FACTOR_LIMIT:,} outputs: use "
                'predictive="sampled", or LastLayerLaplace with structure="diag".'
            )
        sizes = {
            site.module: math.prod(step.shape[1:]) * traced.calls[site.module]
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
        if len(wide) == len(layers):
            raise ValueError(
                "KroneckerLaplace found no nn.Linear or convolution that it can cover in the "
                "network's forward pass: use another base method."
            )
        return {name: sizes[name] for name in layers if name not in wide}

    def _sums(self, examples: Iterator[Example]) -> tuple[dict[str, FactorSums], int]:
        """Each layer's sums, and the size of all their results for one row."""
        (first, _), examples = peeked(examples)
        reader, layers = self.predictor.reader, self._covered()
        rules = padding_rules(self.network, first, reader.traced)
        exact = self.curvature == "ggn" or reader.schema.outputs == 1
        random = np.random.RandomState(self.seed)  # One stream serves, whatever the batch size.
        directions = self._hessian_root if exact else partial(self._drawn_gradient, random)
        activations = sum(layers.values())
        size = activations * (reader.schema.outputs if exact else 1)
        sums: dict[str, FactorSums] = {}
        for x, _ in examples:
            for batch in chunks(self.predictor.batch(x), size):
                real = padding.real_positions(rules, batch.x)
                for name, a, g in differentiate(batch, layers, directions)[1]:
                    sums.setdefault(name, FactorSums()).add(a, g, _tokens(real, a))
        return sums, activations

    def _hessian_root(self, outputs: Tensor) -> Tensor:
        """Directions r with Σₖ rₖrₖᵀ = diag(d) − qqᵀ, (k, n, outputs)."""
        d, q = self.predictor.likelihood.hessian(self.predictor.reader.finite(double(outputs)))
        if outputs.shape[1] == 1:
            return (d - q.square()).sqrt()[None]
        identity = torch.eye(outputs.shape[1]).to(d)
        return d.T.sqrt()[:, :, None] * (identity[:, None] - q)

    def _drawn_gradient(self, random: np.random.RandomState, outputs: Tensor) -> Tensor:
        """The gradient of the NLL of a target drawn from the network, (1, n, outputs)."""
        outputs = self.predictor.reader.finite(double(outputs))
        return self.predictor.likelihood.drawn_gradient(outputs, random)[None]

    def _under_priors(self, examples: Examples) -> UnderPriors:
        return partial(_linearized if self.predictive == "linearized" else _sampled, examples)


def _sampled(examples: Examples, predictor: Predictor, priors: list[float]) -> Iterator[HeldOut]:
    posterior: Any = predictor.posterior
    for prior in priors:
        yield outputs_on(predictor.changed(posterior=replace(posterior, prior=prior)), examples())


def _linearized(examples: Examples, predictor: Predictor, priors: list[float]) -> Iterator[HeldOut]:
    """One pass gives the variances under all priors."""
    posterior = predictor.posterior.placed(predictor.reader.place())
    centred = isinstance(predictor.likelihood, Classes)
    means, variances, targets = [], [], []
    for x, y in examples():
        targets.append(y)
        for mean, layers in posterior.jacobians(predictor.batch(x), centred=centred):
            shares = [posterior.factors[name].variances(a, g, priors) for name, a, g in layers]
            means.append(EXACT(mean))
            variances.append(EXACT(torch.stack(shares).sum(dim=0)))
    for variance in torch.cat(variances).unbind(dim=2):
        yield HeldOut(predictor.likelihood, torch.cat(means)[None], variance, torch.cat(targets))


def _in_units(layer: Any, columns: Tensor | None, targets: Tensor | None) -> list[Tensor]:
    """A layer's weights, in the units of what it reads and of what it gives."""
    weight = EXACT(layer.weight).flatten(1)
    weights = [(weight if columns is None else weight * columns).T]
    if layer.bias is not None:
        weights.append(EXACT(layer.bias))
    return weights if targets is None else [each / targets for each in weights]


def _tokens(real: Tensor | None, patches: Tensor) -> Tensor | None:
    """Which of a layer's positions are not padding, if it runs on the tokens of a padded batch."""
    positions = patches.shape[-1]
    if real is None or positions == 1:
        return None
    fits = positions >= real.max() if real.ndim == 1 else positions == real.shape[1]
    return padding.aligned(real, patches.device, positions) if fits else None
