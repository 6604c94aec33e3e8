"""Reading what flows through a network, in this thread's passes alone."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn


class Site(NamedTuple):
    """A place where a hook can read a tensor.

    `side` is "input" or "output". It is "picked" for a linear head that runs at every position: its
    input at the position whose result the network returns. It is "picked, time first" if that head
    sees (positions, rows, features).
    """

    module: str
    call: int  # counted from 1, as a module may run several times in one pass
    side: str


class _Active(threading.local):
    watchers: tuple[Watching, ...] = ()


ACTIVE = _Active()
_KEYS = itertools.count()


class Watching:
    """A block in which `visit` gets the tensor at each (module name, side) of `places`.

    It is called as soon as that tensor exists, before an in-place layer can overwrite it. What it
    returns for an output, if anything, takes that output's place. With `first`, it comes before
    the network's own hooks on outputs.
    """

    def __init__(
        self,
        network: nn.Module | None,
        places: Iterable[tuple[str, str]],
        visit: Callable[[Site, Any], Tensor | None],
        *,
        first: bool = False,
    ) -> None:
        self._network, self._places, self._visit = network, places, visit
        self._first = first
        self.key = next(_KEYS)
        self._calls: dict[tuple[str, str], int] = {}
        self._heads: dict[Site, tuple[Tensor, Tensor]] = {}

    def __enter__(self) -> None:
        """Attach the hooks."""
        self._handles = []
        for place in self._places:
            module: Any = self._network
            for name in place[0].split(".") if place[0] else ():
                module = module._modules[name]
            hook = partial(_hook, self.key, place)
            if place[1] == "input":
                self._handles.append(module.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                self._handles.append(module.register_forward_hook(hook, prepend=self._first))
        ACTIVE.watchers += (self,)

    def __exit__(self, *_: object) -> None:
        """Remove them."""
        ACTIVE.watchers = ACTIVE.watchers[:-1]
        for handle in self._handles:
            handle.remove()

    def finish_pass(self, outputs: Tensor) -> None:
        """The network has returned these outputs, (n, outputs)."""
        self._calls.clear()
        while self._heads:
            site, (features, results) = self._heads.popitem()
            if site.side != "picked":
                features, results = features.transpose(0, 1), results.transpose(0, 1)
            self._visit(site, picked(features, results, outputs))

    def see(self, place: tuple[str, str], value: Any, args: Any) -> Tensor | None:
        """A module has been given `args`, and `value` is at that place."""
        call = self._calls[place] = self._calls.get(place, 0) + 1
        site = Site(place[0], call, place[1])
        if site.side.startswith("picked"):
            self._heads[site] = args[0], value
            return None
        return self._visit(site, first_tensor(value))


def _hook(key: int, place: tuple[str, str], _: nn.Module, args: Any, value: Any = None) -> Any:
    """Before a module runs, `value` is its keyword arguments; afterwards its output.

    A hook knows its watcher by a key alone, so it does nothing in another thread's pass, or in a
    copy of the network that was made meanwhile.
    """
    for watcher in ACTIVE.watchers:
        if watcher.key == key:
            if place[1] != "input":
                return watcher.see(place, value, args)
            watcher.see(place, args or value, args)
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
