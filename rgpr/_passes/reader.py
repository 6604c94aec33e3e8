"""Letting data through to a network: in the types that it takes, and in shapes that fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rgpr._core.precision import double, surely_finite
from rgpr._passes import positions
from rgpr._passes.data import batches, classes, nested
from rgpr._passes.data.nested import Inputs, Nested
from rgpr._passes.data.schema import Schema
from rgpr._passes.network.frozen import placement
from rgpr._passes.network.measuring import fills_gaps, require_independent_rows
from rgpr._passes.network.running import forward, on_few_rows, require_finite_weights
from rgpr._passes.network.tracing import Trace, trace

_TRIALS = 27  # of types for the integer inputs


class NetworkReader(NamedTuple):
    """Reads data for a base method's networks, and notes in `schema` what it finds."""

    networks: list[nn.Module]
    schema: Schema
    inspect: Callable[[Trace], None]  # the method's own look at a network, on the first batch

    def inputs(self, data: batches.Data, batch_size: int = batches.BATCH_SIZE) -> Iterator[Inputs]:
        """Checked batches of inputs."""
        return self.accepted(batches.inputs(data, batch_size, self.schema))

    def accepted(self, inputs: Iterable[Inputs]) -> Iterator[Inputs]:
        """The same, given the batches."""
        rows = 0
        for x in inputs:
            yield from self._pieces(self._checked(x, rows))
            rows += len(x)

    def examples(
        self,
        data: batches.Data,
        batch_size: int = batches.BATCH_SIZE,
        *,
        shuffle: torch.Generator | None = None,
        optional: bool = False,
    ) -> Iterator[tuple[Inputs, Tensor]]:
        """Checked batches with targets, as the likelihood has them. See `batches.examples`."""
        rows, counted, labelled = 0, 0, set()
        listed = classes.of_data(data) if self.schema.family.HAS_LOGITS else None

        def numbered(x: Inputs, targets: Any) -> Any:
            if listed is None and isinstance(targets, Tensor):
                return targets
            if len(x) and not self.schema.shapes:  # the classes are known once the network has run
                self._checked(x[:batch_size], 0, listed)
            return classes.numbered(targets, listed, self.schema)

        options: dict[str, Any] = {"shuffle": shuffle, "optional": optional, "numbered": numbered}
        for x, y in batches.examples(data, batch_size, self.schema, **options):
            x, size = self._checked(x, rows, listed), len(x)
            labelled.add(batches.given(y) is not None)
            if len(labelled) > 1:
                raise ValueError("Only some batches have targets: give them to all, or to none.")
            x, y = self._with_targets(x, y, rows) if True in labelled else (x, y)
            parts = list(self._pieces(x))
            yield from zip(parts, y.split([len(each) for each in parts]), strict=True)
            rows, counted = rows + size, counted + len(y)
        if not counted:
            raise ValueError(f"Every label is {self.schema.ignore_index}: pass rows that count.")

    def cast(self, x: Inputs) -> Inputs:
        """Integers and booleans as they are if the network takes them, and as floats otherwise."""
        if isinstance(x, Tensor) and x.is_floating_point():
            return x
        whole = {n: t for n, t in nested.named(x).items() if not t.is_floating_point()}
        keys = {name: f"{name} {tensor.dtype}" for name, tensor in whole.items()}
        if not all(key in self.schema.casts for key in keys.values()):
            found = self._types_taken(x, list(whole))
            self.schema.casts.update({keys[name]: kind for name, kind in found.items()})
        return self._converted(x, {name: self.schema.casts[key] for name, key in keys.items()})

    def sent(self, x: Inputs) -> Inputs:
        """On the network's device, so that a method with many passes sends its batch only once."""
        if self.networks and isinstance(x, Tensor) and x.dtype == torch.float32:
            return x.to(placement(self.networks[0])[0])
        return x

    def stand_in(self, empty: Inputs) -> Inputs:
        """One row, from which a batch without rows can take the shapes of its results."""
        shapes = self.schema.shapes
        return nested.mapped(empty, lambda name, t: t.new_ones(1, *shapes.get(name, t.shape[1:])))

    def finite(self, values: Tensor) -> Tensor:
        """Pass on values computed from the data being fitted, unless they overflowed."""
        if not values.isfinite().all():
            for network in self.networks:
                require_finite_weights(network)
            raise ValueError(
                "The network overflows on these data: remove the extreme rows, scale the inputs "
                "as in training, or use a wider floating-point type."
            )
        return values

    def _with_targets(self, x: Inputs, y: Tensor, offset: int) -> tuple[Inputs, Tensor]:
        """Rows with the label to ignore are dropped. Positions keep it, until some are drawn."""
        schema = self.schema
        if not schema.family.HAS_CLASSES:
            return x, schema.family.targets(y, schema.outputs, offset)
        y = y.cpu() if y.is_floating_point() else y.cpu().long()
        ignored = y == schema.ignore_index
        if schema.class_axis is not None:  # a row's least and largest label speak for the others
            for ends in y.masked_fill(ignored, 0).reshape(len(y), -1).aminmax(dim=1):
                schema.family.targets(ends, schema.outputs, offset)
            return x, y.long()
        labels = schema.family.targets(y.masked_fill(ignored, 0), schema.outputs, offset)
        return (x[kept], labels[kept]) if not (kept := ~ignored.flatten()).all() else (x, labels)

    def _pieces(self, x: Inputs) -> Iterator[Inputs]:
        """No more rows at once than the network takes, or than their outputs leave room for."""
        room = positions.AT_ONCE // math.prod(self.schema.output_shape or [1])
        most = 1 if self.schema.one_row else max(1, room)
        return iter([x]) if 0 < len(x) <= most else nested.split(x, most)

    def _checked(self, x: Inputs, offset: int, listed: list[str] | None = None) -> Inputs:
        """Inspect the networks on the first batch, and hold later ones to what they can take.

        `listed` are the classes that the batch's data set names.
        """
        if isinstance(x, Nested) and not self.networks:
            raise TypeError(
                "A GP without a network takes one tensor of inputs: join them with torch.cat."
            )
        known = self.schema.shapes
        for name, tensor in nested.named(x).items():
            if name in known and (shape := list(tensor.shape[1:])) != known[name]:
                self._require_possible(x, name, shape)
        x = self.cast(x)
        if not known:
            self._meet(x, listed)
        for name, tensor in nested.named(x).items():
            if tensor.is_floating_point() and not (
                surely_finite(tensor) or nested.is_flags(name, tensor)
            ):
                filled = self._takes_gaps(x, name)
                values = tensor.nan_to_num(0, torch.inf, -torch.inf) if filled else tensor
                batches.require_finite(values, "inputs" if name == nested.FIRST else name, offset)
        if not (self.schema.rows_compared or self.schema.one_row) and len(x) > 1:
            for network in self.networks:
                require_independent_rows(network, x)
            self.schema.rows_compared = True
        return x

    def _takes_gaps(self, x: Inputs, name: str) -> bool:
        """Whether the networks fill in this input's NaN. Each cell is tried once."""
        gaps = nested.named(x)[name].isnan().reshape(len(x), -1).cpu()
        key = name, gaps.shape[1]
        filled = self.schema.filled.get(key, torch.zeros_like(gaps[0]))
        untried = (gaps & ~filled).any(dim=1)
        if untried.any():
            pieces = list(self._pieces(x[untried]))
            trials = (fills_gaps(network, rows) for network in self.networks for rows in pieces)
            if not (self.networks and all(trials)):
                return False
            self.schema.filled[key] = filled | gaps.any(dim=0)
        return True

    def _meet(self, x: Inputs, listed: list[str] | None) -> None:
        schema = self.schema
        for traced in (trace(network, x) for network in self.networks):
            if schema.family.HAS_LOGITS:
                traced.require_logits()
            size = self._lay_out(traced)
            if schema.outputs not in (None, size):
                raise ValueError(
                    f"The networks have {schema.outputs} and {size} outputs: they must agree."
                )
            schema.outputs = size
            self.inspect(traced)
        if schema.classes is None and self.networks:
            schema.classes = classes.of_logits(self.networks[0], schema.class_count, listed)
        if isinstance(x, Nested) and x.args:
            schema.whole_dict = isinstance(x.args[0], dict)
            schema.positions = len(x.args[0] if isinstance(x.args[0], tuple) else x.args)
        types = {name: str(t.dtype).removeprefix("torch.") for name, t in nested.named(x).items()}
        schema.call = [x.args, x.kwargs, types] if isinstance(x, Nested) else [None, None, types]
        schema.shapes = {name: list(t.shape[1:]) for name, t in nested.named(x).items()}

    def _lay_out(self, traced: Trace) -> int:
        """Note how the outputs are arranged, and return how many a row of a `Pass` has."""
        schema, family, (rows, size) = self.schema, self.schema.family, traced.outputs.shape
        schema.one_row |= rows == 1
        schema.masks_classes = family.HAS_CLASSES and not traced.ends_linearly
        if (axis := traced.class_axis) is None:
            return size
        if not (family.HAS_NOISE or family.HAS_CLASSES):
            raise ValueError(
                f"The network returned shape {traced.shape}, but only classification and "
                "regression can have positions. It must return (rows, outputs): pool its output."
            )
        schema.output_shape, schema.class_axis = (
            list(traced.shape[1:]),
            None if family.HAS_NOISE else axis,
        )
        return size if family.HAS_NOISE else traced.shape[axis]

    def _require_possible(self, x: Inputs, name: str, shape: list[int]) -> None:
        """Any axis but the rows may change, if the network takes that."""
        known, cause = self.schema.shapes[name], None
        if self.networks and len(shape) == len(known):
            if shape[0] == known[0] or name in self.schema.flexible:
                return
            try:
                on_few_rows(partial(forward, self.networks[0]), self.cast(x))
            except ValueError as error:
                cause = error
            else:
                self.schema.flexible.append(name)
                return
        what = "inputs have" if name == nested.FIRST else f"input {nested.plain_name(name)} has"
        raise ValueError(
            f"The {what} shape {(len(x), *shape)}, but the model takes "
            f"({', '.join(map(str, ['rows', *known]))}). {cause or 'Reshape them.'} "
            "One example is x[None]."
        ) from cause

    def _types_taken(self, x: Inputs, names: list[str]) -> dict[str, str]:
        """Try the network on a few rows, with as few conversions as it allows."""
        if not self.networks:
            return dict.fromkeys(names, "float")
        choices = itertools.product(("own", "float", "long"), repeat=min(len(names), 6))
        errors = []
        for kinds in sorted(choices, key=lambda kinds: -kinds.count("own"))[:_TRIALS]:
            trial = dict(zip(names, itertools.chain(kinds, itertools.repeat("own")), strict=False))
            try:
                rows = self._converted(x[:2], trial)
                found = (on_few_rows(partial(forward, each), rows) for each in self.networks)
                if all(outputs.is_floating_point() for outputs in found):
                    return trial
            except ValueError as error:
                errors.append(error)
        # The network's complaint about floats is the telling one, unless it looks its inputs up.
        modules = (module for network in self.networks for module in network.modules())
        looks_up = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modules)
        raise next(
            iter(errors[not looks_up :] or errors), TypeError("The network returns integers.")
        )

    def _converted(self, x: Inputs, kinds: dict[str, str]) -> Inputs:
        def convert(name: str, tensor: Tensor) -> Tensor:
            kind = kinds.get(name, "own")
            if kind != "float":
                return tensor if kind == "own" else tensor.long()
            wide = not self.networks or placement(self.networks[0])[1] == torch.float64
            return double(tensor) if wide else tensor.float()

        return nested.mapped(x, convert)
