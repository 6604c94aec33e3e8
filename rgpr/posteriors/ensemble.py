"""Deep ensembles (Lakshminarayanan et al., 2017)."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.frozen import require_module
from rgpr._passes.network.running import forward
from rgpr.likelihoods.outputs import Samples
from rgpr.posteriors.base import BaseMethod


class Ensemble(BaseMethod):
    """An equal mixture of trained networks. All take part, whatever `samples` says.

    Args:
        networks: The members. RGPR taps the first.
        likelihood: "classification", "regression" or "multilabel".

    Examples:
        >>> import copy
        >>> members = [network, copy.deepcopy(network)]  # train yours from different seeds
        >>> base = rgpr.Ensemble(members)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    thread_safe = True

    def __init__(self, networks: Iterable[nn.Module], likelihood: str = "classification") -> None:
        if isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList):
            raise TypeError("Ensemble takes a list of networks. For one, use PointEstimate.")
        members = [require_module(network) for network in networks]
        if not members:
            raise ValueError("Ensemble needs at least one network, but the list is empty.")
        super().__init__(members[0], likelihood)
        self._given = members
        self._follow()

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Samples:
        """One sample per member."""
        return Samples(torch.stack([forward(each, x).cpu().double() for each in self.networks]))

    def _use(self, networks: list[nn.Module]) -> None:
        self.networks, self.network = networks, networks[0]

    def _networks(self) -> list[nn.Module]:
        return self.networks
