"""One recorded forward pass, from which a network's structure is read.

Operations are recorded rather than modules, so functional, in-place and reused layers all count.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rgpr._network.running import call, prepare

ROWS = 2  # in the traced batch


class Site(NamedTuple):
    """A place where a hook can read a tensor."""

    module: str
    call: int  # counted from 1, as a module may run several times in one pass
    side: str  # "input" or "output"


@dataclass
class Step:
    """One tensor that depends on the input, and the operation that made it."""

    operation: str
    shape: tuple[int, ...]
    sources: list[int]  # earlier steps
    training: bool = False  # whether it is a dropout or a BatchNorm that ignores eval mode
    sites: list[Site] = field(default_factory=list)  # in the order in which their hooks fire

    @property
    def has_weights(self) -> bool:
        """Whether a convolution or a matrix product made it."""
        return self.operation.startswith(("conv", "linear", "matmul", "addmm", "mm", "einsum"))


@dataclass(frozen=True)
class Trace:
    """What one pass showed."""

    steps: list[Step]
    calls: Counter[str]  # how often each module ran
    outputs: Tensor
    features: Site | None  # the input of the nn.Linear that gives the outputs, or else the last
    ends_linearly: bool  # whether that layer's result is the network's output

    def require_logits(self) -> None:
        """Refuse a classifier that returns probabilities or their logarithms."""
        tail, out = _tail(self.steps), self.outputs.cpu().double()
        normalised = {
            "log-softmax": "softmax" in tail and (out.logsumexp(1).abs() < 0.05).all(),
            "softmax": "softmax" in tail and (out >= 0).all() and (out.sum(1) < 1.05).all(),
            "sigmoid": "sigmoid" in tail and ((out >= 0) & (out <= 1)).all(),
        }
        for ending, found in normalised.items():
            if found:
                raise ValueError(
                    f"The network ends in {ending}, but logits are needed: "
                    "pass it without that last step."
                )

    def require_repeatable(self, allowed: str | None = None) -> None:
        """Refuse layers that make a row's outputs random, or dependent on the other rows."""
        remedies = {
            "dropout": "dropout that stays on in eval mode. Pass it training=self.training, or use "
            "MCDropout",
            "batch_norm": "BatchNorm without running statistics, so each row would depend on its "
            "batch. Train it with track_running_stats=True",
        }
        for kind, remedy in remedies.items():
            if kind != allowed and any(s.training and kind in s.operation for s in self.steps):
                raise ValueError(f"The network has {remedy}.")

    def head(self, method: str) -> Site:
        """The input of the linear layer that gives the outputs, which `method` needs."""
        if self.features is None or not self.ends_linearly:
            raise ValueError(
                f"{method} needs a network whose last layer is an nn.Linear, with nothing after "
                "it. Remove what follows, or use another base method, such as KroneckerLaplace."
            )
        return self.features


@contextmanager
def watching(
    network: nn.Module, places: set[tuple[str, str]], visit: Callable[[Site, Any], None]
) -> Iterator[None]:
    """Call `visit` with the value at each (module name, side) of `places`, during a block."""
    calls: Counter[tuple[str, str]] = Counter()

    def see(place: tuple[str, str], value: Any) -> None:
        calls[place] += 1
        visit(Site(place[0], calls[place], place[1]), value)

    def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        see((name, "input"), next(iter((*args, *kwargs.values())), None))

    def after(name: str, _: nn.Module, args: Any, output: Any) -> None:
        see((name, "output"), output)

    with ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(lambda *_: calls.clear()))
        for name, side in places:
            module = network.get_submodule(name)
            hooks.enter_context(
                module.register_forward_pre_hook(partial(before, name), with_kwargs=True)
                if side == "input"
                else module.register_forward_hook(partial(after, name))
            )
        yield


def features_and_outputs(network: nn.Module, head: str, x: Tensor) -> tuple[Tensor, Tensor]:
    """One forward pass: the input of the module `head`, (n, features), and the outputs."""
    seen: list[Tensor] = []
    with watching(network, {(head, "input")}, lambda _, value: seen.append(value)):
        outputs = call(network, prepare(network, x))
    return seen[-1].reshape(len(x), -1), outputs


class _Recorder(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.steps = [Step("input", tuple(x.shape), [])]
        self.latest = {id(x): 0}  # an in-place operation moves a tensor on to a new step
        self._alive = [x]  # so that no id is used twice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        arguments = _tensors([args, list((kwargs or {}).values())])
        sources = [self.latest[id(t)] for t in arguments if id(t) in self.latest]
        name, options = getattr(func, "__name__", ""), kwargs or {}
        training = bool(options.get("training")) and options.get("p") != 0
        for tensor in _tensors(result) if sources else ():
            self.latest[id(tensor)] = len(self.steps)
            self._alive.append(tensor)
            self.steps.append(Step(name, tuple(tensor.shape), sources, training))
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def trace(network: nn.Module, x: Tensor) -> Trace:
    """Record a pass on the first rows of `x`. The network must be in eval mode."""
    x = prepare(network, x[torch.arange(ROWS) % len(x)])
    modules, recorder = dict(network.named_modules()), _Recorder(x)
    calls: Counter[str] = Counter()
    linear: list[tuple[Site, Tensor]] = []

    def visit(site: Site, value: Any) -> None:
        calls[site.module] = site.call
        if id(value) in recorder.latest:
            recorder.steps[recorder.latest[id(value)]].sites.append(site)
        if site.side == "input" and isinstance(modules[site.module], nn.Linear):
            linear.append((site, value))

    places = {(name, side) for name in modules for side in ("input", "output")}
    with watching(network, places, visit), recorder:
        outputs = call(network, x)
    heads = [site for site, value in linear if _gives(modules[site.module], value, outputs)]
    # Equal values alone would miss a final ReLU on outputs that happen to be positive.
    tail = _tail(recorder.steps)
    bent = any(word in tail for word in ("relu", "clamp", "clip", "abs", "elu", "softplus"))
    features = heads[-1] if heads else linear[-1][0] if linear else None
    return Trace(recorder.steps, calls, outputs, features, bool(heads) and not bent)


def _gives(layer: Any, features: Tensor, outputs: Tensor) -> bool:
    """Whether the outputs are exactly the linear layer's formula."""
    if (layer.out_features, features.numel()) != (outputs.shape[1], ROWS * layer.in_features):
        return False
    result = functional.linear(features.to(layer.weight.dtype), layer.weight, layer.bias)
    return outputs.allclose(result.reshape(ROWS, -1).to(outputs), rtol=1e-4, equal_nan=True)


def _tail(steps: list[Step]) -> str:
    """The names of the operations after the last one with weights."""
    last = max((i for i, step in enumerate(steps) if step.has_weights), default=0)
    return " ".join(step.operation for step in steps[last + 1 :])
