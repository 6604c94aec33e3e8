"""The papers' networks and methods take the same first steps on another device."""

from dataclasses import replace

import pytest
import torch

from rgpr_lab import profiles, results
from rgpr_lab.data import datasets
from rgpr_lab.methods import poster
from rgpr_lab.networks import recipes

PAPER = profiles.named("paper")
SMALL = {"width": 4, "epochs": 1, "batch_size": 8, "bfloat16": False}
RECIPES = {
    "mlp": profiles.table_recipe(0),
    "lenet": PAPER.recipe("mnist"),
    "lenet with dropout": replace(PAPER.recipe("mnist"), dropout=0.25),
    "resnet18": PAPER.recipe("cifar10"),
    "densenet121": PAPER.recipe("cifar10", "densenet121"),
} | {
    f"{backbone} {method}": replace(poster.recipe("paper", backbone, 0), features=64, blocks=1)
    .for_method(method)
    for backbone in ("shallow", "deep", "alexnet")
    for method in ("CNN", "MC dropout", "CNN+GP (RF)", "CNN+GP (SORF)")
}  # fmt: skip


def random_data(recipe, rows):
    generator = torch.Generator().manual_seed(0)
    shape = {"mlp": (5,), "lenet": (1, 28, 28)}.get(recipe.architecture, (3, 32, 32))
    x = torch.rand(rows, *shape, generator=generator)
    y = x.sum(dim=1) if recipe.architecture == "mlp" else torch.arange(rows) % 4
    return datasets.Splits("random", "random inputs", *[(x, y)] * 3)


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_moves_the_weights_as_on_the_cpu(name, device, monkeypatch, tmp_path):
    recipe = replace(RECIPES[name], **SMALL, optimizer="sgd", lr=0.1, schedule="constant")
    data, steps = random_data(recipe, 8), []
    start = torch.nn.utils.parameters_to_vector(recipe.build(data).half().float().parameters())
    for where in (torch.device("cpu"), device):
        monkeypatch.setenv("RGPR_CACHE", str(tmp_path / where.type))
        network = recipes.trained(recipe, data, where)
        assert next(network.parameters()).device.type == where.type
        steps.append(torch.cat([p.detach().cpu().flatten() for p in network.parameters()]) - start)
    assert (steps[1] - steps[0]).norm() < 0.05 * steps[0].norm()


def test_every_method_of_the_poster_is_trained_there(device, tmp_path):
    recipe = replace(RECIPES["shallow CNN"], **SMALL | {"epochs": 2, "batch_size": 50})
    data = random_data(recipe, 100)
    run = results.Run("check", str(tmp_path), profile="quick", device="cpu", seed=0)
    run.device = device
    for _, model in poster.each(list(poster.METHODS), recipe, data, run):
        assert model.predict(data.test[0][:4], samples=2).probs.isfinite().all()
