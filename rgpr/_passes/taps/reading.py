"""Reading the taps during a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn

from rgpr._core.precision import working
from rgpr._passes.data import nested, padding
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.frozen import placement
from rgpr._passes.network.hooks import Site, Watching
from rgpr._passes.taps.plan import Plan
from rgpr._passes.taps.views import Activations

T = TypeVar("T")


class TapReader:
    """Hands the activations at each tap of a `Plan` to a function, as a network makes them."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._padded = plan, any(tap.view.padded for tap in plan.taps)
        self._inputs = [(i, tap.name) for i, tap in enumerate(plan.taps) if tap.site is None]
        self._sites: dict[Site, list[int]] = {}
        for index, tap in enumerate(plan.taps):
            if tap.site is not None:
                self._sites.setdefault(tap.site, []).append(index)
        self.places = sorted({site.place for site in self._sites})

    def during(
        self,
        run: Callable[[Inputs], T],
        x: Inputs,
        network: nn.Module | None,
        read: Callable[[int, Activations], Tensor],
    ) -> tuple[T, dict[str, Tensor]]:
        """Return `run(x)`, and what `read(tap's index, activations)` gave for each tap."""
        taps, rows = self._plan.taps, nested.rows(x)
        real = padding.real_positions(self._plan.padding, x) if self._padded else None
        found: list[list[Tensor]] = [[] for _ in taps]  # `run` may take a few rows at a time

        def visit(site: Site, h: Tensor) -> None:
            for index in self._sites.get(site, ()):
                view, own = taps[index].view, real
                h = h.reshape(rows, -1, h.shape[-1]) if view.folded else h
                if own is not None and (size := h.size(view.rows)) != rows:
                    own = own.narrow(0, sum(map(len, found[index])), size)
                found[index].append(read(index, Activations.of(h, view, own)))

        for index, h in self._at_inputs(x, network, real):
            found[index].append(read(index, h))
        with nullcontext() if network is None else Watching(network, self.places, visit):
            result = run(x)
        parts = [
            each[0] if len(each) == 1 else torch.cat(each or [torch.empty(0)]) for each in found
        ]
        for tap, part in zip(taps, parts, strict=True):
            if part.shape[0] != rows:
                raise ValueError(
                    f"The tap {tap.name!r} did not see each row exactly once. Choose layers that "
                    "run for every input."
                )
        return result, {tap.name: part for tap, part in zip(taps, parts, strict=True)}

    def inputs(self, x: Inputs) -> Iterator[tuple[int, Activations]]:
        """The index and the activations of each tap on an input, for which no network must run."""
        real = padding.real_positions(self._plan.padding, x) if self._padded else None
        return self._at_inputs(x, None, real)

    def _at_inputs(
        self, x: Inputs, network: nn.Module | None, real: Tensor | None
    ) -> Iterator[tuple[int, Activations]]:
        tensors = nested.named(x)
        for index, name in self._inputs:
            if name not in tensors:
                raise ValueError(f"RGPR was fitted with the {name}, which these inputs lack.")
            values = tensors[name] if network is None else tensors[name].to(placement(network)[0])
            values = working(values).nan_to_num(0, torch.inf, -torch.inf)  # a gap counts as 0
            yield index, Activations.of(values, self._plan.taps[index].view, real)
