"""Linear and convolutional layers seen as one thing: a matrix applied at several positions.

For each group of channels, a layer maps the patch a at position t to W·a + b. With g the gradient
of some number in that result, the number's gradient in W is Σₜ g·aᵀ, and in b it is Σₜ g.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr._core.precision import working
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.hooks import Site, Watching
from rgpr._passes.network.running import forward

Layer: TypeAlias = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_KINDS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def plain_layers(network: nn.Module) -> dict[str, Layer]:
    """The layers that compute what torch's own do, with weights that no other layer shares."""
    owners = Counter(id(p) for module in network.modules() for p in module.parameters(False))
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, _KINDS)
        and any(type(module).forward is kind.forward for kind in _KINDS)
        and isinstance(module.weight, nn.Parameter)
        and owners[id(module.weight)] == 1
    }


def matrix_shape(layer: Layer) -> tuple[int, int, int]:
    """The weight's shape as (groups, outputs, inputs)."""
    groups = getattr(layer, "groups", 1)
    return groups, len(layer.weight) // groups, layer.weight[0].numel()


def differentiate(
    network: nn.Module, names: list[str], x: Inputs, directions: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Iterator[tuple[str, Tensor, Tensor]]]:
    """Run the network once, and back-propagate some directions in output space.

    Gradients are taken at zeros added to each layer's result. So the weights need no
    `requires_grad` and receive no `.grad`, and in-place activations do no harm.

    Args:
        network: In eval mode.
        names: Its layers of interest.
        x: A batch of n inputs.
        directions: Maps the outputs (n, C) to k directions for each row, (k, n, C).

    Returns:
        The outputs, and for one layer after another its name, its patches a
        (n, groups, inputs, positions) and its gradients g (n, groups, k, outputs, positions).
    """
    calls: list[tuple[str, Tensor, Tensor]] = []
    entering: dict[str, Tensor] = {}

    def probe(site: Site, value: Tensor) -> Tensor | None:
        if site.side == "input":
            entering[site.module] = value.detach().clone()
            return None
        zeros = value.new_zeros(()).expand_as(value).requires_grad_()
        calls.append((site.module, entering.pop(site.module), zeros))
        return value + zeros

    places = [(name, side) for name in names for side in ("input", "raw")]
    with Watching(network, places, probe), torch.enable_grad():
        # A network built under inference mode has tensors that autograd refuses to keep.
        tensors = chain(network.named_parameters(), network.named_buffers())
        copies = {name: tensor.clone() for name, tensor in tensors if tensor.is_inference()}
        outputs = forward(network, x, copies)
    if not outputs.requires_grad:
        raise ValueError(
            "No gradient reaches the network's layers: remove no_grad or detach from its forward()."
        )
    probes = [zeros for _, _, zeros in calls]
    gradients = [
        torch.autograd.grad(outputs, probes, direction, retain_graph=True, materialize_grads=True)
        for direction in directions(outputs.detach()).to(outputs)
    ]

    def by_layer() -> Iterator[tuple[str, Tensor, Tensor]]:
        for name in dict.fromkeys(name for name, _, _ in calls):
            layer: Any = network.get_submodule(name)
            runs = [i for i, call in enumerate(calls) if call[0] == name]
            a = [_patches(layer, working(calls[i][1])) for i in runs]
            g = [_by_position(layer, [working(each[i]) for each in gradients]) for i in runs]
            # A layer that runs twice simply has more positions.
            yield (
                (name, a[0], g[0]) if len(runs) == 1 else (name, torch.cat(a, -1), torch.cat(g, -1))
            )

    return outputs.detach(), by_layer()


def _patches(layer: Layer, x: Tensor) -> Tensor:
    groups, _, inputs = matrix_shape(layer)
    if isinstance(layer, nn.Linear):
        return x.reshape(len(x), 1, -1, inputs).mT
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = functional.pad(x, layer._reversed_padding_repeated_twice, mode)
    axes = range(2, x.ndim)
    settings = zip(axes, layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, size, stride, dilation in settings:
        x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    # (n, channels, *positions, *kernel) becomes (n, channels, *kernel, *positions).
    x = x.permute(0, 1, *range(axes.stop, x.ndim), *axes)
    return x.reshape(len(x), groups, inputs, -1)


def _by_position(layer: Layer, gradients: list[Tensor]) -> Tensor:
    groups, outputs, _ = matrix_shape(layer)
    if isinstance(layer, nn.Linear):
        return torch.stack([g.reshape(len(g), 1, -1, outputs).mT for g in gradients], dim=2)
    return torch.stack([g.reshape(len(g), groups, outputs, -1) for g in gradients], dim=2)
