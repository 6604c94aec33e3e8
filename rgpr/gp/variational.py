"""What the GP methods share: training on the evidence lower bound (ELBO)."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.bases.training import Loop, Trained
from rgpr.checks import count
from rgpr.gaussian_processes import GaussianProcess
from rgpr.intake.data.batches import BATCH_SIZE, Data, repeatable
from rgpr.intake.data.inputs import Example, Inputs
from rgpr.intake.passes import Batch
from rgpr.likelihoods import Numbers
from rgpr.outputs import Gaussian, class_logits
from rgpr.precision import EXACT
from rgpr.predictor import Predictor
from rgpr.records import mapped, tensors_of
from rgpr.sums.rare import FEWEST
from rgpr.torch_settings import seeded

_DRAWS = 8  # So many draws of the outputs give a classifier's expected log-likelihood.
_SAMPLED_ROWS = 1024  # The inducing points and the scales are taken from so many rows.


class Start(NamedTuple):
    """Where training starts."""

    posterior: GaussianProcess  # What is to be trained is a parameter.
    noise: Tensor  # Twice a regression's first noise.


class Variational(Trained):
    """A base method with a layer of GPs."""

    single_pass = True
    _LIKELIHOODS: ClassVar[tuple[str | None, ...]] = ("classification", "regression")
    _STEPS: ClassVar[int] = 1000  # `fit` takes so many by default.

    def fit(
        self,
        data: Data,
        *,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int = BATCH_SIZE,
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
        seed, data = count("seed", seed, minimum=0), repeatable(data)
        if epochs is not None:
            count("epochs", epochs)

        def train(draft: Variational, rate: float) -> None:
            with seeded(seed) as generator:
                rows, sample = draft._sample(data, generator)
                start = draft._first_posterior(*sample)
            for predictor in draft._training(start, data, rows, epochs, rate, batch_size, seed):
                if after_epoch is not None:
                    view: Any = copy.copy(draft)
                    vars(view).update(predictor=predictor, _notes=None)
                    after_epoch(view)
            draft.predictor = predictor

        return self._fit_at(lr, [0.02, 0.002, 0.0002], train)

    def learn(self, data: Data) -> None:
        """All learning is done by `fit`, which takes the settings of the training."""

    @abstractmethod
    def _columns(self, batch: Batch) -> list[Tensor]:
        """What `_first_posterior` needs of each row, in shapes that are the same in all batches."""

    @abstractmethod
    def _first_posterior(self, y: Tensor, *columns: Tensor) -> Start:
        """From a random sample of the rows."""

    def _observed(self, data: Data) -> Iterator[Example]:
        return self.examples(data)

    def _backbones(self) -> list[nn.Module]:
        """Copies of the network that train too, in train mode."""
        return []

    def _optimizer(self, posterior: Any, backbones: list[nn.Module], lr: float) -> Any:
        return torch.optim.Adam(parameters_of(posterior), lr)

    def _trained(self, posterior: Any, backbones: list[nn.Module]) -> dict[str, Any]:
        """The predictor's new parts."""
        return {"posterior": mapped(posterior, lambda tensor: EXACT(tensor.detach()).clone())}

    def _sample(self, data: Data, generator: torch.Generator) -> tuple[int, list[Tensor]]:
        """Count the rows, and keep the targets and the columns of those with the least keys."""
        wanted = max(_SAMPLED_ROWS, FEWEST * (1 + getattr(self, "inducing_points", 0)))
        rows, kept = 0, list[Tensor]()
        for x, y in self._observed(data):
            new = [torch.rand(len(y), generator=generator), y]
            new += [EXACT(column) for column in self._columns(self.predictor.batch(x))]
            if kept:
                new = [torch.cat(pair) for pair in zip(kept, new, strict=True)]
            order = new[0].argsort()[:wanted]
            kept = [column[order] for column in new]
            rows += len(y)
        return rows, kept[1:]

    def _training(
        self,
        start: Start,
        data: Data,
        rows: int,
        epochs: int | None,
        lr: float,
        size: int,
        seed: int,
    ) -> Iterator[Predictor]:
        """The model after each epoch."""
        reader, backbones = self.predictor.reader, self._backbones()
        exact = reader.place().widened()
        posterior = mapped(
            start.posterior, lambda t: exact(t).detach().requires_grad_(t.requires_grad)
        )
        log_noise = exact(start.noise / 2).log().requires_grad_()
        loop = Loop(type(self).__name__, reader, data, size, backbones)
        steps = loop.steps_per_epoch()
        epochs = epochs or math.ceil(self._STEPS / steps)
        optimizer = self._optimizer(posterior, backbones, lr)
        optimizer.add_param_group({"params": [log_noise], "lr": lr})
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * steps)
        running = replace(self.predictor, networks=backbones or reader.networks)

        def loss(x: Inputs, y: Tensor) -> Tensor:  # This is −ELBO / rows.
            outputs = posterior.placed(exact).outputs(running.batch(x))
            if self.likelihood == Numbers.NAME:
                misfit = _expected_gaussian_nll(outputs, y.to(exact.device), log_noise.exp())
            else:
                misfit = _expected_cross_entropy(outputs, y)
            return misfit + posterior.layer.divergence() / rows  # type: ignore[no-any-return]

        for _ in loop.epochs(loss, optimizer, epochs, seed, schedule.step):
            changes = self._trained(posterior, backbones)
            if self.likelihood == Numbers.NAME:
                changes["likelihood"] = Numbers(EXACT(log_noise.detach().exp()))
            yield self.predictor.changed(**changes)


def parameters_of(record: object) -> list[Tensor]:
    """The tensors that train."""
    return [tensor for tensor in tensors_of(record) if tensor.requires_grad]


def _expected_cross_entropy(outputs: Gaussian, labels: Tensor) -> Tensor:
    variance = outputs.covariance
    noise = variance.sqrt() * torch.randn(_DRAWS, *variance.shape).to(variance)
    logits = outputs.mean + (noise if outputs.basis is None else noise @ outputs.basis.T)
    labels = labels.repeat(_DRAWS).to(logits.device)
    return functional.cross_entropy(class_logits(logits).flatten(0, 1), labels)


def _expected_gaussian_nll(outputs: Gaussian, targets: Tensor, noise: Tensor) -> Tensor:
    at_the_mean = Numbers(noise).nll(outputs.mean[None], torch.zeros_like(noise), targets)
    return at_the_mean + (outputs.variance / noise.square()).sum(dim=1).mean() / 2
