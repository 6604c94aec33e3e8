"""What the variational GP methods share: the GP layer, the ELBO, and its training."""

from __future__ import annotations

import copy
import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self, cast

import gpytorch
import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr._core.arguments import count, positive
from rgpr._core.likelihoods import class_logits, gaussian_nll, real_targets
from rgpr._core.precision import double_device
from rgpr._data import batches
from rgpr._network import training
from rgpr._network.running import placement
from rgpr.posteriors.base import BaseMethod
from rgpr.prediction import Gaussian

_DRAWS = 8  # of the outputs, for a classifier's expected log-likelihood
_SAMPLED_ROWS = 1024  # from which inducing points and scales are taken


class GPLayer(gpytorch.models.ApproximateGP):  # type: ignore[misc]
    """`size` independent zero-mean GPs in float64, with one kernel and whitened inducing values."""

    def __init__(self, kernel: Any, inducing: Tensor, size: int, *, movable: bool) -> None:
        variational = gpytorch.variational
        posterior = variational.CholeskyVariationalDistribution(len(inducing), torch.Size([size]))
        super().__init__(
            variational.VariationalStrategy(self, inducing.double(), posterior, movable)
        )
        self.kernel = gpytorch.kernels.ScaleKernel(kernel)
        self.double()
        # q(u) starts as the prior, or as the method sets it; never from the global generator.
        self.variational_strategy.variational_params_initialized.fill_(1)

    @property
    def posterior(self) -> Any:
        """q(u), with the parameters `variational_mean` and `chol_variational_covar`."""
        return self.variational_strategy._variational_distribution

    def forward(self, x: Tensor) -> Any:
        """The prior, as GPyTorch asks for it."""
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))

    def whiten(self, values: Tensor, jitter: float | None = None) -> Tensor:
        """L⁻¹·values, where LLᵀ is the prior covariance of the inducing values."""
        strategy = self.variational_strategy
        gram = self.kernel(strategy.inducing_points).add_jitter(jitter or strategy.jitter_val)
        root = torch.linalg.cholesky(gram.to_dense())
        return torch.linalg.solve_triangular(root, values, upper=False)  # type: ignore[no-any-return]

    def start_at(self, values: Tensor, jitter: float | None = None) -> None:
        """Centre q(u) on `values`, (inducing, size), with a tenth of the prior's spread."""
        self.posterior.variational_mean.copy_(self.whiten(values, jitter).T)
        self.posterior.chol_variational_covar.mul_(0.1)

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance of each GP, (n, size)."""
        latent = self(x)
        return latent.mean.T, latent.lazy_covariance_matrix.diagonal().T.clamp(min=1e-12)

    def cross(self, x: Tensor) -> Tensor:
        """The prior covariance of `x` with the inducing points, (n, inducing)."""
        # GPyTorch centres on its first argument, so there one far row would spoil all others.
        gram: Tensor = self.kernel(self.variational_strategy.inducing_points, x).to_dense()
        return gram.T

    def conditional(self, cross: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """`marginals` for any linear functionals of the GPs, with one Cholesky factor for all.

        Args:
            cross: Their covariance with the inducing values: (n, inducing), or one such per GP.
            prior: Their prior variance, (n,) or one number.
        """
        if self.training:
            self.train()  # empties GPyTorch's cached q(u), as its own forward pass would
        a = cross @ self.whiten(torch.eye(cross.shape[-1]).to(cross)).T
        mean = (a @ self.posterior.variational_mean[..., None])[..., 0]
        kept = (a @ self.posterior.chol_variational_covar.tril()).square().sum(dim=-1)
        return mean.T, (prior - a.square().sum(dim=-1) + kept).T.clamp(min=1e-12)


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

    single_pass = True
    _STEPS: ClassVar[int] = 1000  # that `fit` takes by default
    _STATE = (*BaseMethod._STATE, "_layout")
    _layout: dict[str, Tensor]
    _parts: nn.ModuleDict

    def fit(
        self,
        data: batches.Data,
        *,
        epochs: int | None = None,
        lr: float = 0.02,
        batch_size: int = batches.BATCH_SIZE,
        seed: int = 0,
    ) -> Self:
        """Maximise the ELBO with Adam, at a learning rate that falls linearly to zero.

        Args:
            data: Training data. Tensors and Datasets are shuffled; a loader should shuffle itself.
            epochs: By default enough for 1,000 steps (SVDKL and GPDNN: 300).
            lr: The first learning rate.
            batch_size: Rows per step.
            seed: For the inducing points, the order of the rows and the Monte Carlo draws.
        """
        lr, seed = positive("lr", lr), count("seed", seed, minimum=0)
        epochs = None if epochs is None else count("epochs", epochs)
        data = batches.repeatable(data)
        with self._fitting() as draft:
            with training.seeded(seed) as generator:
                rows, x, y = draft._sample(data, generator)
                draft._layout = draft._lay_out(x, y)
                draft._parts = draft._build()
            draft._place()
            draft._train(data, rows, epochs, lr, batch_size, seed)
        return self

    def outputs(self, x: Tensor, samples: int | None, seed: int) -> Gaussian:
        """The variational posterior over the outputs."""
        mean, variance, mixing = self._marginals(x)
        if mixing is None:
            return Gaussian(mean, variance)
        return Gaussian(mean, torch.stack([(mixing * row) @ mixing.T for row in variance]))

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""
        self._move(torch.device(device))
        if self._fitted:
            self._parts = copy.deepcopy(self._parts)
            self._place()
        return self

    @abstractmethod
    def _lay_out(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Inducing points and scales from a random sample; "spread" is the targets' (outputs,)."""

    @abstractmethod
    def _build(self) -> nn.ModuleDict: ...

    @abstractmethod
    def _marginals(self, x: Tensor) -> Marginals: ...

    @property
    def _gp(self) -> GPLayer:
        return cast(GPLayer, self._parts["gp"])

    @property
    def _device(self) -> torch.device:
        return placement(self.network)[0]

    def _move(self, device: torch.device) -> None:
        super().to(device)

    def _place(self) -> None:
        for name, part in self._parts.items():
            part.to(self._device if name == "backbone" else double_device(self._device))
        self._parts.train().eval()  # going through training mode empties GPyTorch's caches

    def _exact(self, tensor: Tensor) -> Tensor:
        return tensor.to(double_device(self._device)).double()

    def _rates(self, lr: float) -> list[dict[str, Any]]:
        return [{"params": self._parts.parameters(), "lr": lr}]

    def _sample(self, data: batches.Data, generator: torch.Generator) -> tuple[int, Tensor, Tensor]:
        """Count the rows, and keep those with the smallest random keys."""
        rows, kept = 0, None
        for x, y in self.examples(data):
            new = (torch.rand(len(x), generator=generator), x.cpu(), y)
            both = (
                new if kept is None else [torch.cat(pair) for pair in zip(kept, new, strict=True)]
            )
            order = both[0].argsort()[: max(_SAMPLED_ROWS, getattr(self, "inducing_points", 0))]
            rows, kept = rows + len(x), [column[order] for column in both]
        assert kept is not None
        return rows, kept[1], kept[2]

    def _train(
        self, data: batches.Data, rows: int, epochs: int | None, lr: float, size: int, seed: int
    ) -> None:
        steps = max(1, sum(len(x) > 1 for x in batches.inputs(data, size)))
        epochs = epochs or math.ceil(self._STEPS / steps)
        log_noise = self._exact(self._layout["spread"] / 2).log().requires_grad_()
        optimizer = torch.optim.Adam([*self._rates(lr), {"params": [log_noise], "lr": lr}])
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * steps)

        def loss(x: Tensor, y: Tensor) -> Tensor:  # −ELBO / rows
            marginals = self._marginals(x)
            penalty: Tensor = self._gp.variational_strategy.kl_divergence().sum() / rows
            if self.likelihood == "classification":
                return _expected_cross_entropy(marginals, y) + penalty
            return _expected_gaussian_nll(marginals, y, (2 * log_noise).exp()) + penalty

        self._parts.train()
        options: dict[str, Any] = {"epochs": epochs, "seed": seed, "batch_size": size}
        label = type(self).__name__
        training.train(loss, optimizer, data, label=label, after_step=schedule.step, **options)
        self._parts.eval()
        if self.likelihood == "regression":
            self._noise_std = log_noise.detach().exp().cpu()

    def _centre(self, x: Tensor) -> Tensor:
        return self._marginals(x).mean

    def _needs_fit(self) -> bool:
        return True

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"parts": dict(self._parts.state_dict())}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        with training.seeded(0), torch.no_grad():
            self._parts = self._build()
        self._parts.load_state_dict(state["parts"])
        self._place()


