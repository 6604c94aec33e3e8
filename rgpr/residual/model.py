"""RGPR: a base method plus the prior variance of infinitely many ReLU features."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count, positive, warn
from rgpr._core.context import evaluating
from rgpr._core.precision import result, widening
from rgpr._passes import positions
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen
from rgpr._passes.network.fingerprint import Fingerprint
from rgpr._passes.network.hooks import attach
from rgpr._passes.reader import NetworkReader
from rgpr._passes.record import Pass
from rgpr._passes.screening import screened_inputs
from rgpr._passes.taps.plan import Plan, choose_taps
from rgpr._passes.taps.views import Activations
from rgpr._storage.file import Entry
from rgpr.answer import Answer
from rgpr.likelihoods.outputs import Outputs, own_mean
from rgpr.model import Model
from rgpr.novelty import certificate
from rgpr.novelty.radial import Radial
from rgpr.posteriors.base import BaseMethod
from rgpr.residual import options
from rgpr.residual.kernel_sum import RawSum, StandardizedSum, WhitenedSum
from rgpr.residual.outliers import Outliers
from rgpr.statistics.noise_scale import NoiseScale
from rgpr.statistics.term import Goal, Tapped, Term, Training

_TERMS: dict[str, type[Term]] = {
    "raw": RawSum,
    "standardized": StandardizedSum,
    "whitened": WhitenedSum,
    "radial": Radial,
}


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
    _STATE = (*Model._STATE, "_given_layers", "_given_variance")
    _term: Term  # once it is fitted
    _tapped: nn.Module | None = None  # the network that the term was fitted on
    _noise_scale: NoiseScale | None = None  # which only `rgpr.fit` learns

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
        self.taps = choice("taps", taps, _TERMS)
        self._given_layers = options.checked_layers(layers)
        self._given_variance = options.checked_variance(variance)

    def __repr__(self) -> str:
        """The base and the taps."""
        return f"RGPR({self.base!r}, layers={self.layers!r}, taps={self.taps!r})"

    @property
    def layers(self) -> list[str] | None:
        """The names of the taps."""
        return [tap.name for tap in self._term.plan.taps] if self._fitted else self._given_layers

    @property
    def variance(self) -> float | list[float] | str:
        """Each tap's σ² once fitted. Numbers can be assigned without fitting again."""
        return self._term.variance if self._fitted else self._given_variance

    @variance.setter
    def variance(self, value: float | Sequence[float]) -> None:
        checked = options.checked_variance(value)
        if isinstance(checked, str):
            raise ValueError("Only numbers can be assigned: for 'auto', fit a new RGPR.")
        if self._fitted:
            self._term = self._term.with_variances(self._term.spelt_out(checked))
        self._given_variance, self._tuned = checked, False

    @property
    def noise_std(self) -> Tensor | None:
        """The base's observation noise."""
        return self.base.noise_std

    def fit(self, data: batches.Data) -> Self:
        """Learn where the training data lie at each tap. Inputs alone will do.

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Returns:
            The model itself.

        Raises:
            RuntimeError: If the base is not fitted yet.
            ValueError: If a name in `layers` is unknown, or the data do not fit the network.

        Examples:
            >>> rgpr.RGPR(rgpr.PointEstimate(network)).fit(train).layers
            ['input', 'features']
        """
        self.base._require_ready("RGPR can be fitted on it")
        given = self._given_variance
        if isinstance(given, str) or _TERMS[self.taps].READS_TWICE:
            data = batches.repeatable(data)
        with self._updating("Fitting") as draft:
            base = draft.base = self.base._fixed()
            inputs, rows = base._reader.inputs(data), Seen()
            first = [next(inputs)]
            draft._require_one_position("fit()")
            plan = choose_taps(base.mean_network, first[0], self._given_layers, base._schema)
            term = _TERMS[self.taps](plan, self._family)
            variances = None if isinstance(given, str) else term.spelt_out(given)
            screened = screened_inputs(chain([first.pop()], inputs), term.reader, rows)
            for seen in Pass.in_blocks(draft._read_alone(term, term.observe, x) for x in screened):
                base._reader.finite(seen.outputs)
                term.update(seen)
            draft._finalize(term, rows)
            draft._term = term.started(variances, draft._training(data))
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

        Returns:
            The model itself.

        Raises:
            ValueError: If the objective does not go with the taps or the likelihood.

        Examples:
            >>> base = rgpr.LastLayerLaplace(network).fit(train)
            >>> tuned = rgpr.RGPR(base, taps="whitened").fit(train).tune(validation)
            >>> len(tuned.variance) == len(tuned.layers)  # one σ² for each tap
            True
        """
        self._require_ready("tune()")
        self._require_one_position("tune()")
        given, seed = outliers is not None, count("seed", seed, 0)
        goal = options.checked_goal(self._term, objective, trade_off, nll_tolerance, given)
        if self._family.HAS_NOISE and self.noise_std is None:
            raise ValueError("A regression is tuned on its noise, so fit the base to data first.")
        maker = None if given or goal.objective == "nll" else Outliers(self._term.plan)
        validation = validation if maker is None else batches.repeatable(validation)
        with self._updating("Tuning") as draft:
            reader, parts, targets, far = self._reader, [], [], None
            for x, y in reader.examples(validation):
                parts.append(self._measured(x, seed))
                targets.append(y)
                if maker is not None:
                    maker.observe(x)
            if goal.objective != "nll":
                again = (x for x, _ in reader.examples(validation))
                inputs = reader.inputs(outliers) if maker is None else maker.like(again, seed)
                far = self._joined((self._measured(x, seed) for x in inputs), None)
            inliers = self._joined(parts, torch.cat(targets))
            inliers.outputs.check_labels()
            draft._tune_on(inliers, far, goal)
        return self

    def distance(self, x: batches.Data) -> Tensor:
        """Each input's distance from the data's centre, (n,); 1 is the farthest training input.

        It is the root mean square of the standardized input, and of several inputs the largest.
        It needs radial taps.

        Args:
            x: Inputs, in any form that `predict` takes.

        Raises:
            TypeError: If the taps are not radial.
            ValueError: If no input is tapped, as for a text.

        Examples:
            >>> round(model.distance(train[0]).max().item(), 3)
            1.0
        """
        self._require_ready("distance()")
        if not isinstance(self._term, Radial):
            return super().distance(x)
        with evaluating():
            return certificate.distances(self._term, self._reader, x)

    def radius(self, confidence: float) -> float:
        """A distance from which on no input, however it is chosen, gets a higher confidence.

        It is proved, for the default link. It needs a classifier that ends in a linear layer,
        radial taps, and a base whose mean is the network's own or tempered logits.

        Args:
            confidence: Above 1/C and below 1.

        Raises:
            TypeError: If the taps are not radial, or the base cannot be certified.
            ValueError: If `confidence` is out of range, or the network does not end in a linear
                layer.

        Examples:
            >>> beyond = model.distance(100 * x) >= model.radius(0.4)
            >>> model.predict(100 * x[beyond]).confidence.max().item() <= 0.4
            True
        """
        self._require_ready("radius()")
        if not isinstance(self._term, Radial):
            return super().radius(confidence)
        with evaluating():
            return certificate.of(self._term, self.base).radius(positive("confidence", confidence))

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on, with copies of the base and its network.

        Args:
            device: Such as "cpu" or "cuda:1".

        Examples:
            >>> device = "cuda" if torch.cuda.is_available() else "cpu"
            >>> model.to(device).predict(x).probs.device.type  # predictions always come back
            'cpu'
        """
        if self._fitted:
            self._require_ready("to()")
        self.base = copy.copy(self.base).to(device)
        self._tapped = self.base.mean_network if self._fitted else None
        return self

    @property
    def _fitted(self) -> bool:
        return "_term" in vars(self)

    @property
    def _reader(self) -> NetworkReader:
        return self.base._reader

    def _answer(self, x: Inputs, samples: int | None, seed: int) -> Answer:
        return self._answer_for(*self._read(self._term, x, samples, seed))

    def _answer_for(self, outputs: Outputs, seen: Pass) -> Answer:
        """Add the term's variance to the base's."""
        residual, each, novelty = self._term.forward(seen)
        added = self._term.shared_out(residual := result(residual))
        by_tap = each, self._term.shown
        scale = None if self._noise_scale is None else self._noise_scale.forward(seen)
        return Answer(outputs, outputs.variance + added, (residual, added), by_tap, novelty, scale)

    def _read(self, term: Term, x: Inputs, samples: int | None, seed: int) -> tuple[Outputs, Pass]:
        """The base's outputs and the taps, from one pass if the base makes only one."""
        run = partial(self.base.outputs, samples=samples, seed=seed)
        if not self.single_pass:
            outputs, seen = run(x), self._read_alone(term, term.keep, x)
            return outputs, Pass(outputs.mean, taps=seen.taps, predicted=seen.predicted)
        outputs, taps = term.reader.during(run, x, self.base.mean_network, term.keep)
        taps = {name: positions.as_rows(tap, outputs._grid) for name, tap in taps.items()}
        return outputs, self._pass(term, own_mean(outputs), taps)

    def _read_alone(
        self, term: Term, keep: Callable[[int, Activations], Tensor], x: Inputs
    ) -> Pass:
        """The taps without the base's outputs, which may cost many passes or a GP's algebra."""
        base, network = self.base, self.base.mean_network
        run = base._central_outputs if term.NEEDS_CLASS or network is None else base.forward
        return self._pass(term, *term.reader.during(run, x, network, keep))

    def _pass(self, term: Term, mean: Tensor, taps: dict[str, Tensor]) -> Pass:
        predicted = self._family.predicted(mean) if term.NEEDS_CLASS else None
        return Pass(mean, taps=taps, predicted=predicted)

    # Fitting and tuning

    def _require_one_position(self, action: str) -> None:
        if self._reader.schema.class_axis is not None:
            raise ValueError(f"Outputs at many positions have no {action}: call rgpr.fit again.")

    def _valid(self, x: Inputs, grid: positions.Grid) -> Tensor:
        return positions.valid(self._term.plan.padding, x, grid)

    def _finalize(self, term: Term, rows: Seen) -> Self:
        """Be fitted by a term that has seen these rows. Until it is tuned, every σ² is 1."""
        term.finalize()
        for part in term.parts:
            for buffer in part.buffers():
                self._reader.finite(buffer)
        self._term, self._seen = term.with_variances(term.spelt_out(1.0)), rows
        self._tapped, self._noise_scale = self.base.mean_network, None
        return self

    def _tune_on(self, inliers: Tapped, outliers: Tapped | None, goal: Goal) -> None:
        self._term, self._tuned = self._term.tuned(inliers, outliers, goal), True

    def _training(self, data: batches.Data) -> Training:
        term, finite = self._term, self._reader.finite

        def inputs() -> Iterator[Inputs]:
            return screened_inputs(self._reader.inputs(data), term.reader, Seen())

        def alone(x: Inputs) -> Tensor:
            return result(term.measure(self._read_alone(term, term.keep, x)))

        return Training(
            lambda: (finite(widening(partial(alone, x), lambda m: m)[0]) for x in inputs()),
            lambda: (self._measured(x, 0) for x in inputs()),
            self.noise_std,
        )

    def _measured(self, x: Inputs, seed: int) -> tuple[Outputs, Tensor]:
        """The base's outputs, and the term's measures at σ² = 1."""
        term = self._term.with_variances(self._term.spelt_out(1.0))
        return self._measures(term, partial(self._read, term, x, None, seed))

    def _measures(
        self, term: Term, read: Callable[[], tuple[Outputs, Pass]]
    ) -> tuple[Outputs, Tensor]:
        def compute() -> tuple[Outputs, Tensor]:
            outputs, seen = read()
            return outputs, result(term.measure(seen))

        (outputs, measures), _ = widening(compute, lambda f: f[0].variance.sum() + f[1].sum())
        for values in (outputs.mean, outputs.variance, measures):
            self._reader.finite(values)
        return outputs, measures

    def _joined(self, parts: Iterable[tuple[Outputs, Tensor]], targets: Tensor | None) -> Tapped:
        return Tapped.of(self._family, parts, targets, self.noise_std)

    # What every model has

    def _require_ready(self, action: str) -> None:
        if not self._fitted:
            raise RuntimeError(f"RGPR needs fit(train) before {action}")
        self.base._require_ready(action)
        network = self.base.mean_network
        if network is not self._tapped and network is not None and self._tapped is not None:
            with evaluating():
                old, new = (Fingerprint.of(n, self._reader.schema) for n in (self._tapped, network))
            if old.exact != new.exact or not old.same_outputs(new.outputs):
                raise RuntimeError(
                    "The base's network or its weights have changed since RGPR was fitted. "
                    f"Before {action}, fit RGPR again too."
                )
            self._tapped = network

    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        slim = copy.copy(self)
        slim.base, network, device = self.base._for_export()
        if network is not None:
            attach(network, self._term.reader.places)
        return slim, network, device

    def _training_rows(self) -> list[Seen]:
        return [*super()._training_rows(), *self.base._training_rows()]

    def _require_discreet(self) -> None:
        super()._require_discreet()
        self.base._require_discreet()

    def _settings(self) -> object:
        return super()._settings(), self.variance, self.base._settings()

    def _entry(self) -> Entry:
        base, entry = self.base._entry(), super()._entry()
        entry["state"] |= self._term.plan._asdict() | {"term": self._term.state()}
        entry["state"]["noise_scale"] = self._noise_scale and [
            self._noise_scale.tap,
            self._noise_scale,
        ]
        entry["base"] = base
        return entry

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._term = _TERMS[self.taps](Plan.restored(state), self._family)
        self._term.restore(state["term"])
        if scale := state["noise_scale"]:
            self._noise_scale = NoiseScale(scale[0]).replaced(**scale[1])
        self._tapped = self.base.mean_network
