import pytest
import torch
from torch import nn

from rgpr import cnngp
from rgpr_lab.networks import backbones


def dropped_layer():
    """Its output is its mask."""
    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2)))
    for layer in layers:
        nn.init.eye_(layer.weight)
    return cnngp.with_dropout(layers, keep=0.5)


def test_torchs_seed_decides_the_masks():
    network, found = dropped_layer(), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append(network(torch.ones(4, 64)))
    assert found[0].equal(found[1])
    assert not found[0].equal(found[2])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "transform",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda network: torch.jit.trace(network, torch.ones(2, 64), check_trace=False),
        lambda network: torch.compile(network, fullgraph=True, backend="eager"),
        lambda network: torch.vmap(network, randomness="different"),
    ],
)
def test_a_transformed_network_still_draws_a_mask_for_each_row(transform):
    masks = transform(dropped_layer())(torch.ones(30, 64))
    assert masks.unique().tolist() == [0, 2]
    assert len(masks.unique(dim=0)) == 30


def test_the_resnets_shortcut_takes_every_second_pixel_and_keeps_the_gradients_layout():
    x = torch.rand(2, 4, 7, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = backbones.deep(3, 4, blocks=1)[2][0].shortcut(x)
    assert y[:, :4].equal(x[:, :, ::2, ::2])
    assert y.shape[1] == 8
    assert not y[:, 4:].any()
    assert torch.autograd.grad(y, x, torch.ones_like(y))[0].stride() == x.stride()