def spread(values: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 where it is constant."""
    deviation = values.double().std(dim=0, correction=0)
    return deviation.where(deviation > 1e-12, 1.0)


def rbf(points: Tensor, **options: Any) -> Any:
    """An RBF kernel whose lengthscale starts at the median distance between `points`."""
    kernel = gpytorch.kernels.RBFKernel(**options).double()
    distances = torch.pdist(points.double())
    kernel.lengthscale = distances[distances > 0].median().nan_to_num(1.0)
    return kernel


def _expected_cross_entropy(marginals: Marginals, labels: Tensor) -> Tensor:
    mean, variance, mixing = marginals
    noise = variance.sqrt() * torch.randn(_DRAWS, *variance.shape).to(variance)
    logits = class_logits(mean + (noise if mixing is None else noise @ mixing.T)).flatten(0, 1)
    return functional.cross_entropy(logits, labels.flatten().long().repeat(_DRAWS).to(mean.device))


def _expected_gaussian_nll(marginals: Marginals, targets: Tensor, noise: Tensor) -> Tensor:
    mean, variance, mixing = marginals
    variance = variance if mixing is None else variance @ mixing.square().T
    misfit = gaussian_nll(real_targets(targets, mean.shape[1]).to(mean), mean, noise)
    return misfit + (variance / noise).sum(dim=1).mean() / 2
