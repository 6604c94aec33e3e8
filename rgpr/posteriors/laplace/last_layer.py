"""Last-layer Laplace (Kristiadi et al., 2020)."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice
from rgpr._core.constants import Constants
from rgpr._core.precision import double, result, widening, working
from rgpr._passes.data import batches
from rgpr._passes.network.hooks import Site
from rgpr._passes.network.tracing import Trace
from rgpr._passes.record import Pass
from rgpr.likelihoods.noise import Residuals
from rgpr.likelihoods.outputs import Gaussian
from rgpr.likelihoods.scoring import Cached
from rgpr.posteriors.laplace.curvature import Curvature
from rgpr.posteriors.laplace.prior import Examples, Laplace, evidence_prior
from rgpr.posteriors.laplace.structures import STRUCTURES, require_small, variances
from rgpr.posteriors.one_pass import OnePassMethod
from rgpr.statistics.statistic import Statistic

_NEGLIGIBLE = 1e-4  # a variance of the tempered logits


class LastLayerLaplace(Laplace, OnePassMethod):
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

    _ARGUMENTS = ("likelihood", "structure")
    _STATE = (
        *Laplace._STATE,
        "_head",
        "_curvature",
        "_output_units",
        "_column_units",
        "temperature",
        "_isotropic",
    )
    temperature = 1.0
    _head: Site
    _in_units = False  # whether the features are measured as a table's columns are
    _exact = True  # whether H keeps its full rank however wide the layer is
    _isotropic = False  # whether all classes share one variance, which keeps the network's labels
    # H is of the weights in these units. Those of the outputs have a geometric mean of 1.
    _output_units: Tensor | None = None
    _column_units: Tensor | None = None
    _prepared: tuple[object, Constants, Constants] | None = None  # see `_posterior`

    def __init__(
        self,
        network: nn.Module,
        likelihood: str | None = "classification",
        prior_precision: float | str | None = None,
        structure: str = "kron",
    ) -> None:
        super().__init__(network, likelihood, prior_precision)
        self.structure = choice("structure", structure, STRUCTURES)
        self._head, self._curvature = Site("", 0, "input"), Constants()
        layers = [module for module in self.network.modules() if isinstance(module, nn.Linear)]
        if layers:  # whichever of them turns out to be the last
            require_small(min(layers, key=lambda layer: layer.weight.numel()), structure)

    def learn(self, data: batches.Data) -> None:
        """Accumulate H and choose τ, in one pass."""
        passes = self._passes(data)
        first = [next(passes)]  # which shows where the last layer is
        curvature = self._statistic()
        for seen in chain([first.pop()], passes):
            self._reader.finite(seen.outputs)
            curvature.update(seen)
        self._finalize(curvature)

    def _read_features_at(self, head: Site, *, in_units: bool) -> None:
        self._head, self._in_units = head, in_units
        require_small(self._layer, self.structure)

    def _statistic(self) -> Curvature:
        bias = self._layer.bias is not None
        return Curvature(
            self._family, self.structure, bias=bias, in_units=self._in_units, exact=self._exact
        )

    def _finalize(self, statistic: Statistic) -> None:
        assert isinstance(statistic, Curvature)
        super()._finalize(statistic)
        self._curvature, self._column_units = Constants(statistic), statistic.units
        self.temperature, self._isotropic, self._prepared, units = 1.0, False, None, None
        if statistic.residuals is not None:
            residuals = statistic.residuals.finalized()
            self._noise_std = self._curvature_noise = residuals.size
            units = None if self._given_prior else residuals.units
            several = units is not None and len(units) > 1
            self._output_units = (
                units / units.log().mean().exp() if units is not None and several else None
            )
            relative = 1 if self._output_units is None else self._output_units
            self._scale_curvature((relative / residuals.size).square())
        self._prior = self._given_prior or self._evidence_prior(units)

    def _tune_on(self, held_out: Pass) -> None:
        """A regression's prior and noise, or a classifier's prior and temperature together.

        The tightest prior leaves next to no variance, so this is never worse than the temperature
        alone. From then on all classes share one variance, so that no label changes.
        """
        if self._family.HAS_NOISE:
            errors = Residuals.of([(self._reader.finite(held_out.outputs), held_out.known_targets)])
            self._choose_prior(errors, partial(self._under_priors, held_out))
            return
        self.temperature, self._isotropic, self._prepared = 1.0, self._family.HAS_CLASSES, None
        found, rows = list[tuple[float, float, float]](), self._cached(held_out).ordinary()
        held_out = held_out if rows.all() else held_out[rows.nonzero()[:, 0]]
        priors, temperature = [10.0**power for power in (20, *range(8, -5, -1))], 1.0
        for prior, cached in zip(priors, self._under_priors(held_out, priors), strict=True):
            if found and cached.variance.max() < _NEGLIGIBLE * temperature**2:
                continue  # it is the same as the first
            temperature, loss = cached.best_temperature(temperature)
            self._reader.finite(torch.tensor(loss))
            if found and loss > min(found)[0] + 0.1:
                break
            found.append((loss, -prior, temperature))
        # The tightest that is about as good as the best, which may owe its lead to chance.
        _, negated, self.temperature = next(f for f in found if f[0] <= min(found)[0] + 0.002)
        self._prior, self._tuned = -negated, True

    def _logit_factor(self) -> float:
        """The inverse temperature."""
        return 1 / self.temperature

    def _settings(self) -> object:
        """The temperature can be assigned too."""
        return super()._settings(), self.temperature

    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        """The posterior under the present prior is enough."""
        assert self._prior is not None
        slim, network, device = super()._for_export()
        slim._prepared = None
        slim._posterior(self._prior, drawing=False)
        slim._curvature = Constants()
        return slim, network, device

    def _restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `_entry`."""
        super()._restore(state)
        self._head = Site(*self._head)

    @property
    def _layer(self) -> nn.Linear:
        layer = self.network.get_submodule(self._head.module)
        assert isinstance(layer, nn.Linear)
        return layer

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        head = traced.head(type(self).__name__)
        self._read_features_at(head, in_units=head.module in self._columns.readers)

    def _reads_once(self) -> bool:
        return True

    def _scale_curvature(self, shares: Tensor) -> None:
        self._curvature = STRUCTURES[self.structure].scaled(self._curvature, shares)
        self._prepared = None

    def _prior_unit(self, units: Tensor | None) -> float:
        return 1.0 if units is None else (-2 * units.log().mean()).exp().item()

    def _evidence_prior(self, units: Tensor | None) -> float:
        layer, outputs, columns = self._layer, self._output_units, self._column_units
        weights = double(layer.weight).cpu() * (1 if columns is None else columns)
        if layer.bias is not None:
            weights = torch.cat([weights, double(layer.bias).cpu()[:, None]], dim=1)
        weights = weights if outputs is None else weights / outputs[:, None]
        return evidence_prior([self._curvature["eigenvalues"]], [weights], self._prior_unit(units))

    def _posterior(self, prior: float, *, drawing: bool = True) -> tuple[Constants, Constants]:
        """What a prediction needs under this prior, and the units. The latest is kept."""
        prepared = self._prepared
        if prepared is None or prepared[0] != (prior, self.temperature):
            size, square = self._layer.in_features, self.temperature**2  # which divides Σ
            scaled = self._curvature.replaced(eigenvalues=square * self._curvature["eigenvalues"])
            structure: Any = STRUCTURES[self.structure]
            posterior = (
                structure.shared(scaled, square * prior, size)
                if self._isotropic
                else structure.posterior(scaled, square * prior, size, drawing)
            )
            units = {"outputs": self._output_units, "columns": self._column_units}
            known = Constants({name: unit for name, unit in units.items() if unit is not None})
            prepared = self._prepared = (prior, self.temperature), posterior, known
        return prepared[1:]

    def _gaussian(self, seen: Pass, prior: float | None = None) -> Gaussian:
        posterior, units = self._posterior(prior or self._prior or 0.0)
        mean = seen.outputs if self.temperature == 1 else result(seen.outputs) / self.temperature
        if self._isotropic:
            return Gaussian(mean, variances(posterior, self._squares(seen, posterior, units)))
        features = self._features(seen, units)
        found = STRUCTURES[self.structure].gaussian(posterior, features, mean, self._curvature)
        if self._output_units is None:
            return found
        return Gaussian(mean, found.variance * units.like("outputs", found.variance).square())

    def _features(self, seen: Pass, units: Constants) -> Tensor:
        assert seen.features is not None
        features = working(seen.features)
        return (
            features if self._column_units is None else features / units.like("columns", features)
        )

    def _squares(self, seen: Pass, posterior: Constants, units: Constants) -> Tensor:
        structure: Any = STRUCTURES[self.structure]
        return structure.squares(posterior, self._features(seen, units))  # type: ignore[no-any-return]

    def _validation_outputs(self, examples: Examples, priors: list[float]) -> Iterator[Cached]:
        return self._under_priors(
            Pass.joined(self._run(x, y).copied() for x, y in examples()), priors
        )

    def _under_priors(self, seen: Pass, priors: list[float]) -> Iterator[Cached]:
        if not self._isotropic:
            for prior in priors:
                whole, _ = widening(partial(self._gaussian, seen, prior), lambda g: g.variance)
                yield Cached.of(self._family, [whole], seen.targets, self._noise_std)
            return
        posterior, units = self._posterior(priors[0])  # the costly part is the same for all
        squares, _ = widening(partial(self._squares, seen, posterior, units), lambda each: each)
        mean = result(seen.outputs) / self.temperature
        for prior in priors:
            gaussian = Gaussian(mean, variances(self._posterior(prior)[0], squares))
            yield Cached(self._family, *self._family.moments(gaussian, None), seen.targets)
