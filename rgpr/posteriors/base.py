"""The base-method protocol."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, positive, warn
from rgpr._core.constants import Constants
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.schema import Schema, Signature
from rgpr._passes.network import frozen
from rgpr._passes.network.results import pool, with_masked_classes_raised
from rgpr._passes.network.running import forward, signature, unwrapped
from rgpr._passes.network.tracing import Trace
from rgpr._passes.reader import NetworkReader
from rgpr._storage.file import Entry
from rgpr.answer import Answer
from rgpr.likelihoods import declared, noise
from rgpr.likelihoods.outputs import Gaussian, Outputs, probit
from rgpr.likelihoods.scoring import Cached
from rgpr.model import Model
from rgpr.posteriors.witnesses import Witnesses, WorseThanNetworkError


class BaseMethod(Model):
    """Uncertainty over a network's outputs, which `RGPR` can extend.

    A new method subclasses this and defines `outputs`, and `learn` if it needs the data.
    Both run with the network in eval mode and without gradients. Their `x` is a tensor or, for a
    network with several inputs, an object that has a length and can be indexed by rows.

    Args:
        network: A trained `torch.nn.Module`. It is never changed, and `fit` takes a frozen copy.
        likelihood: "classification", "regression" or "multilabel".

    Attributes:
        single_pass: Set this if `outputs` runs `mean_network` once on its rows. RGPR then reads
            its taps in that pass instead of making another, and `module()` becomes possible.
        thread_safe: Set this if several threads may run `outputs` at once, not in turns.

    Examples:
        >>> class Jitter(rgpr.BaseMethod):
        ...     def outputs(self, x, samples, seed):
        ...         mean = self.forward(x)
        ...         return rgpr.Gaussian(mean, torch.ones_like(mean))
        >>> extended = rgpr.RGPR(Jitter(network).fit(train)).fit(train)
        >>> rgpr.metrics.accuracy(extended.predict(x).probs, y) > 0.9
        True
    """

    _CONTROLS: ClassVar[str | None] = None  # a random operation that the method takes over
    _LEARNS: ClassVar[bool] = False  # whether it has a `learn` of its own, and so needs `fit`
    _LIKELIHOODS: ClassVar[tuple[str | None, ...]] = ("classification", "regression", "multilabel")
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ("likelihood",)
    _STATE: ClassVar[tuple[str, ...]] = (*Model._STATE, "_fitted", "_noise_std", "_bias")

    _takes_positions = False  # as only the base that `rgpr.fit` makes does
    _copies = True  # whether its frozen networks have weights of their own

    # Until the data have been seen:
    _following = True  # whether each call takes the user's networks as they are then
    _schema = Schema()
    _fitted = False
    _noise_std: Tensor | None = None
    _bias: Constants | None = None  # of each class; only `rgpr.fit` adds one to the logits
    _witnesses: Witnesses | None = None  # during `fit` alone

    def __init_subclass__(cls) -> None:
        """Note whether the new method learns."""
        cls._LEARNS = cls._LEARNS or cls.learn is not BaseMethod.learn

    def __init__(self, network: nn.Module, likelihood: str | None = "classification") -> None:
        names = [name for name in self._LIKELIHOODS if name]
        known = likelihood is None and None in self._LIKELIHOODS
        self.likelihood = None if known else choice("likelihood", likelihood, names)  # type: ignore[arg-type]
        self._given = [frozen.require_module(network)]
        self._follow()
        self._schema = self._new_schema()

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
        if self._family.HAS_NOISE:
            pairs = ((self.outputs(x, None, 0).mean, y) for x, y in self.examples(data))
            self._noise_std = self._reader.finite(noise.Residuals.of(pairs).size)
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
        outputs = forward(self.mean_network, self._reader.cast(x))
        return with_masked_classes_raised(outputs) if self._schema.masks_classes else outputs

    def examples(self, data: batches.Data) -> Iterator[tuple[Inputs, Tensor]]:
        """Checked batches: labels as (n,) integers, or targets as float64 (n, outputs).

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Examples:
            >>> [len(y) for x, y in rgpr.PointEstimate(network.eval()).examples(test)]
            [128, 128, 44]
        """
        examples = self._reader.examples(data)
        return examples if self._witnesses is None else self._witnesses.watch(examples)

    @property
    def mean_network(self) -> nn.Module | None:
        """The network whose layers RGPR taps."""
        return self.network

    @property
    def noise_std(self) -> Tensor | None:
        """The observation noise of a regression, (outputs,); None for a classifier."""
        return self._noise_std

    @property
    def bias(self) -> Tensor | float:
        """What `rgpr.fit` adds to each class's logit, (outputs,); or else 0."""
        return 0.0 if self._bias is None else self._bias["bias"]

    def fit(self, data: batches.Data) -> Self:
        """Fit to training data. If this fails, the model stays as it was.

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Returns:
            The model itself.

        Raises:
            ValueError: If the data are empty, hold NaN, or do not fit the network.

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

        Returns:
            The model itself.

        Raises:
            ValueError: If there are outliers, or a regression is given its training rows.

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
        self._follow()
        networks = [frozen.moved(each, torch.device(device)) for each in self._networks()]
        if any(new is not old for new, old in zip(networks, self._networks(), strict=True)):
            self._given = networks
            self._use(networks)
        return self

    # The networks

    def _networks(self) -> list[nn.Module]:
        return [self.network]

    def _use(self, networks: list[nn.Module]) -> None:
        (self.network,) = networks

    def _follow(self) -> None:
        if self._following and self._given:
            self._use([self._adapted(frozen.following(each)) for each in self._given])

    def _fix_networks(self) -> None:
        if not self._fitted and self._given:
            self._use([self._adapted(frozen.frozen(n, copy=self._copies)) for n in self._given])
        self._following = False

    def _adapted(self, network: nn.Module) -> nn.Module:
        if not self._family.has_targets:
            pool(unwrapped(network))
        return network

    def _fixed(self) -> Self:
        """This model if it is fitted, or else a copy with the networks as they are now."""
        fixed = self if self._fitted else copy.copy(self)
        fixed._fix_networks()
        return fixed

    def _new_schema(self) -> Schema:
        takes = signature(self.network) if self._given else Signature()
        return Schema(
            takes,
            self._family,
            classes=self._schema.classes,
            ignore_index=self._schema.ignore_index,
        )

    def _inspect(self, traced: Trace) -> None:
        traced.require_repeatable(self._CONTROLS)
        if self._family.HAS_CLASSES and (named := declared(self.network)) != self.likelihood:
            raise ValueError(
                f"The network's config.problem_type says that it has no exclusive classes. "
                f"Pass likelihood={named!r}, or set that to None if it is wrong."
            )
        if self._schema.class_axis is not None and not self._takes_positions:
            raise ValueError(
                f"The network returned shape {traced.shape}, with classes at many positions. Use "
                "rgpr.fit for that, or pool its output to (rows, outputs)."
            )

    # What RGPR asks of a base

    def _central_outputs(self, x: Inputs) -> Tensor:
        """The outputs whose largest is the predicted class, from one pass of `mean_network`."""
        return self.forward(x)

    def _logit_factor(self) -> float | None:
        """The number by which the network's outputs become a Gaussian's mean, if there is one."""
        return None

    # What every model has

    @property
    def _reader(self) -> NetworkReader:
        return NetworkReader(self._networks(), self._schema, self._inspect)

    def _require_ready(self, action: str) -> None:
        self._require_learnt(action)
        self._follow()
        for network in self._networks():
            frozen.require_unchanged(network, action)

    def _require_learnt(self, action: str) -> None:
        """A classifier that learns nothing from data can predict at once."""
        if not self._fitted and (self._LEARNS or self._family.HAS_NOISE):
            raise RuntimeError(f"{type(self).__name__} needs fit(train) before {action}")

    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        if not self.single_pass:
            raise TypeError(
                f"{type(self).__name__} has no module(), since it needs more than one pass of a "
                "network. Use predict(), or a base method such as LastLayerLaplace."
            )
        slim = copy.copy(self)
        slim._given, slim._seen, slim._calibration = [], None, None
        return slim, self.mean_network, self._device

    @property
    def _device(self) -> torch.device:
        return frozen.placement(self.network)[0]

    def _entry(self) -> Entry:
        entry, schema = super()._entry(), vars(self._schema)
        entry["state"]["schema"] = {
            k: schema[k] for k in schema if k not in ("signature", "family", "filled")
        }
        return entry

    def _restore(self, state: dict[str, Any]) -> None:
        self._fix_networks()
        super()._restore(state)
        self._schema = Schema(self._schema.signature, self._family, **state["schema"])

    def _answer(self, x: Inputs, samples: int | None, seed: int) -> Answer:
        outputs = self.outputs(x, samples, seed)
        return Answer(outputs, outputs.variance)

    # Fitting and tuning

    def _tune(self, validation: batches.Data) -> None:
        self._require_ready("tune()")
        if self._family.HAS_NOISE:
            parts = [(self.outputs(x, None, 0), y) for x, y in self._held_out(validation)]
            outputs, targets = zip(*parts, strict=True)
            self._tune_noise(Cached.of(self._family, outputs, torch.cat(targets)))

    def _tune_noise(self, held_out: Cached) -> None:
        self._reader.finite(held_out.means)
        _, self._noise_std = held_out.without_wild().with_likeliest_noise(torch.zeros(()))
        self._tuned = True

    def _reads_once(self) -> bool:
        """Whether `learn` makes one pass, so that a generator need not be kept in memory."""
        return not self._LEARNS

    @contextmanager
    def _fitting(self) -> Iterator[Self]:
        with self._updating("Fitting") as draft:
            draft._fitted = draft._takes_positions = False
            draft._fix_networks()
            draft._schema, draft._witnesses, draft._bias = draft._new_schema(), Witnesses(), None
            yield draft
            draft._fitted, draft._tuned = True, False
            if draft._witnesses.first:
                draft._conclude(draft._witnesses)
            draft._witnesses = None
            if self._tuned:
                warn(f"fit() has undone {type(self).__name__}'s tuning: call tune() again.")

    def _conclude(self, witnesses: Witnesses) -> None:
        """Remember the training rows, and widen a noise that was measured on them."""
        self._seen = witnesses.seen
        if self._noise_std is not None and self._family.HAS_NOISE and self._networks():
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
                        draft._require_as_good(partial(forward, draft.network), remedy)
                return
            except (FloatingPointError, WorseThanNetworkError):
                if lr is not None or rate == rates[-1]:
                    raise

    def _require_as_good(self, network: Callable[[Inputs], Tensor], remedy: str) -> None:
        """During `fit`, refuse a classifier that is much worse than the plain `network`."""
        assert self._witnesses is not None
        if self._family.HAS_CLASSES and (
            problem := self._witnesses.shortcoming(
                lambda x: probit(self.outputs(x, None, 0)), lambda x: probit(Gaussian(network(x)))
            )
        ):
            name = type(self).__name__
            raise WorseThanNetworkError(f"{name} is worse than its network: {problem}. {remedy}")
