"""What the variational GP methods share: the ELBO, and its training."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr._core.arguments import count
from rgpr._core.constants import ExactConstants
from rgpr._core.precision import MODE, double_device
from rgpr._core.rare import FEWEST
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network import training
from rgpr._passes.network.copies import duplicate
from rgpr._storage.file import Entry
from rgpr.gp.layer import FrozenLayer, GPLayer
from rgpr.likelihoods.numbers import gaussian_nll
from rgpr.likelihoods.outputs import Gaussian, class_logits
from rgpr.posteriors.base import BaseMethod

_DRAWS = 8  # of the outputs, for a classifier's expected log-likelihood
_SAMPLED_ROWS = 1024  # from which inducing points and scales are taken


class Marginals(NamedTuple):
    """Outputs with the covariance mixing·diag(variance)·mixingᵀ."""

    mean: Tensor  # (n, outputs)
    variance: Tensor  # (n, GPs)
    mixing: Tensor | None = None  # (outputs, GPs); None is the identity


class VariationalMethod(BaseMethod):
    """A base method whose GP layer is trained on the evidence lower bound.

    A subclass keeps its trainable parts in `_parts`, with the `GPLayer` under "gp", and its other
    tensors in `_layout`, from which `_build` can make those parts again when a file is loaded.
    """

    single_pass = thread_safe = True
    _LEARNS = True
    _LIKELIHOODS: ClassVar[tuple[str, ...]] = ("classification", "regression")
    _STEPS: ClassVar[int] = 1000  # that `fit` takes by default
    _STATE = (*BaseMethod._STATE, "_layout", "_holds_rows")
    _holds_rows = False  # as the inducing points in files of versions 1 and 2 do
    _layout: dict[str, Tensor]
    _parts: nn.ModuleDict
    _frozen: tuple[FrozenLayer, ExactConstants] | None = None  # all that is left to a prediction

    def fit(
        self,
        data: batches.Data,
        *,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int = batches.BATCH_SIZE,
        seed: int = 0,
        after_epoch: Callable[[Self], object] | None = None,
    ) -> Self:
        """Maximise the ELBO with Adam, at a learning rate that falls linearly to zero.

        Args:
            data: Training data. Tensors and Datasets are shuffled; a loader should shuffle itself.
            epochs: By default enough for 1,000 steps (SVDKL and GPDNN: 300).
            lr: The first learning rate. None takes 0.02, or if that leaves the model much worse
                than its network, 0.002 and then 0.0002.
            batch_size: Rows per step.
            seed: For the inducing points, the order of the rows and the Monte Carlo draws.
            after_epoch: Is given the model as it stands after each epoch, for a learning curve.

        Examples:
            >>> base = rgpr.gp.SVGP(inducing_points=10).fit(train, epochs=5, lr=0.1, batch_size=64)
            >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
            True
        """
        seed = count("seed", seed, minimum=0)
        epochs = None if epochs is None else count("epochs", epochs)
        data = batches.repeatable(data)

        def train(draft: Self, rate: float) -> None:
            draft._frozen, draft._holds_rows = None, False
            with training.seeded(seed) as generator:
                rows, points, y = draft._sample(data, generator)
                draft._layout = draft._lay_out(points, y)
                draft._parts = draft._build()
            draft._place()
            draft._train(data, rows, epochs, rate, batch_size, seed, after_epoch)
            draft._freeze()

        self._fit_by_training(train, lr, [0.02, 0.002, 0.0002])
        return self

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Gaussian:
        """The variational posterior over the outputs."""
        mean, variance, mixing = self._marginals(x)
        return Gaussian(mean, variance, basis=mixing)

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""
        self._move(torch.device(device))
        if self._fitted:
            parts = self._parts.items()
            copies = {n: (duplicate if n == "backbone" else copy.deepcopy)(p) for n, p in parts}
            self._parts = nn.ModuleDict(copies)
            self._place()
        return self

    def _central_outputs(self, x: Inputs) -> Tensor:
        """The posterior mean."""
        return self._marginals(x).mean

    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        """Without GPyTorch's modules, and with one network at most."""
        slim, network, device = super()._for_export()
        slim._parts = nn.ModuleDict({n: part for n, part in self._parts.items() if part is network})
        vars(slim).update({} if network is None else {"network": network}, _layout={})
        return slim, network, device

    def _require_discreet(self) -> None:
        super()._require_discreet()
        if self._holds_rows:
            raise ValueError(
                f"This {type(self).__name__} is from an earlier release, whose inducing points are "
                "training rows, and rgpr writes none to a file. Fit it again, and save that."
            )

    def _entry(self) -> Entry:
        """What a file stores."""
        entry = super()._entry()
        entry["state"]["parts"] = dict(self._parts.state_dict())
        return entry

    def _restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `_entry`."""
        super()._restore(state)
        with training.seeded(0), torch.no_grad():
            self._parts = self._build().eval()  # as it was saved, which matters to adapters
            self._parts.load_state_dict(state["parts"])
            self._place()
            self._freeze()

    @abstractmethod
    def _points(self, x: Inputs) -> list[Tensor]:
        """What `_lay_out` needs of each row, in shapes that are the same in all batches."""

    @abstractmethod
    def _lay_out(self, points: list[Tensor], y: Tensor) -> dict[str, Tensor]:
        """Inducing points and scales from a random sample; "spread" is the targets' (outputs,)."""

    @abstractmethod
    def _build(self) -> nn.ModuleDict: ...

    @abstractmethod
    def _marginals(self, x: Inputs) -> Marginals: ...

    @property
    def _gp(self) -> GPLayer:
        return cast(GPLayer, self._parts["gp"])

    @property
    def _latent(self) -> GPLayer | FrozenLayer:
        return self._gp if self._frozen is None else self._frozen[0]

    def _learnt(self) -> dict[str, Tensor]:
        """Parameters outside the GP layer that `_marginals` needs."""
        return {}

    def _values(self, like: Tensor, *names: str) -> list[Tensor]:
        """Those tensors of the layout, or of `_learnt`, in float64 on the device of `like`."""
        if self._frozen is not None:
            return [self._frozen[1].like(name, like) for name in names]
        tensors = self._layout | self._learnt()
        return [tensors[name].to(like) for name in names]

    def _freeze(self) -> None:
        tensors = (self._layout | self._learnt()).items()
        fixed = {name: t.detach().clone() for name, t in tensors if name != "inducing"}
        self._frozen = FrozenLayer(self._gp), ExactConstants(fixed)

    def _move(self, device: torch.device) -> None:
        super().to(device)

    def _place(self) -> None:
        for name, part in self._parts.items():
            part.to(self._device if name == "backbone" else double_device(self._device))
        self._gp.train()  # going through training mode empties GPyTorch's caches
        self._parts.eval()

    def _exact(self, tensor: Tensor) -> Tensor:
        return (tensor if MODE.exported else tensor.to(double_device(self._device))).double()

    def _optimizer(self, lr: float) -> torch.optim.Optimizer:
        return torch.optim.Adam(self._parts.parameters(), lr)

    def _sample(
        self, data: batches.Data, generator: torch.Generator
    ) -> tuple[int, list[Tensor], Tensor]:
        """Count the rows, and keep those with the smallest random keys."""
        rows, kept = 0, None
        wanted = max(_SAMPLED_ROWS, FEWEST * (1 + getattr(self, "inducing_points", 0)))
        for x, y in self.examples(data):
            new = (torch.rand(len(x), generator=generator), y, *(p.cpu() for p in self._points(x)))
            both = (
                new if kept is None else [torch.cat(pair) for pair in zip(kept, new, strict=True)]
            )
            order = both[0].argsort()[:wanted]
            rows, kept = rows + len(x), [column[order] for column in both]
        assert kept is not None
        return rows, kept[2:], kept[1]

    def _train(
        self,
        data: batches.Data,
        rows: int,
        epochs: int | None,
        lr: float,
        size: int,
        seed: int,
        watcher: Callable[[Self], object] | None,
    ) -> None:
        self._start_training()
        fewest = training.fewest_rows(self._parts)
        steps = max(1, sum(len(x) >= fewest for x, _ in self._reader.examples(data, size)))
        epochs = epochs or math.ceil(self._STEPS / steps)
        log_noise = self._exact(self._layout["spread"] / 2).log().requires_grad_()
        optimizer = self._optimizer(lr)
        optimizer.add_param_group({"params": [log_noise], "lr": lr})
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * steps)

        def loss(x: Inputs, y: Tensor) -> Tensor:  # −ELBO / rows
            marginals = self._marginals(x)
            penalty: Tensor = self._gp.variational_strategy.kl_divergence().sum() / rows
            if not self._family.HAS_NOISE:
                return _expected_cross_entropy(marginals, y) + penalty
            return _expected_gaussian_nll(marginals, y, (2 * log_noise).exp()) + penalty

        options: dict[str, Any] = {"epochs": epochs, "seed": seed, "batch_size": size}
        options |= {"label": type(self).__name__, "read": self._reader.examples, "fewest": fewest}
        options |= {"after_step": schedule.step, "after_epoch": lambda done: self._show(watcher)}
        training.train(loss, optimizer, data, **options)
        self._parts.eval()
        if self._family.HAS_NOISE:
            self._noise_std = log_noise.detach().exp().cpu()

    def _show(self, watcher: Callable[[Self], object] | None) -> None:
        if watcher is not None:
            view = copy.copy(self)
            view._parts.eval()
            view._freeze()
            view._fitted, view._witnesses = True, None
            watcher(view)
            self._start_training()

    def _start_training(self) -> None:
        self._parts.train()


def spread(values: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 where it is constant."""
    deviation = values.double().std(dim=0, correction=0)
    return deviation.where(deviation > 1e-12 * values.abs().amax(dim=0), 1.0)


def _expected_cross_entropy(marginals: Marginals, labels: Tensor) -> Tensor:
    mean, variance, mixing = marginals
    noise = variance.sqrt() * torch.randn(_DRAWS, *variance.shape).to(variance)
    logits = class_logits(mean + (noise if mixing is None else noise @ mixing.T)).flatten(0, 1)
    return functional.cross_entropy(logits, labels.repeat(_DRAWS).to(mean.device))


def _expected_gaussian_nll(marginals: Marginals, targets: Tensor, noise: Tensor) -> Tensor:
    mean, variance, mixing = marginals
    variance = variance if mixing is None else variance @ mixing.square().T
    misfit = gaussian_nll(targets.to(mean), mean, noise)
    return misfit + (variance / noise).sum(dim=1).mean() / 2
