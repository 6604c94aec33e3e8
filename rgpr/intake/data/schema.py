"""What a model has learnt about its inputs and outputs."""

from dataclasses import field

from rgpr.intake.data.inputs import Inputs
from rgpr.records import Record


class Schema(Record):
    """Most of it is measured on the first batch. Until then it has no `shapes`."""

    shapes: dict[str, list[int]] = field(default_factory=dict)  # Of one row of each input.
    casts: dict[str, str] = field(default_factory=dict)  # Such as {"input torch.uint8": "float"}.
    columns: dict[str, list[str]] = field(default_factory=dict)  # Of each DataFrame.
    by_position: int = 1  # So many tensors came as a tuple.
    whole_dict: bool = False  # The network gets a dict as one argument.
    one_row: bool = False  # The network takes only one row at a time.
    rows_compared: bool = False  # A row's outputs were found not to depend on its batch.
    growth: float = 0.0  # The network makes so many numbers for each one in its inputs, if known.
    probe: Inputs | None = None  # Inputs that are no one's, by which `load` knows the network.

    outputs: int = 0  # So many has one row, or one position.
    output_shape: list[int] | None = None  # Of one input, if its outputs have several axes.
    class_axis: int | None = None  # In the network's result, if it has logits at many positions.
    masks_classes: bool = False  # The network may rule classes out after its last layer.
    classes: list[str] | None = None
    ignore_index: int = -100  # Rows and positions with this label never count.
