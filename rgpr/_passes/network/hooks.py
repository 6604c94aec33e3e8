"""Reading what flows through a network, in this thread's passes alone."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from rgpr._core.context import without_autocast
from rgpr._passes.network.frozen import ownership

Place = tuple[str, str]  # a module's name, and a `Site`'s side


class Site(NamedTuple):
    """A place where a hook can read a tensor.

    `side` is "input" or "output". It is "picked" for a linear head that runs at every position: its
    input at the position whose result the network returns. It is "picked, time first" if that head
    sees (positions, rows, features). "raw" is the output before the network's own hooks.
    """

    module: str
    call: int  # counted from 1, as a module may run several times in one pass
    side: str

    @property
    def place(self) -> Place:
        """Where a hook must be to read it."""
        return self.module, self.side


class _Active(threading.local):
    def __init__(self) -> None:
        self.watchers: tuple[Watching, ...] = ()


ACTIVE = _Active()
_ATTACHING = threading.Lock()


def attach(network: nn.Module, places: Collection[Place]) -> None:
    """Give our copy of a network hooks at these places. They stay, and rest until it is watched."""
    own = ownership(network)
    if own.hooked.issuperset(places):
        return
    with _ATTACHING:
        for place in sorted(set(places) - own.hooked):
            module, hook = network.get_submodule(place[0]), partial(_hook, own.key, place)
            if place[1] == "input":
                module.register_forward_pre_hook(hook, with_kwargs=True)
            else:
                module.register_forward_hook(hook, prepend=place[1] == "raw")
            own.hooked.add(place)


class Watching:
    """A block in which `visit` gets the tensor at each of `places` in our copy of a network.

    It is called as soon as that tensor exists, before an in-place layer can overwrite it. What it
    returns for an output, if anything, takes that output's place.
    """

    def __init__(
        self,
        network: nn.Module,
        places: Collection[Place],
        visit: Callable[[Site, Any], Tensor | None],
    ) -> None:
        attach(network, places)
        self.key, self.places, self._visit = ownership(network).key, places, visit
        self._calls: dict[Place, int] = {}
        self._heads: dict[Site, tuple[Tensor, Tensor]] = {}

    def __enter__(self) -> None:
        """Start to watch."""
        self._before = ACTIVE.watchers
        ACTIVE.watchers = (*self._before, self)

    def __exit__(self, *_: object) -> None:
        """Stop."""
        ACTIVE.watchers = self._before

    def finish_pass(self, outputs: Tensor) -> None:
        """The network has returned these outputs, (n, outputs)."""
        self._calls.clear()
        while self._heads:
            site, (features, results) = self._heads.popitem()
            if site.side != "picked":
                features, results = features.transpose(0, 1), results.transpose(0, 1)
            self._visit(site, picked(features, results, outputs))

    def see(self, place: Place, value: Any, args: Any) -> Tensor | None:
        """A module has been given `args`, and `value` is at that place."""
        call = self._calls[place] = self._calls.get(place, 0) + 1
        site = Site(place[0], call, place[1])
        if site.side.startswith("picked"):
            self._heads[site] = args[0], value
            return None
        with without_autocast():  # which the network may have turned on
            return self._visit(site, first_tensor(value))


def _hook(key: int, place: Place, _: nn.Module, args: Any, value: Any = None) -> Any:
    """Before a module runs, `value` is its keyword arguments; afterwards its output."""
    for watcher in ACTIVE.watchers:
        if watcher.key == key and place in watcher.places:
            if place[1] == "input":
                watcher.see(place, args or value, args)
            elif (replaced := watcher.see(place, value, args)) is not None:
                return replaced
    return None


def first_tensor(value: Any) -> Any:
    """Of a tuple or dict, as recurrent layers and transformer blocks return, the first item."""
    if isinstance(value, Tensor):
        return value
    items = list(value.values()) if isinstance(value, Mapping) else value
    return first_tensor(items[0]) if isinstance(items, tuple | list) and items else value


def picked(features: Tensor, results: Tensor, outputs: Tensor) -> Tensor:
    """Each row's features at the last position whose result is that row's output.

    Args:
        features: (n, positions, d).
        results: The linear head's, (n, positions, C).
        outputs: The network's, (n, C).
    """
    gaps = (results - outputs[:, None]).abs().sum(dim=2)
    position = results.shape[1] - 1 - gaps.flip(1).argmin(dim=1)
    return features.gather(1, position[:, None, None].expand(-1, 1, features.shape[2]))[:, 0]
