"""RGPR: a base method plus the prior variance of infinitely many ReLU features."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count, positive, warn
from rgpr._core.constants import Constants
from rgpr._core.outputs import Outputs
from rgpr._core.precision import MODE, result, widening
from rgpr._data import batches
from rgpr._data.nested import Inputs
from rgpr._data.padding import Rule
from rgpr._data.seen import Seen
from rgpr._network.hooks import Site
from rgpr._storage.file import Entry
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.intake import Intake
from rgpr.posteriors.model import Answer, Model
from rgpr.residual import certificate, options, radial_tuning, tuning
from rgpr.residual.outliers import Outliers
from rgpr.residual.screening import screened_inputs
from rgpr.residual.spaces import SPACES
from rgpr.residual.spaces.radial import Radial
from rgpr.residual.taps import Plan, Tap, plan
from rgpr.residual.term import Learner, Term
from rgpr.residual.views import View


class RGPR(Model):
    """Adds Σₗ σₗ²·k(hₗ, hₗ) to the variance of each of a base method's outputs (eq. 8).

    k is the double-sided cubic spline kernel and hₗ the activations at tap l. The sum grows with
    the cube of the distance from the data, so a classifier's confidence falls to 1/C there.

    Args:
        base: A fitted base method. It is never changed.
        layers: The taps: "input", "features" (the input of the last linear layer) and names of
            modules, for their outputs. None takes the inputs and the features, and between them
            four blocks of a transformer, the end of each stage of a CNN, or each hidden layer of
            an MLP. Token ids are never tapped. After `fit` it shows the choice.
        variance: σ², as one number or one per tap. "auto" gives the taps equal shares that add,
            on average over the fitted data, 0.1 to the logit variance; in regression 2 % of
            each output's variance under the base, or up to 1 % of the noise's if that is tiny.
        taps: What the kernel sees: "standardized" activations as in the paper's experiments,
            "raw" ones as in its formulas, or one of this project's extensions: "whitened" ones, or
            the one distance of "radial", which `rgpr.fit` uses. That has a single σ².

    Examples:
        >>> base = rgpr.LastLayerLaplace(network).fit(train)
        >>> paper = rgpr.RGPR(base, variance=1.0).fit(train)
        >>> round(paper.predict(1e9 * x).confidence.max().item(), 2)  # 1/C, for three classes
        0.33
    """

    _DETECTS = True
    _ARGUMENTS = ("taps",)
    _STATE = (*Model._STATE, "_given_layers", "_given_variance", "_variances", "_shares", "_scales")
    _plan: Plan | None = None
    _variances: Tensor | None = None
    _shares: Tensor | None = None  # of the residual, for each output of a regression
    _scales: Constants | None = None  # of radial taps
    _term: Term | None = None  # made from all of these by `_set_variances`

    def __init__(
        self,
        base: BaseMethod,
        layers: Sequence[str] | None = None,
        variance: float | Sequence[float] | str = "auto",
        taps: str = "standardized",
    ) -> None:
        if not isinstance(base, BaseMethod):
            raise TypeError(
                f"RGPR takes a base method, not a {type(base).__name__}. Wrap a network first, as "
                "in rgpr.LastLayerLaplace(network).fit(train), or use rgpr.from_laplace."
            )
        self.base, self.likelihood, self.thread_safe = base, base.likelihood, base.thread_safe
        self.single_pass = base.single_pass
        self.taps = choice("taps", taps, SPACES)
        self._given_layers = options.checked_layers(layers)
        self._given_variance = options.checked_variance(variance)
        self._constants: list[Constants] = []

    def __repr__(self) -> str:
        """The base and the taps."""
        return f"RGPR({self.base!r}, layers={self.layers!r}, taps={self.taps!r})"

    @property
    def layers(self) -> list[str] | None:
        """The names of the taps."""
        return [tap.name for tap in self._plan.taps] if self._plan else self._given_layers

    @property
    def variance(self) -> float | list[float] | str:
        """Each tap's σ² once fitted. Numbers can be assigned without fitting again."""
        if self._variances is None:
            return self._given_variance
        return self._variances.item() if self.taps == "radial" else self._variances.tolist()

    @variance.setter
    def variance(self, value: float | Sequence[float]) -> None:
        checked = options.checked_variance(value)
        if isinstance(checked, str):
            raise ValueError("Only numbers can be assigned: for 'auto', fit a new RGPR.")
        if self._plan:
            self._set_variances(self._per_tap(checked), self._shares)
        self._given_variance, self._tuned = checked, False

    @property
    def noise_std(self) -> Tensor | None:
        """The base's observation noise."""
        return self.base.noise_std

    def fit(self, data: batches.Data) -> Self:
        """Learn where the training data lie at each tap. Inputs alone will do.

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Examples:
            >>> rgpr.RGPR(rgpr.PointEstimate(network)).fit(train).layers
            ['input', 'features']
        """
        self.base.require_ready("RGPR can be fitted on it")
        given, intake = self._given_variance, self.intake
        radial = self.taps == "radial"
        data = batches.repeatable(data) if given == "auto" or radial else data  # for a second pass
        with self._updating("Fitting") as draft:
            inputs = intake.inputs(data)
            first = next(inputs)
            draft._plan = plan(self.base.mean_network, first, self._given_layers)
            variances = None if isinstance(given, str) else draft._per_tap(given)
            learner = Learner(draft._plan, SPACES[self.taps], self.base)
            draft._seen = Seen()
            for x in screened_inputs(chain([first], inputs), draft._plan, draft._seen):
                learner.add(x)
            del first, x
            draft._constants, draft._scales = learner.constants(), None
            if radial:  # on a scale that `tune` will correct, since training rows look too familiar
                term = draft._unit_term()
                parts = [draft._outputs_and_kernels(term, x, 0) for x in draft._screened(data)]
                draft._scale_radial(draft._tapped(parts, None), variances)
            else:
                draft._set_variances(
                    *(draft._automatic(data) if variances is None else (variances, None))
                )
            draft._note_weights()
            if self._tuned:
                warn("fit() has undone RGPR's tuning: call tune() again, or assign model.variance.")
            draft._tuned = False
        return self

    def tune(
        self,
        validation: batches.Data,
        outliers: batches.Data | None = None,
        objective: str | None = None,
        *,
        trade_off: float | None = None,
        nll_tolerance: float | None = 0.01,
        seed: int = 0,
    ) -> Self:
        """Choose each tap's σ². The data pass through the network once, a batch at a time.

        Radial taps need no outliers. They take the largest σ² that raises the validation NLL by at
        most `nll_tolerance`, and a classifier's by at most 5 %.

        Args:
            validation: Held-out inliers with targets.
            outliers: Inputs to be unsure about; never the ones you evaluate on. By default they
                are made from the validation inputs: the paper's Noise set for images,
                random tokens for texts, and uniform draws within each column's range otherwise.
            objective: "entropy" (eq. 12, the default for classification), "nll" (the only one for
                regression) or "ood" (the NLL − λ·the outliers' mean log-probability).
            trade_off: λ; by default 1 for "entropy" and 0.5 for "ood".
            nll_tolerance: Afterwards, shrink all variances until the validation NLL is at most
                this much above the base's. None turns that off, as in the paper.
            seed: For the default outliers and a sampled base.

        Examples:
            >>> base = rgpr.LastLayerLaplace(network).fit(train)
            >>> tuned = rgpr.RGPR(base, taps="whitened").fit(train).tune(validation)
            >>> len(tuned.variance) == len(tuned.layers)  # one σ² for each tap
            True
        """
        self.require_ready("tune()")
        regression, radial = self.likelihood == "regression", self.taps == "radial"
        kind = {"outliers": outliers is not None, "regression": regression, "radial": radial}
        name, weight = options.checked_objective(objective, trade_off, nll_tolerance, **kind)
        seed = count("seed", seed, 0)
        if regression and self.noise_std is None:
            raise ValueError("A regression is tuned on its noise, so fit the base to data first.")
        assert self._plan is not None
        maker = Outliers(self._plan) if name != "nll" and outliers is None else None
        validation = validation if maker is None else batches.repeatable(validation)
        with self._updating("Tuning") as draft:
            intake, term = self.intake, self._unit_term()
            parts, labels = [], []
            for x, y in intake.examples(validation):
                parts.append(self._outputs_and_kernels(term, x, seed))
                labels.append(y)
                if maker is not None:
                    maker.observe(x)
            inliers, far = self._tapped(parts, torch.cat(labels)), None
            if name != "nll":
                again = (x for x, _ in intake.examples(validation))
                inputs = intake.inputs(outliers) if maker is None else maker.like(again, seed)
                far = self._tapped([self._outputs_and_kernels(term, x, seed) for x in inputs], None)
            if radial:
                draft._scale_radial(inliers, None, nll_tolerance)
            else:
                size = 0.01 * inliers.outputs.variance.mean().item() if regression else 0.1
                found = tuning.tuned(name, inliers, far, weight, size, nll_tolerance)
                draft._set_variances(found, inliers.shares if regression else None)
            draft._tuned = True
        return self

    def distance(self, x: batches.Data) -> Tensor:
        """Each input's distance from the data's centre, (n,); 1 is the farthest training input.

        It is the root mean square of the standardized input, and of several inputs the largest.
        It needs radial taps.

        Args:
            x: Inputs, in any form that `predict` takes.

        Examples:
            >>> round(model.distance(train[0]).max().item(), 3)
            1.0
        """
        if not self._fenced("distance()"):
            return super().distance(x)
        assert self._term is not None
        return certificate.distances(self._term, self.intake, x)

    def radius(self, confidence: float) -> float:
        """A distance from which on no input, however it is chosen, gets a higher confidence.

        It is proved, for the default link. It needs a classifier that ends in a linear layer,
        radial taps, and a base whose mean is the network's own or tempered logits.

        Args:
            confidence: Above 1/C and below 1.

        Examples:
            >>> beyond = model.distance(100 * x) >= model.radius(0.4)
            >>> model.predict(100 * x[beyond]).confidence.max().item() <= 0.4
            True
        """
        if not self._fenced("radius()"):
            return super().radius(confidence)
        assert self._plan is not None
        assert self._scales is not None
        self._require_current("radius()")
        found = certificate.of(self.base, self._plan, self._constants, self._scales)
        return found.radius(positive("confidence", confidence))

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on, with copies of the base and its network.

        Args:
            device: Such as "cpu" or "cuda:1".

        Examples:
            >>> device = "cuda" if torch.cuda.is_available() else "cpu"
            >>> model.to(device).predict(x).probs.device.type  # predictions always come back
            'cpu'
        """
        self.base = copy.copy(self.base).to(device)
        return self

    # What follows is for rgpr's own parts, and is no more public than if it had an underscore.

    @property
    def intake(self) -> Intake:
        """The base's."""
        return self.base.intake

    def require_ready(self, action: str) -> None:
        """Refuse `action` until both this model and its base are fitted."""
        if self._term is None:
            raise RuntimeError(f"RGPR needs fit(train) before {action}")
        self.base.require_ready(action)

    def for_shipping(self) -> tuple[Self, nn.Module | None, torch.device]:
        """The term has all that it needs of the constants."""
        slim = copy.copy(self)
        slim.base, network, device = self.base.for_shipping()
        slim._constants, slim._scales = [], None
        return slim, network, device

    def entry(self) -> Entry:
        """What a file stores."""
        assert self._plan is not None
        base, entry = self.base.entry(), super().entry()
        entry["state"] |= self._plan._asdict() | {"constants": self._constants}
        entry["base"] = base
        return entry

    def restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `entry`."""
        super().restore(state)
        taps = [Tap(name, site and Site(*site), View(*view)) for name, site, view in state["taps"]]
        self._plan = Plan(
            taps, [Rule(*rule) for rule in state["padding"]], state["indices"], state["head"]
        )
        self._constants = state["constants"]
        self._set_variances(state["_variances"], self._shares)
        self._note_weights()

    def adopt(
        self, taps: Plan, constants: list[Constants], seen: Seen, inliers: tuning.Tapped
    ) -> Radial:
        """Take radial statistics that were gathered elsewhere, and tune on these inliers."""
        self._plan, self._constants, self._tuned = taps, constants, True
        self._seen = seen
        self._note_weights()
        return self._scale_radial(inliers, None, 0.01)

    def training_rows(self) -> list[Seen]:
        """The taps' and the base's."""
        return [*super().training_rows(), *self.base.training_rows()]

    def settings(self) -> object:
        """σ² can be assigned, and the base can change."""
        return super().settings(), self.variance, self.base.settings()

    def staleness(self, *, thorough: bool) -> str:
        """The taps' statistics can be overtaken, and so can the base."""
        return super().staleness(thorough=thorough) or self.base.staleness(thorough=thorough)

    def _answer(self, x: Inputs, samples: int | None, seed: int) -> Answer:
        assert self._term is not None
        outputs, (residual, each, novelty) = self._term.total(self.base, x, samples, seed)
        added, by_tap = self._term.shared_out(residual), None
        if each is not None and not MODE.shipped:
            by_tap = dict(zip(self.layers or (), result(each).unbind(dim=1), strict=True))
        return Answer(outputs, outputs.variance + added, residual, added, by_tap, novelty)

    def _fenced(self, action: str) -> bool:
        """Whether there are radial taps. Refuses them if they have no input to measure."""
        self.require_ready(action)
        assert self._plan is not None
        if self.taps == "radial" and all(tap.site for tap in self._plan.taps):
            cause = "layers leaves 'input' out: put it in"
            if self._plan.indices:
                cause = "token ids have no size, so a text is never far away. Use novelty instead"
            raise ValueError(f"There is no {action} without a tap on the input, and {cause}.")
        return self.taps == "radial"

    def _scale_radial(
        self, inliers: tuning.Tapped, given: Tensor | None, tolerance: float | None = None
    ) -> Radial:
        """Take the scales from these rows, and σ² as given, within the tolerance, or "auto"."""
        assert self._plan is not None
        regression = self.likelihood == "regression"
        self._scales, variance = radial_tuning.tuned(
            partial(Radial, self._plan.taps, self._constants), inliers, regression, tolerance
        )
        shares = inliers.shares if regression else None
        self._set_variances(
            inliers.shares.new_tensor([variance]) if given is None else given, shares
        )
        assert self._term is not None
        return cast(Radial, self._term.space)

    def _relied_on(self) -> list[nn.Module]:
        network = self.base.mean_network
        return [] if network is None else [network]

    def _set_variances(self, variances: Tensor, shares: Tensor | None) -> None:
        self._variances, self._shares = variances, shares
        self._term = self._term_with(variances.tolist(), shares)

    def _unit_term(self) -> Term:
        return self._term_with([1.0] * len(self._constants), None)

    def _term_with(self, variances: list[float], shares: Tensor | None) -> Term:
        assert self._plan is not None
        more = {} if self._scales is None else {"scales": self._scales}
        space = SPACES[self.taps](self._plan.taps, self._constants, variances, **more)
        return Term(self._plan, space, shares)

    def _screened(self, data: batches.Data) -> Iterator[Inputs]:
        assert self._plan is not None
        return screened_inputs(self.intake.inputs(data), self._plan, Seen())

    def _automatic(self, data: batches.Data) -> tuple[Tensor, Tensor | None]:
        """The variances that "auto" stands for, and each output's share of the residual."""
        kernels = variance = torch.zeros(())
        term, rows = self._unit_term(), 0
        for x in self._screened(data):
            if self.likelihood == "regression":
                outputs, values = self._outputs_and_kernels(term, x, 0)
                variance = variance + outputs.variance.sum(dim=0)
            else:
                values, _ = widening(partial(term.each_alone, self.base, x), lambda found: found)
            kernels, rows = kernels + values.sum(dim=0), rows + len(x)
        kernels = self.intake.finite(kernels) / rows
        if self.likelihood == "classification":
            return tuning.equal_shares(kernels, 0.1), None
        noise = 0.0 if self.noise_std is None else self.noise_std.square()
        # Tuning can leave the base with next to no variance. The noise then gives the size.
        sizes = (0.02 * variance / rows).maximum(0.01 * noise - variance / rows / 4)
        shares = (sizes / sizes.mean()).nan_to_num(1)
        return tuning.equal_shares(kernels, sizes.mean().item()), shares

    def _per_tap(self, variance: float | list[float]) -> Tensor:
        return options.per_tap(variance, self.layers or [], radial=self.taps == "radial")

    def _outputs_and_kernels(self, term: Term, x: Inputs, seed: int) -> tuple[Outputs, Tensor]:
        def telltale(found: tuple[Outputs, Tensor]) -> Tensor:
            return found[0].variance.sum() + found[1].sum()

        return widening(partial(term.each, self.base, x, seed), telltale)[0]

    def _tapped(self, parts: list[tuple[Outputs, Tensor]], targets: Tensor | None) -> tuning.Tapped:
        found = tuning.Tapped.of(parts, targets, self.noise_std)
        for values in (found.outputs.means, found.outputs.variance, found.kernels):
            self.intake.finite(values)
        return found
