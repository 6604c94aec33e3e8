"""The methods that train a copy of the network start from the network as it is."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import rgpr
from tests import cases


class Frozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("by", torch.randn(8), persistent=False)
        self.lock, self.cached = threading.Lock(), torch.ones(1, requires_grad=True) * 2

    def forward(self, x):
        return x + self.by


def frozen(layer):
    layer.running_mean.normal_()
    layer.running_var.fill_(3.0)
    return layer


def settled(layer):
    for _ in range(300):  # its power iteration goes on in train mode
        layer(torch.zeros(1, 8))
    return layer


MIDDLES = {
    "frozen by train()": lambda: frozen(Frozen(8)),
    "frozen weights": lambda: frozen(nn.BatchNorm1d(8)).requires_grad_(False),
    "spectral norm": lambda: settled(nn.utils.spectral_norm(nn.Linear(8, 8))),
    "parametrised": lambda: settled(parametrizations.spectral_norm(nn.Linear(8, 8))),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5),
    "a lock and a buffer": Shift,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")


def network(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), MIDDLES[middle](), nn.ReLU(), nn.Linear(8, 3)).eval()


@pytest.mark.parametrize("middle", MIDDLES)
def test_swag_that_hardly_moves_predicts_what_the_network_does(middle, tmp_path):
    net, (x, y) = network(middle), cases.data()
    model = rgpr.SWAG(net, samples=3).fit((x, y), epochs=2, lr=1e-12)
    model.save(tmp_path / "model")
    for each in (model, rgpr.load(tmp_path / "model", network(middle))):
        torch.testing.assert_close(each.predict(x).mean.float(), net(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["svdkl", "gpdnn"])
@pytest.mark.parametrize("middle", MIDDLES)
def test_a_deep_kernel_that_hardly_moves_keeps_the_networks_features(middle, name, tmp_path):
    net, (x, y) = network(middle), cases.data()
    model = cases.unfitted(name, net).fit((x, y), epochs=1, lr=1e-12)
    torch.testing.assert_close(model.mean_network[:3](x), net[:3](x), atol=1e-4, rtol=0)
    model.save(tmp_path / "model")
    cases.assert_same(
        rgpr.load(tmp_path / "model", network(middle)).predict(x), model.predict(x), 1e-5
    )


def test_swag_over_collected_snapshots_uses_their_buffers():
    net, x = network("spectral norm"), cases.data()[0]
    model, later = rgpr.SWAG(net, samples=2), network("spectral norm")
    with torch.no_grad():
        later[1].weight_orig.normal_()
    settled(later[1].train()).eval()
    prediction = model.collect(later).collect(later).predict(x)
    torch.testing.assert_close(prediction.mean.float(), later(x), atol=1e-5, rtol=0)
