"""The base-method protocol."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, positive, warn
from rgpr._core.likelihoods import LIKELIHOODS
from rgpr._core.outputs import Gaussian, Outputs, probit
from rgpr._data import batches
from rgpr._data.nested import Inputs
from rgpr._data.schema import Schema, Signature
from rgpr._network.modes import moved
from rgpr._network.running import forward, placement, require_module, signature
from rgpr._network.tracing import Trace
from rgpr._storage.file import Entry
from rgpr.posteriors import noise
from rgpr.posteriors.intake import Intake
from rgpr.posteriors.model import Answer, Model
from rgpr.posteriors.scoring import Cached
from rgpr.posteriors.witnesses import Witnesses, WorseThanNetworkError


class BaseMethod(Model):
    """Uncertainty over a network's outputs, which `RGPR` can extend.

    A new method subclasses this and defines `outputs`, and `learn` if it needs the data.
    Both run with the network in eval mode and without gradients. Their `x` is a tensor or, for a
    network with several inputs, an object that has a length and can be indexed by rows.

    Args:
        network: A trained `torch.nn.Module`. It is never changed.
        likelihood: "classification" or "regression".

    Attributes:
        single_pass: Set this if `outputs` runs `mean_network` once on its rows. RGPR then reads
            its taps in that pass instead of making another, and `module()` becomes possible.
        thread_safe: Set this if several threads may run `outputs` at once, not in turns.

    Examples:
        >>> class Jitter(rgpr.BaseMethod):
        ...     def outputs(self, x, samples, seed):
        ...         mean = self.forward(x)
        ...         return rgpr.Gaussian(mean, torch.ones_like(mean))
        >>> model = rgpr.RGPR(Jitter(network).fit(train)).fit(train)
        >>> rgpr.metrics.accuracy(model.predict(x).probs, y) > 0.9
        True
    """

    _CONTROLS: ClassVar[str | None] = None  # a random operation that the method takes over
    _LEARNS: ClassVar[bool] = False  # whether it has a `learn` of its own, and so needs `fit`
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ("likelihood",)
    _STATE: ClassVar[tuple[str, ...]] = (*Model._STATE, "_fitted", "_noise_std")

    # Until the data have been seen:
    _fitted = False
    _noise_std: Tensor | None = None
    _witnesses: Witnesses | None = None  # during `fit` alone

    def __init_subclass__(cls) -> None:
        """Note whether the new method learns."""
        cls._LEARNS = cls._LEARNS or cls.learn is not BaseMethod.learn

    def __init__(self, network: nn.Module, likelihood: str = "classification") -> None:
        self.network = require_module(network)
        self.likelihood = choice("likelihood", likelihood, LIKELIHOODS)
        self._schema = Schema(signature(self.network))

    @abstractmethod
    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Outputs:
        """A `Gaussian` or `Samples` for one batch. Random numbers must come from `seed` alone.

        Args:
            x: One batch of inputs.
            samples: How many samples to draw, for a method that draws any.
            seed: Of those draws.

        Examples:
            >>> class Shaken(rgpr.BaseMethod):
            ...     def outputs(self, x, samples, seed):
            ...         random = torch.Generator().manual_seed(seed)
            ...         shifts = torch.randn(samples, 1, 3, generator=random)
            ...         return rgpr.Samples(self.forward(x) + shifts)
            >>> Shaken(network).fit(train).predict(x, samples=5).variance.shape
            torch.Size([300, 3])
        """

    def learn(self, data: batches.Data) -> None:
        """Learn from `data`, which may be read several times, by assigning to attributes.

        By default this checks the data and, for regression, estimates the noise.

        Args:
            data: What `fit` was given. Read it with `examples`.

        Examples:
            >>> class Counting(rgpr.PointEstimate):
            ...     def learn(self, data):
            ...         self.rows = sum(len(y) for x, y in self.examples(data))
            >>> Counting(network).fit(train).rows
            600
        """
        if self.likelihood == "regression":
            pairs = ((self.outputs(x, None, 0).mean, y) for x, y in self.examples(data))
            self._noise_std = self.intake.finite(noise.Residuals(pairs).size)
        else:
            for _ in self.examples(data):
                pass

    def forward(self, x: Inputs) -> Tensor:
        """Run `mean_network` on `x`, converted to its type and device: (n, outputs).

        Args:
            x: One batch of inputs.

        Examples:
            >>> rgpr.PointEstimate(network).forward(x).shape
            torch.Size([300, 3])
        """
        assert self.mean_network is not None
        plain = isinstance(x, Tensor) and x.is_floating_point()
        return forward(self.mean_network, x if plain else self.intake.cast(x))

    def examples(self, data: batches.Data) -> Iterator[tuple[Inputs, Tensor]]:
        """Checked batches: labels as (n,) integers, or targets as float64 (n, outputs).

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Examples:
            >>> [len(y) for x, y in rgpr.PointEstimate(network.eval()).examples(test)]
            [128, 128, 44]
        """
        examples = self.intake.examples(data)
        return examples if self._witnesses is None else self._witnesses.watch(examples)

    @property
    def mean_network(self) -> nn.Module | None:
        """The network whose layers RGPR taps."""
        return self.network

    @property
    def noise_std(self) -> Tensor | None:
        """The observation noise of a regression, (outputs,); None for a classifier."""
        return self._noise_std

    def fit(self, data: batches.Data) -> Self:
        """Fit to training data. If this fails, the model stays as it was.

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Examples:
            >>> base = rgpr.LastLayerLaplace(network).fit(train)
            >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
            True
        """
        with self._fitting() as draft:
            draft.learn(data if self._reads_once() else batches.repeatable(data))
        return self

    def tune(
        self,
        validation: batches.Data,
        outliers: batches.Data | None = None,
        objective: str | None = None,
    ) -> Self:
        """Choose a Laplace prior, a temperature, or a regression's noise, by validation NLL.

        Args:
            validation: Examples that the network was not trained on.
            outliers: Must be None. Only `RGPR.tune` takes any.
            objective: None, or "nll", which is the only one here.

        Examples:
            >>> base = rgpr.LastLayerLaplace(network).fit(train).tune(validation)
            >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
            True
        """
        if outliers is not None or objective not in (None, "nll"):
            raise ValueError(
                f"{type(self).__name__} is tuned by validation NLL alone. "
                "Outliers and other objectives are for RGPR(base).tune()."
            )
        with self._updating("Tuning") as draft:
            draft._tune(validation)
        return self

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""
        self.network = moved(self.network, torch.device(device))
        return self

    # What follows is for rgpr's own parts, and is no more public than if it had an underscore.

    @property
    def intake(self) -> Intake:
        """What reads and checks data for the user's networks."""
        return Intake(self._networks(), self._schema, self.likelihood, self._inspect)

    def central_outputs(self, x: Inputs) -> Tensor:
        """The outputs whose largest is the predicted class, from one pass of `mean_network`."""
        return self.forward(x)

    def logit_factor(self) -> float | None:
        """The number by which the network's outputs become a Gaussian's mean, if there is one."""
        return None

    def fit_before_tuning(self, data: batches.Data) -> None:
        """`fit`, without the estimates that stand in for validation data until `tune`."""
        with self._fitting(watched=False) as draft:
            draft.learn(data)

    def moved_onto(self, intake: Intake, traced: Trace) -> Self:
        """This model, fitted to the last part of a network, for that whole network."""
        whole = copy.copy(self)
        (whole.network,), whole._schema = intake.networks, intake.schema
        whole._inspect(traced)
        whole._note_weights()
        return whole

    def require_ready(self, action: str) -> None:
        """A classifier that learns nothing from data can predict at once."""
        if not self._fitted and (self._LEARNS or self.likelihood == "regression"):
            raise RuntimeError(f"{type(self).__name__} needs fit(train) before {action}")

    def for_shipping(self) -> tuple[Self, nn.Module | None, torch.device]:
        """A copy with only what a prediction needs, its one network, and its device."""
        if not self.single_pass:
            raise TypeError(
                f"{type(self).__name__} has no module(), since it needs more than one pass of a "
                "network. Use predict(), or a base method such as LastLayerLaplace."
            )
        return copy.copy(self), self.mean_network, placement(self.network)[0]

    def entry(self) -> Entry:
        """What a file stores."""
        entry, schema = super().entry(), asdict(self._schema)
        entry["state"]["schema"] = {key: schema[key] for key in schema if key != "signature"}
        return entry

    def restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `entry`."""
        super().restore(state)
        self._schema = Schema(self._schema.signature, **state["schema"])
        self._note_weights()

    def _answer(self, x: Inputs, samples: int | None, seed: int) -> Answer:
        outputs = self.outputs(x, samples, seed)
        return Answer(outputs, outputs.variance)

    def _tune(self, validation: batches.Data) -> None:
        self.require_ready("tune()")
        if self.likelihood == "regression":
            parts = [(self.outputs(x, None, 0), y) for x, y in self.held_out(validation)]
            outputs, targets = zip(*parts, strict=True)
            no_noise = torch.zeros(())
            cached = Cached.of(outputs, torch.cat(targets), no_noise)
            self.intake.finite(cached.means)
            _, self._noise_std = cached[cached.ordinary()].with_likeliest_noise(no_noise)
            self._tuned = True

    def _reads_once(self) -> bool:
        """Whether `learn` makes one pass, so that a generator need not be kept in memory."""
        return not self._LEARNS

    @contextmanager
    def _fitting(self, *, watched: bool = True) -> Iterator[Self]:
        with self._updating("Fitting") as draft:
            draft._schema = Schema(signature(self.network) if self._networks() else Signature())
            draft._witnesses = Witnesses() if watched else None
            yield draft
            draft._fitted, draft._tuned = True, False
            if draft._witnesses is not None and draft._witnesses.first:
                draft._conclude(draft._witnesses)
            draft._witnesses = None
            draft._note_weights()
            if self._tuned:
                warn(f"fit() has undone {type(self).__name__}'s tuning: call tune() again.")

    def _conclude(self, witnesses: Witnesses) -> None:
        """Remember the training rows, and widen a noise that was measured on them."""
        self._seen = witnesses.seen
        if self._noise_std is not None and self.likelihood == "regression" and self._networks():
            size = sum(each.numel() for each in self.network.parameters())
            self._noise_std = witnesses.sample.noise(self._noise_std, size)

    def _fit_by_training(
        self, train: Callable[[Self, float], None], lr: float | None, rates: list[float]
    ) -> None:
        """Train at the rate `lr`, or else at the first of `rates` that does the network no harm."""
        for rate in rates if lr is None else [positive("lr", lr)]:
            try:
                with self._fitting() as draft:
                    train(draft, rate)
                    if lr is None and self._networks():
                        remedy = "Use another base method, or pass an lr to keep what that gives."
                        draft._require_as_good(partial(forward, self.network), remedy)
                return
            except (FloatingPointError, WorseThanNetworkError):
                if lr is not None or rate == rates[-1]:
                    raise

    def _require_as_good(self, network: Callable[[Inputs], Tensor], remedy: str) -> None:
        """During `fit`, refuse a classifier that is much worse than the plain `network`."""
        assert self._witnesses is not None
        if self.likelihood == "classification" and (
            problem := self._witnesses.shortcoming(
                lambda x: probit(self.outputs(x, None, 0)), lambda x: probit(Gaussian(network(x)))
            )
        ):
            name = type(self).__name__
            raise WorseThanNetworkError(f"{name} is worse than its network: {problem}. {remedy}")

    def _inspect(self, traced: Trace) -> None:
        traced.require_repeatable(self._CONTROLS)

    def _networks(self) -> list[nn.Module]:
        return [self.network]

    def _relied_on(self) -> list[nn.Module]:
        learnt = self._fitted and (self._LEARNS or self.likelihood == "regression")
        return self._networks() if learnt or self._calibration is not None else []
