"""Last-layer Laplace (Kristiadi et al., 2020)."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.bases.laplace.curvature import STRUCTURES, Curvature, CurvatureSums, Full, require_small
from rgpr.bases.laplace.prior import Examples, Laplace, OverWeights, UnderPriors, evidence_prior
from rgpr.bases.laplace.spreads import FactoredSpread, FullSpread
from rgpr.bases.temperature import WithTemperature
from rgpr.checks import choice
from rgpr.formula import Spread, Tempered
from rgpr.intake.data.batches import Data, peeked
from rgpr.intake.network.hooks import Site
from rgpr.intake.passes import Batch, Pass
from rgpr.likelihoods import Likelihood, Numbers
from rgpr.likelihoods.held_out import HeldOut
from rgpr.outputs import Outputs
from rgpr.precision import EXACT, Place
from rgpr.predictor import Predictor
from rgpr.records import joined, mapped
from rgpr.sums.errors import ErrorSums


class LastLayerLaplace(Laplace, WithTemperature):
    """A Gaussian over the weights of the last linear layer.

    The outputs are linear in those weights, so their covariance has a closed form.

    Args:
        network: A trained network whose last layer is an `nn.Linear`.
        likelihood: "classification", "regression" or "multilabel".
        prior_precision: τ of the prior N(0, I/τ). "evidence" maximises the marginal likelihood,
            as in the paper. None tightens that until it shrinks the logits by at most 5 %.
            `tune(validation)` picks it by validation NLL.
        structure: Of the Gauss-Newton matrix: "kron" (up to 16,384 outputs), "full" (up to 8,192
            weights) or "diag".

    Attributes:
        temperature: Divides the logits. It is 1 unless `rgpr.fit` has chosen it.

    Examples:
        >>> base = rgpr.LastLayerLaplace(network).fit(train)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    def __init__(
        self,
        network: nn.Module,
        likelihood: str | None = "classification",
        prior_precision: float | str | None = None,
        structure: str = "kron",
    ) -> None:
        super().__init__(network, likelihood, prior_precision)
        self.structure = choice("structure", structure, STRUCTURES)
        layers = [module for module in self.network.modules() if isinstance(module, nn.Linear)]
        if layers:  # Whichever of them turns out to be the last is at least as large.
            require_small(min(layers, key=lambda layer: layer.weight.numel()), structure)

    def learn(self, data: Data) -> None:
        """Accumulate H and choose τ, in one pass."""
        reader, prior = self.predictor.reader, self._given_prior
        _, examples = peeked(self.examples(data))
        head = reader.traced.required_head(type(self).__name__)
        in_units = prior is None and head.module in reader.traced.table_readers()
        sums = LastLayerSums(self.network, head, reader.likelihood, self.structure, in_units)
        for x, y in examples:
            seen = self.predictor.batch(x).run(head=head)
            reader.finite(seen.outputs)
            sums.add(replace(seen, targets=y))
        posterior, likelihood = sums.finished(prior)
        self._change(posterior=posterior, likelihood=likelihood)

    def _reads_once(self) -> bool:
        return type(self).learn is LastLayerLaplace.learn

    def _under_priors(self, examples: Examples) -> UnderPriors:
        passes = []
        for x, y in examples():
            seen = self.predictor.batch(x).run(head=self._posterior.head)
            passes.append(mapped(replace(seen, targets=y), Tensor.clone))
        return partial(under_priors, joined(passes))


