"""Reading what flows through our copy of a network. Each thread sees only its own passes."""

import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from rgpr.intake.network.frozen import notes_on
from rgpr.records import storable
from rgpr.torch_settings import without_autocast

Hook: TypeAlias = tuple[str, str]  # A module's name, and a side of it.


@storable
class Site(NamedTuple):
    """A place where a hook can read a tensor.

    `side` is "input" or "output", or "raw" for the output before the network's own hooks. It is
    "picked" for a linear head that runs at every position, of which the network returns one: that
    means the head's input there. With "picked, time first" the head sees (positions, rows, d).
    """

    module: str
    call: int  # A module may run several times in one pass. The first is 1, and 0 is the last.
    side: str

    @property
    def hook(self) -> Hook:
        return self.module, self.side


class _Watchers(threading.local):
    def __init__(self) -> None:
        self.active: tuple[Watching, ...] = ()


WATCHERS = _Watchers()
_ATTACHING = threading.Lock()


def attach(network: nn.Module, hooks: Collection[Hook]) -> None:
    """Give our copy of a network these hooks. They stay, and do nothing until it is watched."""
    notes = notes_on(network)
    if notes.hooked.issuperset(hooks):
        return
    with _ATTACHING:
        for name, side in sorted(set(hooks) - notes.hooked):
            module, report = network.get_submodule(name), partial(_report, notes.key, (name, side))
            if side == "input":
                module.register_forward_pre_hook(report, with_kwargs=True)
            else:
                module.register_forward_hook(report, prepend=side == "raw")
            notes.hooked.add((name, side))


class Watching:
    """A block in which `visit` gets the tensor at each of the hooks.

    It is called as soon as that tensor exists, before an in-place layer can overwrite it. What it
    returns for an output, if anything, takes that output's place.
    """

    def __init__(
        self, network: nn.Module, hooks: Collection[Hook], visit: Callable[[Site, Any], Any]
    ) -> None:
        attach(network, hooks)
        self.key, self.hooks = notes_on(network).key, hooks
        self._visit = visit
        self._calls: dict[Hook, int] = {}
        self._heads: dict[Site, tuple[Tensor, Tensor]] = {}

    def __enter__(self) -> None:
        self._outer = WATCHERS.active
        WATCHERS.active = (*self._outer, self)

    def __exit__(self, *_: object) -> None:
        WATCHERS.active = self._outer

    def see(self, hook: Hook, args: Any, value: Any) -> Any:
        """A module has been given `args`, and `value` is at the hook."""
        self._calls[hook] = self._calls.get(hook, 0) + 1
        site = Site(hook[0], self._calls[hook], hook[1])
        if site.side.startswith("picked"):
            self._heads[site] = args[0], value
            return None
        # Recurrent layers and transformer blocks return more than their activations.
        while not torch.is_tensor(value) and isinstance(value, Mapping | tuple | list) and value:
            value = next(iter(value.values())) if isinstance(value, Mapping) else value[0]
        with without_autocast():  # The network may have turned it on.
            return self._visit(site, value)

    def end_pass(self, outputs: Tensor) -> None:
        """The network has returned these outputs."""
        self._calls.clear()
        while self._heads:
            site, (features, results) = self._heads.popitem()
            if site.side != "picked":
                features, results = features.transpose(0, 1), results.transpose(0, 1)
            self._visit(site, picked(features, results, outputs.reshape(outputs.shape[0], -1)))


def _report(key: int, hook: Hook, _: nn.Module, args: Any, value: Any) -> Any:
    """Before a module runs, `value` is its keyword arguments. Afterwards it is its output."""
    for watcher in WATCHERS.active:
        if watcher.key != key or hook not in watcher.hooks:
            continue
        if hook[1] == "input":
            watcher.see(hook, args, args or value)
        elif (output := watcher.see(hook, args, value)) is not None:
            return output
    return None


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
