"""What the Laplace approximations share: the likelihood's curvature and the choice of prior."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from rgpr._core.arguments import positive
from rgpr._core.likelihoods import class_logits
from rgpr._core.precision import double
from rgpr._data import batches
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.scoring import Cached

_PRIORS = [10 ** (step / 2) for step in range(16, -9, -1)]  # 1e8 down to 1e-4


class Laplace(BaseMethod):
    """N(trained weights, (H + τI)⁻¹), with H the Gauss-Newton matrix summed over the data.

    Attributes:
        prior_precision: τ. It can be set after `fit`, since H is stored without it.
    """

    _REMEDY = "the prior is too wide. Call tune(validation) or raise prior_precision"
    _STATE = (*BaseMethod._STATE, "_given_prior", "_prior")

    def __init__(self, network: nn.Module, likelihood: str, prior_precision: float | None) -> None:
        super().__init__(network, likelihood)
        self._given_prior = self._prior = None
        if prior_precision is not None:
            self.prior_precision = prior_precision

    @property
    def prior_precision(self) -> float | None:
        """τ: as given, or as `fit` or `tune` chose it."""
        return self._prior

    @prior_precision.setter
    def prior_precision(self, value: float) -> None:
        self._given_prior = self._prior = positive("prior_precision", value)

    _prior: float | None
    _given_prior: float | None

    def learn(self, data: batches.Data) -> None:
        """Estimate the noise of a regression, accumulate H, and choose τ."""
        if self.likelihood == "regression":
            super().learn(data)
        self._learn_curvature(data)
        self._prior = self._given_prior or self._default_prior()

    @abstractmethod
    def _learn_curvature(self, data: batches.Data) -> None: ...

    @abstractmethod
    def _default_prior(self) -> float | None: ...

    @abstractmethod
    def _validation_outputs(self, data: batches.Data, priors: list[float]) -> Iterator[Cached]:
        """The outputs on `data` under each prior in turn."""

    def _tune(self, validation: batches.Data) -> None:
        if not self._fitted:
            raise RuntimeError(f"{type(self).__name__} needs fit(train) before tune()")
        self._witnesses = [] if self.likelihood == "classification" else None
        priors = sorted({*_PRIORS, self._prior or 1.0}, reverse=True)
        losses: dict[float, float] = {}
        for prior, cached in zip(priors, self._validation_outputs(validation, priors), strict=True):
            loss = cached.nll().item()
            if losses and not loss < min(losses.values()) + 1:
                break  # wider priors only get worse, and may be costly to try
            losses[prior] = self._finite(torch.tensor(loss, dtype=torch.float64)).item()
        self._prior = min(losses, key=losses.__getitem__)

    def _hessian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The NLL's Hessian in the outputs, as d and q in diag(d) − qqᵀ: both (n, outputs)."""
        outputs = self._finite(double(outputs))
        if self._noise_std is not None:
            precision = self._noise_std.to(outputs).pow(-2).expand_as(outputs)
            return precision, torch.zeros_like(outputs)
        probs = class_logits(outputs).softmax(dim=1)[:, -outputs.shape[1] :]
        return probs, probs

    def _regression_mean(self, x: Tensor) -> Tensor:
        return self.forward(x).cpu().double()

    def _reads_once(self) -> bool:
        return self.likelihood == "classification"


def evidence_prior(eigenvalues: Iterable[Tensor], weights: Iterable[Tensor]) -> float:
    """The τ that maximises the Laplace marginal likelihood, between 1e-8 and 1e12.

    Its derivative vanishes where τ‖θ‖² = Σ λ/(λ + τ). The left side grows with τ and the right
    side falls, so bisection finds the only such point.

    Args:
        eigenvalues: λ, the eigenvalues of H, in any number of pieces.
        weights: θ, likewise.
    """
    pieces = [piece.flatten() for piece in eigenvalues]
    norm = sum(double(weight).square().sum().item() for weight in weights)
    low, high = 1e-8, 1e12
    while high / low > 1 + 1e-6:
        middle = math.sqrt(low * high)
        determined = sum((piece / (piece + middle)).sum().item() for piece in pieces)
        low, high = (middle, high) if middle * norm < determined else (low, middle)
    return high
