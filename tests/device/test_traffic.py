"""What would starve a GPU: for each batch, the kernels, the copies to it, and the waits for it."""

import os
from dataclasses import replace

import pytest
import torch
from torch import nn

import rgpr
from rgpr_lab.methods import poster
from rgpr_lab.networks import noise, recipes
from tests import cases
from tests.device import simulated
from tests.device.test_recipes import RECIPES, SMALL, random_data

pytestmark = pytest.mark.skipif("RGPR_DEVICE" in os.environ, reason="a real device does not count")
ROWS = 128  # of a batch


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path))
    return torch.device(simulated.NAME, 0)


def per_batch(job, few=1, many=3):
    """What a job counts for each further batch, without its fixed costs."""
    counts = []
    for batches in (few, many):
        with simulated.counting() as found:
            job(batches)
        counts.append(found)
    return {name: (counts[1][name] - counts[0][name]) / (many - few) for name in simulated.KINDS}


def rows(batches, seed=0):
    return cases.data(rows=ROWS * batches, seed=seed)


def test_the_device_counts_and_refuses_mixed_operands(device):
    with simulated.counting() as found:
        there = torch.ones(4).to(device)
        there.sum().item()
        there[there > 0].cpu()
    assert (found["uploads"], found["bytes uploaded"], found["waits"]) == (1, 16, 3)
    with pytest.raises(RuntimeError, match="both the device and the CPU"):
        there + torch.ones(4)


@pytest.mark.parametrize("name", cases.BASES)
def test_a_prediction_sends_its_batch_once_and_seldom_waits(name, device):
    model = cases.extended(name).to(device)
    model.predict(rows(1)[0])
    found = per_batch(lambda batches: model.predict(rows(batches)[0], batch_size=ROWS))
    assert 1 <= found["waits"] <= 7
    assert found["uploads"] <= (21 if name == "dropout" else 2)  # and a mask for each sample


def test_fit_and_its_module(device):
    def split(batches):
        return list(zip(*(part.split(ROWS) for part in rows(batches)), strict=True))

    network = cases.network().to(device)
    found = per_batch(lambda batches: rgpr.fit(network, split(batches), rows(2, seed=1)), 2, 4)
    assert 1 <= found["waits"] <= 3
    assert found["uploads"] <= 2
    model, x = rgpr.fit(network, rows(2), rows(2, seed=1)), rows(1)[0].to(device)
    found = per_batch(lambda batches: model.predict(rows(batches)[0], batch_size=ROWS))
    assert found["waits"] <= 7  # once for each column, with the reasons and the drift's bins
    module = model.module()
    with simulated.counting() as found:
        module(x)
    assert (found["waits"], found["uploads"]) == (0, 0)


def test_bno_on_colour_images_needs_few_kernels(device):
    network = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)).to(device)
    x, y = torch.rand(3 * ROWS, 3, 32, 32), torch.arange(3 * ROWS) % 10
    model = rgpr.gp.BNO(network)
    found = per_batch(lambda n: model.fit((x[: n * ROWS], y[: n * ROWS]), epochs=1))
    assert found["kernels"] <= 300
    assert found["waits"] <= 5
    assert per_batch(lambda n: model.predict(x[: n * ROWS]))["kernels"] <= 70


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "densenet121"])
def test_a_training_step_never_waits_and_sends_no_images(name, device):
    def train(epochs):
        recipe = replace(RECIPES[name], **SMALL | {"epochs": epochs})
        return per_batch(lambda n: recipes.trained(recipe, random_data(recipe, 8 * n), device))

    train(3)  # fills the caches of constants
    once, twice = train(1), train(2)
    step = {kind: twice[kind] - once[kind] for kind in once}
    assert step["waits"] == 0
    assert step["uploads"] <= 11
    assert step["bytes uploaded"] < 0.2 * 8 * 3 * 32 * 32 * 4  # a fifth of a batch of images


def test_the_posters_resnet_sends_one_bit_for_each_masked_value(device):
    recipe = poster.recipe("paper", "deep", 0).for_method("CNN+GP (RF)")
    data, masked = random_data(recipe, 4), []
    network, x = recipe.build(data).to(device), data.train[0].to(device)
    for layer in network.modules():
        if isinstance(layer, nn.Dropout) and layer.p:
            layer.register_forward_hook(lambda _, __, output: masked.append(output.numel()))
    with noise.MasksFromCpu():
        network(x)
        masked.clear()
        with simulated.counting() as found:
            network(x)
    assert sum(masked) / 8 <= found["bytes uploaded"] < 1.01 * sum(masked) / 8
