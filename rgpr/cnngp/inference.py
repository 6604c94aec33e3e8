"""Monte Carlo dropout as variational inference: the posterior over a layer, and the ELBO.

q draws each row of a weight matrix as M with probability π, and as zero otherwise. Layers store
the mean πM and their dropout divides by π, as torch's does, so eval mode gives the mean network.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.checks import count, probability
from rgpr.cnngp import masks
from rgpr.intake.network.frozen import require_module
from rgpr.intake.network.running import call
from rgpr.likelihoods.classes import class_labels
from rgpr.outputs import class_logits
from rgpr.precision import sent, single

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Variational(nn.Module, ABC):
    """A module with a share in the KL term."""

    @abstractmethod
    def kl(self) -> Tensor:
        """KL[q ‖ p] of this module's own weights, up to a constant."""


def dropout_kl(mean: Tensor, keep: float, prior_variance: float = 1.0) -> Tensor:
    """(π/2)·‖M‖² / the prior's variance, for weights that are stored as their mean πM."""
    return single(mean).square().sum() / (2 * keep * prior_variance)


class DropoutLayer(Variational):
    """A linear or convolutional layer under the prior N(0, I), with dropout on its input."""

    def __init__(self, layer: Any, keep: float) -> None:
        super().__init__()
        self.dropout, self.layer = masks.Dropout(1 - probability("keep", keep)), layer

    def forward(self, x: Tensor) -> Tensor:
        """Dropping an input drops the weights that read it."""
        return self.layer(self.dropout(x))  # type: ignore[no-any-return]

    def kl(self) -> Tensor:
        """Of the weights; a bias is a point estimate."""
        return dropout_kl(self.layer.weight, 1 - self.dropout.p)


def with_dropout(backbone: nn.Module, keep: float = 0.95) -> nn.Module:
    """A copy of `backbone` whose filters Ψ have a dropout posterior and a term in the ELBO.

    Every linear or convolutional layer gets dropout on its input, except the first that the
    backbone lists, which is taken to read the pixels. Attention layers are left as they are.

    Args:
        backbone: Any network. It is not changed.
        keep: π, the probability that an input is kept.

    Examples:
        >>> backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 8, 3))
        >>> rgpr.cnngp.with_dropout(backbone, keep=0.9)(torch.rand(5, 1, 8, 8)).shape
        torch.Size([5, 8, 4, 4])
    """
    keep, holder = probability("keep", keep), nn.Sequential(copy.deepcopy(require_module(backbone)))
    wrapped: dict[nn.Module, DropoutLayer] = {}  # a layer that is used twice counts once

    def visit(parent: nn.Module) -> None:
        for name, child in parent._modules.items():
            if isinstance(child, _WEIGHTED):
                layer = DropoutLayer(child, keep if wrapped else 1.0).train(child.training)
                setattr(parent, name, wrapped.setdefault(child, layer))
            elif child is not None and not isinstance(child, Variational | nn.MultiheadAttention):
                visit(child)

    visit(holder)
    return holder[0]


def kl_divergence(network: nn.Module) -> Tensor:
    """The ELBO's KL term: the sum over W, Ω and the filters of `with_dropout`.

    Args:
        network: Any module that holds such layers.

    Examples:
        >>> rgpr.cnngp.kl_divergence(rgpr.cnngp.GPHead(2, 3)).item() >= 0
        True
    """
    terms = [module.kl() for module in network.modules() if isinstance(module, Variational)]
    if not terms:
        raise ValueError(
            "The network has no variational weights: give it a GPHead, or use with_dropout."
        )
    return torch.stack(terms).sum()


def elbo(network: nn.Module, x: Tensor, labels: Tensor, total: int, samples: int = 1) -> Tensor:
    """An unbiased estimate of a classifier's evidence lower bound, from one minibatch.

    This is (n/m)·(1/N_MC)·Σᵢ Σₖ log p(yₖ | xₖ, masksᵢ) − KL. Minimise −elbo / n, which has the
    size of a mean cross-entropy. For regression, add `kl_divergence` / n to your own loss.

    Args:
        network: In train mode, so that it draws masks.
        x: The minibatch's m inputs.
        labels: Their classes, (m,). On the CPU they are checked without stopping a GPU.
        total: n, the number of training examples.
        samples: N_MC, the number of passes.

    Examples:
        >>> from rgpr import cnngp
        >>> head = cnngp.GPHead(2, 3)
        >>> loss = -cnngp.elbo(head, x[:50], y[:50], total=len(x)) / len(x)
        >>> loss.backward()
    """
    if not network.training:
        raise ValueError("In eval mode the network draws no masks: call network.train() first.")
    if len(x) == 0 or len(x) != len(labels):
        raise ValueError(f"A minibatch needs one label per input, not {len(labels)} for {len(x)}.")
    total, samples = count("total", total, minimum=len(x)), count("samples", samples)
    logits = class_logits(
        single(torch.cat([call(network, x).reshape(len(x), -1) for _ in range(samples)]))
    )
    labels = class_labels(labels, logits.shape[1]).repeat(samples)
    labels = sent(labels, logits.device)
    return -total * functional.cross_entropy(logits, labels) - kl_divergence(network)
