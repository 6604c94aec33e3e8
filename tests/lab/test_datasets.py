import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from rgpr_lab.data import datasets, sources
from rgpr_lab.experiments import environment
from rgpr_lab.networks import recipes
from rgpr_lab.pretrain import JOBS
from rgpr_lab.profiles import PROFILES

benchmarks = pytest.mark.skipif(
    not os.environ.get("RGPR_DATA"), reason="needs the real benchmarks: set RGPR_DATA"
)


def test_the_quick_digits_are_real_balanced_and_kept_apart():
    data = datasets.images("mnist", "quick")
    parts = [data.train, data.validation, data.test]
    assert [len(x) for x, _ in parts] == [3500, 500, 1000]
    assert all(y.bincount().min() > 0.06 * len(y) for _, y in parts)
    assert len(torch.cat([x for x, _ in parts]).unique(dim=0)) == 5000
    assert data.train[0].mean().item() == pytest.approx(0.13, abs=0.005)
    assert "subset" in data.title


def test_the_quick_profile_offers_no_stand_in_for_cifar():
    with pytest.raises(ValueError, match="only mnist"):
        datasets.images("cifar10", "quick")


def test_a_fingerprint_follows_the_examples_but_not_their_order():
    data = datasets.blobs()
    (x, y), rest = data.train, (data.validation, data.test)
    assert datasets.Splits("", "", (x.flip(0), y.flip(0)), *rest).fingerprint == data.fingerprint
    assert datasets.Splits("", "", (x, y.flip(0)), *rest).fingerprint != data.fingerprint


@pytest.mark.parametrize(("name", "rows"), [("boston", 506), ("diabetes", 442)])
def test_tables_are_standardised_by_their_training_rows(name, rows):
    data, _ = datasets.standard_split(name, datasets.table(name, "quick"), 3)
    assert sum(len(y) for _, y in (data.train, data.validation, data.test)) == rows
    assert data.train[0].mean(dim=0).abs().max() < 1e-5 < data.test[0].mean(dim=0).abs().max()


@benchmarks
@pytest.mark.parametrize("name", sources.UCI_NAMES)
def test_table_splits_are_the_standard_ones(name):
    path = Path(os.environ["RGPR_DATA"], "uci", f"{name}.splits.json")
    if not path.exists():
        pytest.skip(f"needs the published splits in {path.name}")
    rows = json.loads(path.read_text())[19]["test"]
    values = datasets.table(name, "cpu")
    data, scale = datasets.standard_split(name, values, 19)
    assert (scale * data.test[1].diff()).tolist() == pytest.approx(
        np.diff(values[rows, -1]), abs=1e-4
    )


@benchmarks
@pytest.mark.parametrize(
    ("name", "goal"), [("mnist", 0.992), ("cifar10", 0.87), ("cifar100", 0.65)]
)
def test_the_committed_networks_are_found_and_accurate(name, goal):
    data, recipe = datasets.images(name, "cpu"), PROFILES["cpu"].recipe(name)
    assert (environment.COMMITTED_NETWORKS / recipe.file_name(data)).exists()
    network, (x, y) = recipes.trained(recipe, data, torch.device("cpu")), data.test
    with torch.no_grad():
        predicted = torch.cat([network(rows).argmax(dim=1) for rows in x.split(200)])
    assert (predicted == y).double().mean() >= goal


@pytest.mark.parametrize(("name", "architecture"), JOBS)
def test_each_committed_network_holds_a_profiles_recipe(name, architecture):
    found = []
    for path in environment.COMMITTED_NETWORKS.glob(f"{name}-{architecture}-*.safetensors"):
        with recipes.safetensors.safe_open(path, "pt") as file:
            stored, head = json.loads(file.metadata()["recipe"]), file.get_tensor("head.weight")
        found.append(("paper" if stored["epochs"] == 100 else "cpu", stored["seed"]))
        recipe = PROFILES[found[-1][0]].recipe(name, architecture, stored["seed"])
        assert vars(recipe).items() <= stored.items()
        assert head.dtype == torch.float16
    others = {"resnet18": [("cpu", 1000), ("cpu", 2000)], "lenet": [("paper", 0)]}
    assert sorted(found) == [("cpu", 0), *others.get(architecture, [])]
