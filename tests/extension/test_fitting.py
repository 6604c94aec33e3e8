"""`rgpr.fit`."""

import copy

import pytest
import torch
from torch import nn

import rgpr
from rgpr_lab.experiments.benchmarks import peak_megabytes
from tests import cases

KINDS = ["classification", "regression"]


def splits(kind="classification", rows=400, outputs=3):
    return [cases.data(kind, rows, outputs, seed) for seed in range(3)]


def bent(kind):
    return nn.Sequential(cases.network(kind), nn.LeakyReLU(0.5))


def test_every_label_stays_the_networks_own_however_wide_the_posterior():
    net, (train, validation, _) = cases.network(), splits(rows=200)
    model, x = rgpr.fit(net, train, validation), 3 * torch.randn(5000, 4)
    model.base.prior_precision = 1e-3
    assert torch.equal(model.base.predict(x).labels, net(x).argmax(dim=1))
    unequal = rgpr.LastLayerLaplace(net, prior_precision=1e-3).fit(train)
    assert not torch.equal(unequal.predict(x).labels, net(x).argmax(dim=1))


def test_the_temperature_divides_the_logits_and_their_deviation():
    base, x = cases.fitted("kron"), cases.data()[0]
    plain, base.temperature = base.predict(x), 2.0
    torch.testing.assert_close(base.predict(x).mean, plain.mean / 2)
    torch.testing.assert_close(base.predict(x).variance, plain.variance / 4, rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_passes_through_the_network_once_and_generators_will_do(kind):
    net, (train, validation, _) = cases.network(kind).train(), splits(kind, 3000)
    rows, before = [], copy.deepcopy(net.state_dict())
    net[0].register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    batches = (zip(x.split(100), y.split(100), strict=True) for x, y in (train, validation))
    rgpr.fit(net, *batches, kind)
    copies = 1200 if kind == "classification" else 0
    assert 6000 <= sum(rows) - copies < 6100  # a few more show its structure
    assert net.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_memory_is_flat_in_the_training_rows(kind):
    net, (train, validation, _) = cases.network(kind), splits(kind, 60_000)
    validation = tuple(part[:200] for part in validation)
    few, many = (
        peak_megabytes(lambda n=n: rgpr.fit(net, (train[0][:n], train[1][:n]), validation, kind))
        for n in (20_000, 60_000)  # both are several batches
    )
    assert many < few + 2.5  # the further rows are measured once more, to find the farthest
