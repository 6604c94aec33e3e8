"""Deep ensembles (Lakshminarayanan et al., 2017)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

import torch
from torch import nn

from rgpr._core.outputs import Samples
from rgpr._data.nested import Inputs
from rgpr._network.modes import moved
from rgpr._network.running import forward, require_module
from rgpr.posteriors.base import BaseMethod


class Ensemble(BaseMethod):
    """An equal mixture of trained networks. All take part, whatever `samples` says.

    Args:
        networks: The members. RGPR taps the first.
        likelihood: "classification" or "regression".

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
        self.networks = [require_module(network) for network in networks]
        if not self.networks:
            raise ValueError("Ensemble needs at least one network, but the list is empty.")
        super().__init__(self.networks[0], likelihood)

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Samples:
        """One sample per member."""
        return Samples(torch.stack([forward(each, x).cpu().double() for each in self.networks]))

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves copies of the networks, not yours."""
        self.networks = [moved(network, torch.device(device)) for network in self.networks]
        self.network = self.networks[0]
        return self

    def _networks(self) -> list[nn.Module]:
        return self.networks
