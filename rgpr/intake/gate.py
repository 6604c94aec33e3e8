"""Letting inputs through to a network: in the types that it takes, and in shapes that fit."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from rgpr.checks import OVERFLOW
from rgpr.intake import meeting
from rgpr.intake.data import arrays, inputs, names
from rgpr.intake.data.batches import BATCH_SIZE
from rgpr.intake.data.binding import Binder
from rgpr.intake.data.inputs import FIRST, Inputs, Nested
from rgpr.intake.data.schema import Schema
from rgpr.intake.data.signature import Signature
from rgpr.intake.network import trials
from rgpr.intake.network.copies import tensors_by_name
from rgpr.intake.network.frozen import place_of, unwrapped
from rgpr.intake.network.recording import record
from rgpr.intake.network.running import forward, on_few_rows
from rgpr.intake.network.trace import Trace
from rgpr.likelihoods import Likelihood
from rgpr.precision import CPU, Place, surely_finite
from rgpr.torch_settings import rounds_products

_OUTPUTS_AT_ONCE = 2**20  # of a network with positions
# A batch is fastest if its activations fit into the processor's cache. Tiny ones are all overhead.
_NUMBERS_AT_ONCE, _MOST_ROWS = 2**21, 8192
_PER_OUTPUT = 16  # rgpr's own work on an output takes as much room as so many activations.


class Gate(Binder):
    """Measures the networks on the first batch, and holds later batches to what they can take.

    Attributes:
        networks: Our copies of the user's. A GP alone has none.
        device: Where to compute if there is no network.
        traced: Of the first network, once a batch has come.
        allow_dropout: Whether a network may keep its dropout on in eval mode.
        for_fit: Whether the limits are those of `rgpr.fit`.
    """

    traced: Trace
    device = CPU
    allow_dropout = for_fit = False

    def __init__(self, networks: list[nn.Module], likelihood: Likelihood, schema: Schema) -> None:
        signature = Signature.of(unwrapped(networks[0]).forward) if networks else Signature()
        super().__init__(signature, likelihood, schema)
        self.networks = networks
        self._flexible: set[str] = set()  # The second axis of these inputs may change.
        self._filled: dict[tuple[str, int], Tensor] = {}  # Cells in which a NaN has been tried.

    def on(self, networks: list[nn.Module]) -> Self:
        """The same for other copies of the networks."""
        twin = copy.copy(self)
        twin.networks = networks
        return twin

    def place(self) -> Place:
        """Where rgpr's own large products are computed: in float32, unless that is too coarse."""
        if not self.networks:
            return Place(torch.float64, self.device).widened()
        dtype, device = place_of(self.networks[0])
        place = Place(torch.float32, device)
        return place.widened() if dtype == torch.float64 or rounds_products() else place

    def admit(
        self, x: Inputs, batch_size: int | None, listed: Sequence[list[str] | None] = ()
    ) -> int:
        """Check the shapes, and return how many rows to run at once. `listed` are class names."""
        if isinstance(x, Nested) and not self.networks:
            raise TypeError(
                "A GP without a network takes one tensor of inputs: join them with torch.cat."
            )
        shapes = inputs.shapes_of(x)
        if not self.schema.shapes:
            self._meet(self.cast(x[:2]), listed)
        elif shapes != self.schema.shapes:
            self._require_possible(x, shapes)
        if self.schema.one_row:
            return 1
        if batch_size is None:
            batch_size = self._best_batch(x) if len(x) > BATCH_SIZE else BATCH_SIZE
        if not self.schema.rows_compared and min(len(x), batch_size) > 1:
            rows = self.checked(x[: min(batch_size, 8)], offset=0)
            for network in self.networks:
                trials.require_independent_rows(network, rows)
            self.note(rows_compared=True)
        room = _OUTPUTS_AT_ONCE // math.prod(self.schema.output_shape or [1])
        return max(1, min(batch_size, room))

    def checked(self, x: Inputs, offset: int) -> Inputs:
        """Admitted rows, as the network takes them. `offset` is the first one's number."""
        x = self.cast(x)
        for name, tensor in inputs.named(x).items():
            plain = not tensor.is_floating_point() or surely_finite(tensor)
            if plain or inputs.could_be_mask(name, tensor):
                continue
            if self._takes_gaps(x, name):
                tensor = tensor.nan_to_num(0, torch.inf, -torch.inf)
            arrays.require_finite(tensor, "inputs" if name == FIRST else name, offset)
        return x

    def cast(self, x: Inputs) -> Inputs:
        """Integers and booleans as they are if the network takes them, and as floats otherwise."""
        if isinstance(x, Tensor) and x.is_floating_point():
            return x
        tensors = inputs.named(x).items()
        keys = {name: f"{name} {t.dtype}" for name, t in tensors if not t.is_floating_point()}
        if not all(key in self.schema.casts for key in keys.values()):
            taken = meeting.casts_taken(self.networks, x, list(keys))
            self.note(casts=self.schema.casts | {keys[name]: taken[name] for name in keys})
        casts = {name: self.schema.casts[key] for name, key in keys.items()}
        return meeting.cast(self.networks, x, casts)

    def finite(self, values: Tensor) -> Tensor:
        """Pass on values that come from the data being fitted, unless they have overflowed."""
        if not values.isfinite().all():
            self.require_finite_weights()
            raise ValueError(OVERFLOW)
        return values

    def require_finite_weights(self) -> None:
        """Rule out broken weights as the cause of outputs that are not finite."""
        for network in self.networks:
            for name, tensor in tensors_by_name(network).items():
                broken = ~tensor.isfinite() if isinstance(tensor, nn.Parameter) else tensor.isnan()
                if broken.any():
                    raise ValueError(
                        f"The network's {name} holds NaN or inf: load or train it again."
                    )

    def _best_batch(self, x: Inputs) -> int:
        if not self.schema.growth:
            return BATCH_SIZE
        numbers = self.schema.growth * inputs.row_size(x) + _PER_OUTPUT * self.schema.outputs
        return min(max(int(_NUMBERS_AT_ONCE / numbers), BATCH_SIZE), _MOST_ROWS)

    def _meet(self, x: Inputs, listed: Sequence[list[str] | None]) -> None:
        facts = meeting.call_facts(x)
        for network in self.networks:
            traced = record(network, x)
            found = meeting.output_facts(network, traced, self.likelihood, for_fit=self.for_fit)
            meeting.require_repeatable(traced, allow_dropout=self.allow_dropout)
            if network is self.networks[0]:
                self.traced = traced
                facts |= found | {"growth": traced.numbers_for_a_row() / inputs.row_size(x)}
            if found["outputs"] != facts["outputs"]:
                raise ValueError(
                    f"The networks have {facts['outputs']} and {found['outputs']} outputs: they "
                    "must agree."
                )
            facts["masks_classes"] |= found["masks_classes"]
            facts["one_row"] |= found["one_row"]
        if self.networks:
            size = self.likelihood.class_count(facts["outputs"])
            facts["classes"] = names.of_logits(self.networks[0], size, self.schema.classes, listed)
        self.note(shapes=inputs.shapes_of(x), **facts)

    def _require_possible(self, x: Inputs, shapes: dict[str, list[int]]) -> None:
        """Any axis but the rows may change, if the network takes that."""
        for name, shape in shapes.items():
            known, cause = self.schema.shapes.get(name, shape), None
            if shape == known:
                continue
            if self.networks and len(shape) == len(known):
                if shape[0] == known[0] or name in self._flexible:
                    continue
                try:
                    on_few_rows(partial(forward, self.networks[0]), self.cast(x[:2]))
                    self._flexible.add(name)
                    continue
                except ValueError as error:
                    cause = error
            what = "inputs have" if name == FIRST else f"input {inputs.plain_name(name)} has"
            raise ValueError(
                f"The {what} shape {(len(x), *shape)}, but the model takes "
                f"({', '.join(map(str, ['rows', *known]))}). {cause or 'Reshape them.'} "
                "One example is x[None]."
            ) from cause

    def _takes_gaps(self, x: Inputs, name: str) -> bool:
        """Whether the networks fill in this input's NaN. Each cell is tried once."""
        gaps = inputs.named(x)[name].isnan().reshape(len(x), -1).cpu()
        key = name, gaps.shape[1]
        filled = self._filled.get(key, torch.zeros_like(gaps[0]))
        untried = (gaps & ~filled).any(dim=1)
        if not untried.any():
            return True
        if not self.networks or not all(trials.fills_gaps(n, x[untried]) for n in self.networks):
            return False
        self._filled[key] = filled | gaps.any(dim=0)
        return True