class LastLayer(OverWeights):
    """H is that of the weights in any units that the features and the outputs have."""

    single_pass = linear = True

    head: Site
    curvature: Curvature
    feature_units: Tensor | None = None
    output_units: Tensor | None = None  # Their geometric mean is 1.
    temperature: float = 1.0
    bias: Tensor | None = None
    shared: bool = False  # All classes share one variance, which keeps the network's labels.

    @property
    def light(self) -> bool:  # type: ignore[override]
        return not isinstance(self.curvature, Full)

    def for_noise(self, noise: Tensor) -> Self:
        if self.noise is None:
            return self
        curvature = self.curvature.scaled((self.noise / noise).square())
        return replace(self, curvature=curvature, noise=noise)

    def usual_prior(self, units: Tensor) -> float:
        return (-2 * units.log().mean()).exp().item()

    def placed(self, place: Place) -> Any:
        return Tempered(self.temperature, self.bias, self.head, self.spread()).placed(place)

    def outputs(self, batch: Batch) -> Outputs:
        return self.placed(batch.place).outputs(batch)  # type: ignore[no-any-return]

    def spread(self) -> Spread:
        """The weights' covariance under the prior, as a map from the features."""
        curvature, features = self.curvature, self.feature_units
        variances = 1 / (self.temperature**2 * (curvature.eigenvalues + self.prior))
        outputs = 1 if self.output_units is None else self.output_units[:, None]
        if isinstance(curvature, Full):
            root = (curvature.basis * variances.flatten().sqrt()).transpose(0, 1) * outputs
            return FullSpread(_over(root.flatten(1), features))
        each, correlated = self._by_output(variances, curvature.output_basis, outputs)
        if curvature.input_basis is None:
            return FactoredSpread(None, _over(_over(each.T, features), features), correlated)
        return FactoredSpread(_over(curvature.input_basis, features), each.T, correlated)

    def _by_output(
        self, variances: Tensor, basis: Tensor | None, units: Tensor | int
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """From the variances along the outputs' eigenvectors to those that a prediction needs."""
        if basis is None or len(basis) == 1:
            return variances.mean(dim=0, keepdim=True) if self.shared else variances * units**2, ()
        basis = basis.double() * units
        if self.shared:  # Eq. 2 sees as much of this on average. It ignores a shift of all logits.
            weights = (1 - basis.sum(dim=0).square() / len(basis)) / (len(basis) - 1)
            return weights.clamp(min=0)[None] @ variances, ()
        centred = basis - basis.mean(dim=0)
        each = [basis.square() @ variances, centred.square() @ variances, variances]
        return torch.cat(each), (basis,)


def _over(matrix: Tensor, units: Tensor | None) -> Tensor:
    """With each feature's row divided by its unit. A last row for the bias stays as it is."""
    if units is None:
        return matrix
    return matrix / functional.pad(units, (0, len(matrix) - len(units)), value=1.0)[:, None]


class LastLayerSums:
    """All that last-layer Laplace learns from training passes. See `CurvatureSums`."""

    def __init__(
        self,
        network: nn.Module,
        head: Site,
        likelihood: Likelihood,
        structure: str,
        in_units: bool,
        exact: bool = True,
    ) -> None:
        layer = network.get_submodule(head.module)
        assert isinstance(layer, nn.Linear)
        self._layer, self._head, self._likelihood = layer, head, likelihood
        self._curvature = CurvatureSums(likelihood, layer, structure, in_units, exact)
        self._errors = ErrorSums() if isinstance(likelihood, Numbers) else None

    def add(self, seen: Pass) -> None:
        self._curvature.add(seen)
        if self._errors is not None and seen.targets is not None:
            self._errors.add(seen.outputs, seen.targets)

    def finished(self, prior: float | None) -> tuple[LastLayer, Likelihood]:
        """With this prior, or else with the one that has the highest marginal likelihood."""
        curvature, units = self._curvature.finished()
        found = LastLayer(prior or 1.0, None, self._head, curvature, units)
        likelihood, usual = self._likelihood, 1.0
        if self._errors is not None:
            noise, targets = self._errors.sizes()
            relative = torch.ones_like(noise) if prior else targets / targets.log().mean().exp()
            # H was summed at a noise of 1, which in these units of the outputs is `relative`.
            found = replace(found, noise=relative, output_units=relative).for_noise(noise)
            likelihood, usual = Numbers(noise), found.usual_prior(targets)
        if prior is None:
            values = found.curvature.eigenvalues
            found = replace(found, prior=evidence_prior([values], self._weights(found), usual))
        return found, likelihood

    def _weights(self, posterior: LastLayer) -> list[Tensor]:
        features, outputs = (
            1 if units is None else units
            for units in (posterior.feature_units, posterior.output_units)
        )
        weights = [(EXACT(self._layer.weight) * features).T]
        if self._layer.bias is not None:
            weights.append(EXACT(self._layer.bias))
        return [each / outputs for each in weights]


def under_priors(seen: Pass, predictor: Predictor, priors: list[float]) -> Iterator[HeldOut]:
    """The outputs for a pass under each of the priors."""
    posterior: Any = predictor.posterior
    assert seen.features is not None
    mean, features = EXACT(seen.outputs), EXACT(seen.features)
    if posterior.bias is not None:
        mean = mean + posterior.bias
    mean, squares = mean / posterior.temperature, None
    for prior in priors:
        spread = replace(posterior, prior=prior).spread()
        if isinstance(spread, FactoredSpread):
            if squares is None:  # The costly part is the same under all priors.
                squares = spread.placed(EXACT).squares(features)
            outputs = spread.from_squares(mean, squares)
        else:
            outputs = spread.around(mean, features)
        yield HeldOut.of(predictor.likelihood, [outputs], seen.targets)
