import shutil
from dataclasses import replace

import pytest
import torch

from rgpr_lab.data import datasets
from rgpr_lab.experiments import environment
from rgpr_lab.networks import architectures, noise, recipes
from rgpr_lab.profiles import PROFILES

CPU = torch.device("cpu")
RECIPE = recipes.LeNetRecipe(
    "lenet", width=2, epochs=3, batch_size=16, shift=2, flip=True, dropout=0.2, batch_norm=True
)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "cache"))
    pair = torch.rand(49, 1, 28, 28), torch.arange(49) % 3
    return datasets.Splits("noise", "noise", pair, pair, pair)


def weights(recipe, data):
    state = recipes.trained(recipe, data, CPU).state_dict()
    return torch.cat([value.flatten() for value in state.values()])


def test_a_network_without_a_recipe_trains_again_only_if_something_changed(data):
    def bias(pair=data.train, settings="3 epochs", width=2):
        network = torch.nn.Linear(width, 1)
        recipes.train_once(network, pair, settings, lambda: torch.nn.init.normal_(network.bias))
        return network.bias.item()

    x, y = data.train
    first, changed = bias(), [bias((x / 2, y)), bias((x, y + 1)), bias(settings=""), bias(width=3)]
    assert bias() == first
    assert first not in changed


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_an_interrupted_run_resumes_to_the_same_weights(optimizer, data, tmp_path, monkeypatch):
    recipe, steps, augment = replace(RECIPE, optimizer=optimizer), [], noise.augment
    expected = weights(recipe, data)

    def interrupted(*arguments):
        steps.append(1)
        if len(steps) == 8:  # in the third epoch
            raise KeyboardInterrupt
        return augment(*arguments)

    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "another"))
    monkeypatch.setattr(noise, "augment", interrupted)
    torch.manual_seed(1)
    with pytest.raises(KeyboardInterrupt):
        weights(recipe, data)
    assert torch.equal(weights(recipe, data), expected)
    assert torch.equal(weights(recipe, data), expected)
    assert len(steps) == 8 + 3  # one epoch more, and then the cache


def test_only_training_flushes_subnormal_numbers(data, monkeypatch):
    def tiny():
        return (torch.tensor(1e-38) / 10).item()

    if not torch.set_flush_denormal(False):
        pytest.skip("this processor cannot flush them")
    seen = set()
    monkeypatch.setattr(noise, "augment", lambda x, *_: seen.add(tiny()) or x)
    weights(RECIPE, data)
    assert seen == {0}
    assert tiny() > 0


def test_another_seed_or_other_data_train_another_network(data):
    other = replace(data, train=(data.train[0] / 2, data.train[1]))
    assert not torch.equal(weights(RECIPE, data), weights(replace(RECIPE, seed=1), data))
    assert not torch.equal(weights(RECIPE, data), weights(RECIPE, other))


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-99] + bytes(99)])
def test_a_damaged_cache_file_is_named(damage, data, tmp_path):
    weights(RECIPE, data)
    path = tmp_path / "cache" / "networks" / RECIPE.file_name(data)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name} is truncated or damaged.*Delete it"):
        weights(RECIPE, data)


def test_the_committed_networks_match_their_checksums(tmp_path):
    folder = shutil.copytree(environment.COMMITTED_NETWORKS, tmp_path / "networks")
    paths = list(folder.glob("*.safetensors"))
    assert paths
    for path in paths:
        assert recipes._read(path)
        path.write_bytes(path.read_bytes()[:-99] + b"1" * 99)
        with pytest.raises(ValueError, match="damaged"):
            recipes._read(path)


def test_the_papers_rate_falls_tenfold_at_50_75_and_90_percent():
    recipe = PROFILES["paper"].recipe("cifar10")
    assert [recipe.rate(p) for p in (0.49, 0.5, 0.75, 0.9)] == pytest.approx(
        [0.1, 1e-2, 1e-3, 1e-4]
    )


def test_augmentation_shifts_by_every_offset_and_no_further():
    x = torch.zeros(500, 1, 9, 9)
    x[:, :, 4, 4] = 1
    positions = noise.augment(x, 2, flip=False).nonzero()[:, 2:].unique(dim=0)
    assert positions.tolist() == [[row, column] for row in range(2, 7) for column in range(2, 7)]


def test_the_papers_networks_have_their_known_sizes():
    sizes = [
        sum(p.numel() for p in n.parameters())
        for n in (architectures.resnet18(), architectures.lenet5())
    ]
    assert sizes == [11_173_962, 61_706]
    dense = architectures.densenet121()
    assert sum(isinstance(m, torch.nn.Conv2d | torch.nn.Linear) for m in dense.modules()) == 121
    assert dense(torch.rand(2, 3, 32, 32)).shape == (2, 10)


@pytest.mark.parametrize("p", [0.5, 0.25, 0.375])
def test_masks_from_the_cpu_keep_the_right_share_and_the_mean(p):
    with noise.MasksFromCpu():
        dropped = torch.nn.Dropout(p)(torch.ones(4000, 3, 2, 5))
        assert torch.nn.Dropout(p).eval()(torch.ones(9)).tolist() == [1] * 9
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (dropped.mean(dim=0) - 1).abs().max() < 0.06
    assert (dropped.flatten(1).T.corrcoef() - torch.eye(30)).abs().max() < 0.07
