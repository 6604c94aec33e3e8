"""The units of a table's columns, for the linear layers that read those columns directly."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn

from rgpr._core.moments import WIDE, Columns
from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs


class TableUnits:
    """Such a layer's weights are in the inverse units, which its prior and its steps must respect.

    Args:
        readers: Those layers' names, each with its input's, as `Trace.tables` finds them.
    """

    def __init__(self, readers: dict[str, str]) -> None:
        self.readers, self._measured = readers, dict[str, Columns]()

    def note(self, x: Inputs) -> None:
        """Measure one batch. A wide matrix holds pixels or features, which share one unit."""
        for name in set(self.readers.values()):
            if (table := nested.named(x)[name]).shape[1] < WIDE:
                self._measured.setdefault(name, Columns()).add(table)

    def read_by(self, layer: str) -> Tensor | None:
        """The units of the columns that a layer reads, if it reads a table."""
        columns = self._measured.get(self.readers.get(layer, ""))
        return None if columns is None else columns.units

    def weights(self, network: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """Those layers' trainable weights in a copy of the network, each with its units."""
        for layer in self.readers:
            weight = network.get_submodule(layer)._parameters.get("weight")
            if (
                weight is not None
                and weight.requires_grad
                and (units := self.read_by(layer)) is not None
            ):
                yield weight, units.to(weight)
