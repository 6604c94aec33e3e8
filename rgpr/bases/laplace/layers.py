"""Linear and convolutional layers seen as one thing: a matrix applied at several positions.

For each group of channels, a layer maps the patch a at position t to W·a + b. With g the gradient
of some number in that result, the number's gradient in W is Σₜ g·aᵀ, and in b it is Σₜ g.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.intake.network.hooks import Site, Watching
from rgpr.intake.passes import Batch

Layer: TypeAlias = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_KINDS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Gradients(NamedTuple):
    """One layer's part of the Jacobian."""

    name: str
    a: Tensor  # (n, groups, inputs, positions)
    g: Tensor  # (n, groups, directions, outputs, positions)


def plain_layers(network: nn.Module) -> dict[str, Layer]:
    """The layers that compute what torch's own do, with weights that no other layer shares."""
    users = Counter(id(p) for module in network.modules() for p in module.parameters(False))
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, _KINDS)
        and any(type(module).forward is kind.forward for kind in _KINDS)
        and isinstance(module.weight, nn.Parameter)
        and users[id(module.weight)] == 1
    }


def matrix_shape(layer: Layer) -> tuple[int, int, int]:
    """The weight's shape as (groups, outputs, inputs)."""
    groups = getattr(layer, "groups", 1)
    return groups, len(layer.weight) // groups, layer.weight[0].numel()


def differentiate(
    batch: Batch, names: Collection[str], directions: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Iterator[Gradients]]:
    """Run the network once, and back-propagate some directions in output space.

    Gradients are taken at zeros added to each layer's result. So the weights need no
    `requires_grad` and receive no `.grad`, and in-place activations do no harm.

    Args:
        batch: Of n inputs.
        names: The layers of interest.
        directions: Maps the outputs (n, C) to k directions for each row, (k, n, C).

    Returns:
        The outputs, and the gradients of one layer after another.
    """
    network = batch.networks[0]
    inputs: dict[str, list[Tensor]] = {}  # For each run of each layer.
    zeros: dict[tuple[str, int], Tensor] = {}

    def visit(site: Site, value: Tensor) -> Tensor | None:
        if site.side == "input":
            inputs.setdefault(site.module, []).append(value.detach().clone())
            return None
        zeros[site.module, site.call - 1] = value.new_zeros(()).expand_as(value).requires_grad_()
        return value + zeros[site.module, site.call - 1]

    hooks = [(name, side) for name in names for side in ("input", "raw")]
    with Watching(network, hooks, visit), torch.enable_grad():
        outputs = batch.outputs()
    if not outputs.requires_grad:
        raise ValueError(
            "No gradient reaches the network's layers: remove no_grad or detach from its forward()."
        )
    gradients = []
    for direction in batch.place(directions(outputs.detach())):
        found = torch.autograd.grad(
            outputs, list(zeros.values()), direction, retain_graph=True, materialize_grads=True
        )
        gradients.append(dict(zip(zeros, found, strict=True)))

    def by_layer() -> Iterator[Gradients]:
        for name, runs in inputs.items():
            layer: Any = network.get_submodule(name)
            a = [_patches(layer, batch.place(each)) for each in runs]
            g = [
                _by_position(layer, [batch.place(each[name, run]) for each in gradients])
                for run in range(len(runs))
            ]
            if len(runs) > 1:  # A layer that runs twice simply has more positions.
                a, g = [torch.cat(a, dim=-1)], [torch.cat(g, dim=-1)]
            yield Gradients(name, a[0], g[0])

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
