"""What one recorded forward pass shows of a network's structure."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rgpr.intake.network.hooks import Site
from rgpr.intake.network.steps import Step


class Run(NamedTuple):
    """One run of a module."""

    site: Site  # Of its output.
    steps: range  # It made these,
    output: int  # and returned this one.


@dataclass(frozen=True)
class Trace:
    """`recording.record` makes one."""

    steps: list[Step]  # The inputs come first.
    runs: list[Run]  # Inner modules come before those that hold them.
    calls: Counter[str]  # How often each module ran.
    outputs: Tensor  # In their own shape.
    returned: int | None  # Their step.
    indices: set[str]  # These inputs are token ids.
    padding_ids: dict[str, int]
    features: Site | None = None  # The input of the nn.Linear that gives the outputs, or the last.
    head: Site | None = None  # The same, if that layer's result is what the network returns.
    scores_choices: bool = False  # That layer instead scores several rows of each input in turn.

    def input_steps(self) -> dict[str, Step]:
        """By the inputs' names."""
        return {min(step.inputs): step for step in self.steps if step.operation == "input"}

    def numbers_for_a_row(self) -> float:
        """In the results of all steps together."""
        return sum(math.prod(step.shape) for step in self.steps) / len(self.outputs)

    def ending(self) -> list[str]:
        """The operations on activations after the last one with weights."""
        last = max((i for i, step in enumerate(self.steps) if step.has_weights), default=0)
        return [step.operation for step in self.steps[last + 1 :] if step.is_activation]

    def last_weights(self) -> Step | None:
        """The last step with weights on the way to the outputs."""
        needed = {self.returned}
        for index, step in reversed(list(enumerate(self.steps))):
            if index in needed and step.has_weights:
                return step
            if index in needed:
                needed.update(step.sources)
        return None

    def class_axis(self) -> int | None:
        """Where outputs with positions have their channels: as that step mixed them, or last."""
        shape = self.outputs.shape
        if sum(size > 1 for size in shape[1:]) < 2 or self.returned is None:
            return None
        axis, last = self.steps[self.returned].channel, self.last_weights()
        mixed = axis and last and shape[axis] == last.shape[last.channel or 1]
        return axis if mixed else len(shape) - 1

    def runs_around(self, index: int) -> list[Run]:
        """The runs of modules within which a step was made, from the innermost outwards."""
        return [run for run in self.runs if index in run.steps]

    def table_readers(self) -> dict[str, str]:
        """The linear layers that read a matrix of the user's own columns, with its name."""
        found = {}
        for run in self.runs:
            step = self.steps[run.output]
            if step.operation == "linear" and len(step.shape) == 2 and len(run.steps) == 1:
                source = self.steps[step.sources[0]]
                if source.operation == "input":
                    found[run.site.module] = min(source.inputs)
        return found

    def required_head(self, method: str) -> Site:
        """The `head`, which `method` needs."""
        if self.head is None:
            raise ValueError(
                f"{method} needs a network whose last layer is an nn.Linear, with nothing after "
                "it but the choice of one position. Remove what follows, or use another base "
                "method, such as KroneckerLaplace."
            )
        return self.head
