"""The mutual information between a row's target and the outputs: what more data could settle."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rgpr._core.outputs import Outputs, Samples, compact, covariances, drawn_probs

_DRAWS = 1000
_KEPT = 32  # numbers for each output of a row, up to which its distribution is kept for later


class Information:
    """Of one batch. It takes draws, so it is worked out only when asked for, if that is possible.

    Args:
        outputs: The base method's.
        added: The residual variance, (n, 1) or (n, outputs), if there is any.
        noise_std: Of a regression.
    """

    def __init__(self, outputs: Outputs, added: Tensor | None, noise_std: Tensor | None) -> None:
        kept, size = compact(outputs)
        self._known: Tensor | tuple[Outputs, Tensor | None, Tensor | None] = kept, added, noise_std
        if size > _KEPT:
            self.value()

    def value(self) -> Tensor:
        """In nats, (n,)."""
        known = self._known
        if not isinstance(known, Tensor):
            outputs, added, noise = known
            added = outputs.mean.new_zeros(len(outputs.mean), 1) if added is None else added
            known = (
                _of_classes(outputs, added) if noise is None else _of_values(outputs, added, noise)
            )
            self._known = known
        return known


def _of_classes(outputs: Outputs, added: Tensor) -> Tensor:
    """The entropy of the mean probabilities, less the mean of their entropies."""
    exact = isinstance(outputs, Samples) and not added.any()
    generator = torch.Generator().manual_seed(0)
    total = entropies = torch.zeros(())
    drawn = 0
    for probs in drawn_probs(outputs, added[:, 0], None if exact else _DRAWS, generator):
        total, drawn = total + probs.sum(dim=0), drawn + len(probs)
        entropies = entropies + torch.special.entr(probs).sum(dim=(0, 2))
    found: Tensor = torch.special.entr(total / drawn).sum(dim=1) - entropies / drawn
    return found.clamp(min=0).nan_to_num(math.log(total.shape[1]))  # the limit, where it overflowed


def _of_values(outputs: Outputs, added: Tensor, noise: Tensor) -> Tensor:
    """½·log det(I + Σ), with Σ the outputs' covariance in units of the noise."""
    spread = covariances(outputs)
    if spread.ndim == 2:
        found = ((spread + added) / noise.square()).log1p().sum(dim=1)
    else:
        found = (spread / noise.outer(noise) + (1 + added / noise.square()).diag_embed()).logdet()
    return found.nan_to_num(torch.inf, torch.inf) / 2
