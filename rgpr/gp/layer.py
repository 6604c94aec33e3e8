"""A layer of variational GPs: in GPyTorch while it trains, and in plain tensors afterwards."""

from __future__ import annotations

from typing import Any

import gpytorch
import torch
from torch import Tensor

from rgpr._core.constants import ExactConstants
from rgpr.gp.kernel import DSCSKernel
from rgpr.kernels import dscs_gram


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
        root = gram.cholesky().to_dense()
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

    def gram(self, x: Tensor) -> Tensor:
        """The prior covariance within each set of points, (n, p, d) to (n, p, p)."""
        return self.kernel(x).to_dense()  # type: ignore[no-any-return]

    def prior_variance(self, x: Tensor) -> Tensor:
        """Of an RBF kernel, which has the same everywhere."""
        return self.kernel.outputscale + self.variational_strategy.jitter_val  # type: ignore[no-any-return]

    def conditional(self, cross: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """`marginals` for any linear functionals of the GPs, with one Cholesky factor for all.

        Args:
            cross: Their covariance with the inducing values: (n, inducing), or one such per GP.
            prior: Their prior variance, (n,) or one number.
        """
        if self.training:
            self.train()  # empties GPyTorch's cached q(u), as its own forward pass would
        return _conditional(cross, prior, *self.factors())

    def factors(self) -> tuple[Tensor, Tensor, Tensor]:
        """L⁻¹, and the mean and the Cholesky factor of q(u)."""
        mean = self.posterior.variational_mean
        inverse = self.whiten(torch.eye(mean.shape[1]).to(mean))
        return inverse, mean, self.posterior.chol_variational_covar.tril()


class FrozenLayer:
    """What a trained `GPLayer` computes, without GPyTorch's caches, settings and branches."""

    def __init__(self, layer: GPLayer) -> None:
        kernel, strategy = layer.kernel.base_kernel, layer.variational_strategy
        inducing = strategy.inducing_points
        # One row for each RBF kernel in the sum, with zeros for the coordinates that it ignores.
        terms = [] if isinstance(kernel, DSCSKernel) else getattr(kernel, "kernels", [kernel])
        rates = inducing.new_zeros(len(terms), inducing.shape[1])
        for rate, term in zip(rates, terms, strict=True):
            rate[slice(None) if term.active_dims is None else term.active_dims] = (
                1 / term.lengthscale
            )
        tensors = dict(zip(("inverse", "mean", "root"), layer.factors(), strict=True))
        tensors |= {"inducing": inducing, "scale": layer.kernel.outputscale}
        tensors |= {"rates": rates} if len(terms) else {}
        self._jitter = strategy.jitter_val
        self._fixed = ExactConstants({name: t.detach().clone() for name, t in tensors.items()})

    def marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """See `GPLayer`."""
        return self.conditional(self.cross(x), self.prior_variance(x))

    def cross(self, x: Tensor) -> Tensor:
        """See `GPLayer`."""
        return self._kernel(x, self._fixed.like("inducing", x))

    def gram(self, x: Tensor) -> Tensor:
        """See `GPLayer`."""
        return self._kernel(x, x)

    def prior_variance(self, x: Tensor) -> Tensor:
        """At each point, or one number for an RBF kernel."""
        rbf = "rates" in self._fixed
        diagonal = self._fixed["rates"].shape[0] if rbf else x.abs().pow(3).mean(dim=1) / 3
        variance: Tensor = self._fixed.like("scale", x) * diagonal + self._jitter
        return variance

    def conditional(self, cross: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """See `GPLayer`."""
        factors = (self._fixed.like(name, cross) for name in ("inverse", "mean", "root"))
        return _conditional(cross, prior, *factors)

    def _kernel(self, a: Tensor, b: Tensor) -> Tensor:
        scale = self._fixed.like("scale", a)
        if "rates" not in self._fixed:
            return scale * dscs_gram(a, b)
        centre = b.mean(dim=-2, keepdim=True)
        total: Tensor = torch.zeros_like(scale)
        for rate in self._fixed.like("rates", a).unbind():
            u, v = (a - centre) * rate, (b - centre) * rate
            squares = (u * u).sum(-1)[..., None] + (v * v).sum(-1)[..., None, :] - 2 * u @ v.mT
            total = total + (squares.clamp(min=0) / -2).exp()
        return total * scale


def rbf(points: Tensor, **options: Any) -> Any:
    """An RBF kernel whose lengthscale starts at the median distance between `points`."""
    kernel = gpytorch.kernels.RBFKernel(**options).double()
    distances = torch.pdist(points.double())
    kernel.lengthscale = distances[distances > 0].median().nan_to_num(1.0)
    return kernel


def _conditional(
    cross: Tensor, prior: Tensor, inverse: Tensor, mean: Tensor, root: Tensor
) -> tuple[Tensor, Tensor]:
    a = cross @ inverse.T
    kept = (a @ root).square().sum(dim=-1)
    variance = (prior - a.square().sum(dim=-1) + kept).T.clamp(min=1e-12)
    return (a @ mean[..., None])[..., 0].T, variance
