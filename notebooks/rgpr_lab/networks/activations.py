"""Reading a network's hidden layers and features, for the methods that rgpr is compared with."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

AT_ONCE = 128  # rows
# A tap's name has a module, perhaps which of its runs, and perhaps its side. See docs/api.md.
_TAP = re.compile(r"(?P<module>.*?)(@(?P<run>\d+))?(:(?P<side>input|output))?")


class Seen(NamedTuple):
    """All that the rivals read of some inputs, on the CPU."""

    layers: list[Tensor]  # each channel's mean, where RGPR taps the network
    features: Tensor
    logits: Tensor

    def pieces(self) -> Iterator[Seen]:
        """A few rows at a time, since one rival's cost is quadratic in them."""
        for rows in torch.arange(len(self.logits)).split(AT_ONCE):
            yield Seen([each[rows] for each in self.layers], self.features[rows], self.logits[rows])


def see(network: nn.Module, batches: Sequence[Any], taps: Sequence[str] = ()) -> Seen:
    """Run a network that is in eval mode and ends in a linear layer.

    Args:
        network: It is given a batch that is a dictionary by keywords.
        batches: Of inputs.
        taps: The `layers` of an RGPR on that network. Those of inputs are left out.
    """
    hidden = [name for name in taps if name.partition(":")[0] != "input"]
    parts = [_one_pass(network, batch, hidden) for batch in batches]
    layers = [torch.cat(each) for each in zip(*(part.layers for part in parts), strict=True)]
    features = torch.cat([part.features for part in parts])
    return Seen(layers, features, torch.cat([part.logits for part in parts]))


def features_and_logits(network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """What the network's last layer reads, and what it returns."""
    seen = see(network, images.split(AT_ONCE))
    return seen.features, seen.logits


@torch.no_grad()
def _one_pass(network: nn.Module, batch: Any, taps: list[str]) -> Seen:
    device = next(network.parameters()).device
    named = isinstance(batch, dict)
    keywords = {name: value.to(device) for name, value in batch.items()} if named else {}
    real = keywords.get("attention_mask")
    runs: dict[tuple[nn.Module, str], list[Tensor]] = defaultdict(list)
    read: list[Tensor] = []  # by each linear layer in turn

    def note_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        runs[module, "input"].append(_channel_means(inputs[0], real))

    def note_output(module: nn.Module, inputs: object, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        runs[module, "output"].append(_channel_means(first, real))

    def note_read(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        read[:] = inputs

    places = {name: _place(network, name) for name in taps if name != "features"}
    with ExitStack() as hooks:
        for module, side in {place[:2] for place in places.values()}:
            if side == "input":
                hooks.enter_context(module.register_forward_pre_hook(note_input))
            else:
                hooks.enter_context(module.register_forward_hook(note_output))
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note_read))
        outputs = network(**keywords) if named else network(batch.to(device))
    found = {name: runs[module, side][run] for name, (module, side, run) in places.items()}
    found["features"] = read[0].flatten(1).cpu().float()
    logits = getattr(outputs, "logits", outputs).cpu().float()
    return Seen([found[name] for name in taps], found["features"], logits)


def _place(network: nn.Module, tap: str) -> tuple[nn.Module, str, int]:
    """The module, its side, and which of its runs, counted from 0."""
    parts = _TAP.fullmatch(tap)
    assert parts is not None
    return (
        network.get_submodule(parts["module"]),
        parts["side"] or "output",
        int(parts["run"] or 1) - 1,
    )


def _channel_means(h: Tensor, real: Tensor | None) -> Tensor:
    """Over an image's pixels, or over the tokens that are `real`."""
    if h.ndim == 4:
        h = h.mean(dim=(2, 3))
    elif h.ndim == 3 and real is not None:
        h = (h * real[:, :, None]).sum(dim=1) / real.sum(dim=1, keepdim=True)
    elif h.ndim == 3:
        h = h.mean(dim=1)
    return h.to("cpu", torch.float32, copy=True)
