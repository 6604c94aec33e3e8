"""The handle that every base method is."""

import copy
import inspect
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr.bases.notes import TrainingNotes
from rgpr.checks import choice, warn
from rgpr.files.saving import Saved
from rgpr.formula import Posterior, Tempered
from rgpr.intake.data.batches import Data, repeatable
from rgpr.intake.data.inputs import Example, Inputs
from rgpr.intake.data.schema import Schema
from rgpr.intake.network import frozen
from rgpr.intake.network.running import pool
from rgpr.intake.passes import Batch
from rgpr.intake.reader import Reader
from rgpr.likelihoods import LIKELIHOODS, Numbers
from rgpr.likelihoods.held_out import HeldOut
from rgpr.model import Model
from rgpr.outputs import Outputs
from rgpr.precision import CPU, Place
from rgpr.predictor import Drawing, Predictor
from rgpr.sums.errors import ErrorSums
from rgpr.torch_settings import shielded

_ONE_AT_A_TIME = threading.RLock()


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

    _LIKELIHOODS: ClassVar[tuple[str | None, ...]] = ("classification", "regression", "multilabel")
    _ALLOWS_DROPOUT: ClassVar[bool] = False
    _device: torch.device | None = None  # It is set by `to`.
    _notes: TrainingNotes | None = None  # They are taken during `fit`.

    def __init__(self, network: nn.Module, likelihood: str | None = "classification") -> None:
        self._start([network], likelihood)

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

    def learn(self, data: Data) -> None:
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
        errors = ErrorSums()
        for x, y in self.examples(data):
            if self.likelihood == Numbers.NAME:
                errors.add(self.outputs(x, None, 0).mean, y)
        if self.likelihood == Numbers.NAME:
            self._change(likelihood=Numbers(self.predictor.reader.finite(errors.sizes()[0])))

    def forward(self, x: Inputs) -> Tensor:
        """Run `mean_network` on `x`, converted to its type and device: (n, outputs).

        Args:
            x: One batch of inputs.

        Examples:
            >>> rgpr.PointEstimate(network).forward(x).shape
            torch.Size([300, 3])
        """
        return self.predictor.batch(self.predictor.reader.cast(x)).outputs()

    def examples(self, data: Data) -> Iterator[Example]:
        """Checked batches: labels as (n,) integers, or targets as float64 (n, outputs).

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Examples:
            >>> [len(y) for x, y in rgpr.PointEstimate(network.eval()).examples(test)]
            [128, 128, 44]
        """
        examples = self.predictor.reader.examples(data)
        return examples if self._notes is None else self._notes.taken_on(examples)

    @property
    def network(self) -> nn.Module:
        """The model's own copy of the network that it was given."""
        return self.predictor.reader.networks[0]

    @property
    def mean_network(self) -> nn.Module | None:
        """The network whose layers RGPR taps."""
        return next(iter(self.predictor.networks), None)

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes or labels, in the order of the logits, if they are known."""
        return self.predictor.reader.schema.classes

    @property
    def noise_std(self) -> Tensor | None:
        """The observation noise of a regression, (outputs,); None for a classifier."""
        return getattr(self.predictor.likelihood, "noise", None)

    @property
    def bias(self) -> Tensor | float:
        """What `rgpr.fit` adds to each class's logit, (outputs,); or else 0."""
        bias = getattr(self._posterior, "bias", None)
        return 0.0 if bias is None else bias

    def fit(self, data: Data) -> Self:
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
        if not self._reads_once():
            data = repeatable(data)
        return self._fit(lambda draft: draft.learn(data))

    def tune(
        self, validation: Data, outliers: Data | None = None, objective: str | None = None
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
        with shielded():
            self.predictor = self._tuned(validation)
        return self

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""
        predictor, target = self.predictor, torch.device(device)
        reader = predictor.reader.on([frozen.moved(n, target) for n in predictor.reader.networks])
        reader.device = target
        if reader.networks != predictor.reader.networks or not reader.networks:
            with shielded():
                networks = predictor.posterior.networks(reader.networks)
            self.predictor = replace(predictor, reader=reader, networks=networks)
        self._device = target
        return self

    def as_call(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({settings})"

    # What RGPR, `rgpr.fit` and `rgpr.load` ask of a base method

    def ready(self, action: str) -> Predictor:
        predictor = self.predictor
        if not predictor.fitted:
            if type(self).learn is not BaseMethod.learn or self.likelihood == Numbers.NAME:
                raise RuntimeError(f"{type(self).__name__} needs fit(train) before {action}")
            predictor = self.predictor = self._following(predictor)
        for network in predictor.reader.networks:
            frozen.require_unchanged(network, action)
        if self._has_own_outputs() and getattr(predictor.posterior, "method", None) is not self:
            predictor = self.predictor = replace(predictor, posterior=Own(self, self._posterior))
        return predictor

    def settled(self, action: str) -> Predictor:
        predictor = self.ready(action)
        if predictor.fitted:
            return predictor
        reader = predictor.reader.on(self._copies(follow=False))
        networks = predictor.posterior.networks(reader.networks)
        return replace(predictor, reader=reader, networks=networks, fitted=True)

    def exportable(self, action: str) -> Predictor:
        predictor = self.ready(action)
        if not self.single_pass:
            raise TypeError(
                f"{type(self).__name__} has no module(), since it needs more than one pass of a "
                "network. Use predict(), or a base method such as LastLayerLaplace."
            )
        return predictor

    def saved(self) -> Saved:
        if not type(self).__module__.startswith("rgpr."):
            raise TypeError(
                f"A {type(self).__name__} cannot be saved, since loading builds only rgpr's own "
                "base methods: fit it again where you need it."
            )
        return Saved.of(type(self).__name__, self._arguments(), self.predictor)

    def reader_for(self, schema: Schema, *, copy: bool = True) -> Reader:
        """A new one, on frozen copies of the user's networks."""
        return self._reader(self._copies(follow=False, copy=copy), schema)

    # For subclasses

    def _start(self, networks: list[nn.Module], likelihood: str | None) -> None:
        if likelihood is not None or None not in self._LIKELIHOODS:
            choice("likelihood", likelihood, [name for name in self._LIKELIHOODS if name])
        self.likelihood = likelihood
        self._given = list(map(frozen.require_module, networks))
        reader = self._reader(self._copies(follow=True), Schema())
        self.predictor = Predictor(reader, reader.networks, reader.likelihood, self._untrained())

    def _untrained(self) -> Posterior:
        """The posterior before any data have been seen."""
        return Tempered()

    @property
    def _posterior(self) -> Any:
        posterior = self.predictor.posterior
        return posterior.inherited if isinstance(posterior, Own) else posterior

    def _change(self, **changes: Any) -> None:
        self.predictor = self.predictor.changed(**changes)

    def _has_own_outputs(self) -> bool:
        return True

    def _reads_once(self) -> bool:
        """Whether `learn` makes one pass, so that a generator need not be kept in memory."""
        return type(self).learn is BaseMethod.learn

    def _arguments(self) -> dict[str, Any]:
        """The constructor's, but for the networks."""
        names = [name for name in inspect.signature(type(self)).parameters if "network" not in name]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def _fit(self, learn: Callable[[Self], None]) -> Self:
        """Let a draft learn on frozen networks. It replaces this model only if all goes well."""
        before = self.predictor
        draft: Self = copy.copy(self)
        known = before.reader.schema
        shares = any(frozen.notes_on(each).checksums for each in before.reader.networks)
        with shielded():
            schema = Schema(classes=known.classes, ignore_index=known.ignore_index)
            reader = self.reader_for(schema, copy=not shares)
            draft.predictor = before.changed(
                reader=reader,
                networks=reader.networks,
                likelihood=reader.likelihood,
                posterior=self._untrained(),
                training_rows=(),
                fitted=True,
                tuned=False,
            )
            draft._notes = notes = TrainingNotes()
            learn(draft)
            if notes.first:
                draft._conclude(notes)
        vars(self).update(vars(draft), _notes=None)
        if before.tuned:
            warn(f"fit() has undone {type(self).__name__}'s tuning: call tune() again.")
        return self

    def _conclude(self, notes: TrainingNotes) -> None:
        """Remember the training rows, and widen a noise that was measured on them."""
        self._change(training_rows=(notes.rows,))
        if self.noise_std is not None and self._given:
            size = sum(each.numel() for each in self.network.parameters())
            self._change(likelihood=Numbers(notes.sample.noise(self.noise_std, size)))

    def _tuned(self, validation: Data) -> Predictor:
        """By default only a regression has something to tune: its noise."""
        predictor = self.ready("tune()")
        if self.likelihood != Numbers.NAME:
            return predictor
        held_out = outputs_on(predictor, predictor.held_out(predictor.reader.examples(validation)))
        best = held_out[held_out.ordinary()].with_likeliest_noise()
        return predictor.changed(likelihood=best.likelihood, tuned=True)

    def _copies(self, *, follow: bool, copy: bool = True) -> list[nn.Module]:
        copies = [
            frozen.following(n) if follow else frozen.frozen(n, copy=copy) for n in self._given
        ]
        if self.likelihood is None:
            pool(frozen.unwrapped(copies[0]))
        return copies if self._device is None else [frozen.moved(n, self._device) for n in copies]

    def _reader(self, networks: list[nn.Module], schema: Schema) -> Reader:
        reader = Reader(networks, LIKELIHOODS[self.likelihood], schema)
        reader.allow_dropout, reader.device = self._ALLOWS_DROPOUT, self._device or CPU
        return reader

    def _following(self, predictor: Predictor) -> Predictor:
        """Until it has learnt something, each call takes the user's networks as they are then."""
        reader = predictor.reader.on(self._copies(follow=True))
        return replace(predictor, reader=reader, networks=reader.networks)


class BuiltIn(BaseMethod):
    """One of rgpr's own methods, whose outputs are those of its posterior."""

    thread_safe = True

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Outputs:
        """The method's `Gaussian` or `Samples` for one batch."""
        predictor = self.predictor
        if predictor.posterior is not self._posterior:  # A subclass is calling.
            predictor = replace(predictor, posterior=self._posterior)
        answer, _ = predictor.answer(predictor.reader.cast(x), Drawing("probit", samples, seed))
        return answer.outputs

    def _has_own_outputs(self) -> bool:
        return type(self).outputs is not BuiltIn.outputs


class Own(Posterior):
    """The posterior of a method that has its own `outputs`."""

    method: BaseMethod
    inherited: Posterior  # If its class is built on one of ours.

    @property
    def single_pass(self) -> bool:  # type: ignore[override]
        return self.method.single_pass

    def placed(self, place: Place) -> Any:
        return Own(self.method, self.central().placed(place))

    def central(self) -> Posterior:
        return self.inherited.central()

    def networks(self, given: list[nn.Module]) -> list[nn.Module]:
        return self.inherited.networks(given)

    def outputs(self, batch: Batch) -> Outputs:
        alone = not (self.method.thread_safe or torch.compiler.is_compiling())
        with _ONE_AT_A_TIME if alone else nullcontext():
            return self.method.outputs(batch.x, batch.samples, batch.seed)


def outputs_on(predictor: Predictor, examples: Iterable[Example]) -> HeldOut:
    """A base method's outputs for all the examples."""
    outputs, targets = [], []
    for x, y in examples:
        answer, _ = predictor.answer(x)
        predictor.reader.finite(answer.outputs.mean)
        outputs.append(answer.outputs)
        targets.append(y)
    return HeldOut.of(predictor.likelihood, outputs, torch.cat(targets))
