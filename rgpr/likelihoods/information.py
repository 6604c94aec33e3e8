"""The mutual information between a row's target and the outputs: what more data could settle."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.outputs import Outputs, compact

_KEPT = 32  # numbers for each output of a row, up to which its distribution is kept for later


class Information:
    """Of one batch. It takes draws, so it is worked out only when asked for, if that is possible.

    Args:
        family: The likelihood.
        outputs: The base method's.
        added: The residual variance, (n, 1) or (n, outputs).
        noise: Of a regression.
        grid: The shape of the result, if the rows are positions.
    """

    def __init__(
        self,
        family: Likelihood,
        outputs: Outputs,
        added: Tensor,
        noise: Tensor | None,
        grid: tuple[int, ...] | None = None,
    ) -> None:
        self._grid = grid
        kept, size = compact(outputs)
        self._known: Tensor | Callable[[], Tensor] = partial(family.information, kept, added, noise)
        if size > _KEPT and (noise is not None or family.HAS_LOGITS):
            self.value()

    def value(self) -> Tensor:
        """In nats, (n,)."""
        known = self._known
        self._known = known = known if isinstance(known, Tensor) else known()
        return known if self._grid is None else known.reshape(self._grid)
