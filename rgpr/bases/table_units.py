"""The units of a table's columns, for the linear layers that read those columns directly."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from rgpr.intake.data.inputs import Example, named
from rgpr.intake.reader import Reader
from rgpr.sums.moments import WIDE, ColumnUnits


class TableUnits:
    """Such a layer's weights are in the inverse units, as its prior and its steps must be."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._by_layer: dict[str, ColumnUnits] = {}

    def measuring(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Pass the examples on. A wide matrix holds pixels or features, which share one unit."""
        readers = None
        for x, y in examples:
            if readers is None:
                readers = self._reader.traced.table_readers()
            for layer, name in readers.items():
                if named(x)[name].shape[1] < WIDE:
                    self._by_layer.setdefault(layer, ColumnUnits()).add(named(x)[name])
            yield x, y

    def read_by(self, layer: str) -> Tensor | None:
        """The units of the columns that a layer reads, if it reads a table."""
        return self._by_layer[layer].units if layer in self._by_layer else None

    def weights(self, network: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """Those layers' trainable weights in a copy of the network, each with its units."""
        for layer, columns in self._by_layer.items():
            weight = dict(network.get_submodule(layer).named_parameters()).get("weight")
            if weight is not None and weight.requires_grad:
                yield weight, columns.units.to(weight)
