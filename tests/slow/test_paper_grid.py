"""Each distinct model of papers.yaml builds at its real size and takes a step, on random images."""

from dataclasses import replace

import pytest
import torch

from rgpr_lab import profiles, results
from rgpr_lab.data import datasets
from rgpr_lab.experiments import environment
from rgpr_lab.methods import bases, poster
from rgpr_lab.networks import public, recipes
from rgpr_lab.runner.sweeps import grid

JOBS = grid.jobs(grid.from_file(environment.NOTEBOOKS / "papers.yaml"), here=True)
SHAPES = {"mnist": (1, 28, 10), "cifar10": (3, 32, 10), "svhn": (3, 32, 10)}
SHAPES["cifar100"] = (3, 32, 100)
PAPER = profiles.named("paper")


def models():
    """(channels, size, classes), the recipe and the method, for all that the notebooks train."""
    for job in JOBS:
        values, name = job.notebook.defaults | job.given, job.notebook.name
        dataset = values.get("dataset", "mnist")
        if (
            name in ("far_away", "rotated_mnist", "ood_detection")
            and values.get("architecture") not in public.NAMES
        ):
            recipe = PAPER.recipe(dataset, values.get("architecture", "auto"))
            trained = {"MC dropout", "SWAG", "SVDKL", "BNO"}
            methods = ["MAP", *trained & {*bases.chosen(values.get("methods", "BNO"), recipe)}]
            yield from ((SHAPES[dataset], recipe, method) for method in methods)
        elif name == "cnn_gp_calibration":
            recipe = poster.recipe("paper", values["architecture"], 0)
            yield from ((SHAPES[dataset], recipe, m) for m in poster.methods(recipe, largest=True))
        elif name == "deep_gp_and_sorf":
            for method in ("CNN+GP (SORF)", "MC dropout"):
                yield SHAPES[dataset], poster.recipe("paper", "alexnet", 0), method
            for depth in poster.depths("paper") if dataset == "cifar10" else []:
                recipe = replace(poster.recipe("paper", "shallow", 0), depth=depth)
                yield SHAPES[dataset], recipe, "CNN+GP (RF)"


@pytest.fixture(scope="module", autouse=True)
def _cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RGPR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def assert_has_moved(network, recipe, data):
    start = recipe.build(data).half().float()
    pairs = list(zip(network.parameters(), start.parameters(), strict=True))
    assert all(after.isfinite().all() for after, _ in pairs)
    assert not torch.equal(*pairs[0]), "the gradient reaches the first layer"


@pytest.mark.parametrize(
    ("shape", "recipe", "method"),
    sorted(set(models()), key=repr),
    ids=lambda value: getattr(value, "architecture", str(value)),
)
def test_an_image_model_takes_a_step(shape, recipe, method, tmp_path):
    channels, size, classes = shape
    rows = 100 if method in ("BNO", "GPDNN", "ConvGP") and size == 28 else 8
    pair = torch.rand(rows, channels, size, size), classes - 1 - torch.arange(rows) % 8
    data = datasets.Splits("random", "random images", pair, pair, pair)
    run = results.Run("check", str(tmp_path), profile="paper", device="cpu", seed=0)
    run.profile = replace(PAPER, swag_epochs=2, gp_epochs=1)
    of_poster = isinstance(recipe, poster.PosterRecipe)
    recipe = replace(recipe, epochs=2 if method in ("SVDKL", "GPDNN") and of_poster else 1)
    ((_, model),) = (poster if of_poster else bases).each([method], recipe, data, run)
    probs = model.predict(pair[0][:2], samples=2).probs
    assert probs.shape == (2, classes)
    assert probs.isfinite().all()
    if method != "ConvGP":
        own = recipe.for_method(method) if of_poster else recipe
        assert_has_moved(model.network, own, data)


@pytest.mark.parametrize("name", ["blobs", "wave", "boston"])
def test_a_small_network_takes_a_step(name):
    if name == "boston":
        data, _ = datasets.standard_split(name, datasets.table(name, "quick"), 0)
        recipe = profiles.table_recipe(0)
    else:
        data = getattr(datasets, name)(0)
        recipe = profiles.toy_recipe(data, 0)
    recipe = replace(recipe, epochs=1)
    assert_has_moved(recipes.trained(recipe, data, torch.device("cpu")), recipe, data)
