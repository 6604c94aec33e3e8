"""Deep ensembles (Lakshminarayanan et al., 2017)."""

from collections.abc import Iterable

import torch
from torch import nn

from rgpr.bases.method import BuiltIn
from rgpr.formula import Posterior
from rgpr.intake.passes import Batch
from rgpr.outputs import Samples


class Members(Posterior):
    """Each network gives one sample."""

    def outputs(self, batch: Batch) -> Samples:
        return Samples(torch.stack([batch.outputs(network) for network in batch.networks]))


class Ensemble(BuiltIn):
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

    def __init__(self, networks: Iterable[nn.Module], likelihood: str = "classification") -> None:
        if isinstance(networks, nn.Module) and not isinstance(networks, nn.ModuleList):
            raise TypeError("Ensemble takes a list of networks. For one, use PointEstimate.")
        members = list(networks)
        if not members:
            raise ValueError("Ensemble needs at least one network, but the list is empty.")
        self._start(members, likelihood)

    def _untrained(self) -> Posterior:
        return Members()
