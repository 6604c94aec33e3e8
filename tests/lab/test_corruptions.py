import numpy as np
import pytest
import torch

from rgpr_lab.data import corruptions, datasets


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("RGPR_DATA", str(tmp_path))
    x = torch.nn.functional.interpolate(torch.rand(20, 3, 8, 8), 32, mode="bilinear")
    pair = (255 * x).round() / 255, torch.arange(20)
    return datasets.Splits("cifar10", "CIFAR-10", (x, pair[1] % 10), pair, pair)


@pytest.mark.parametrize("name", corruptions.KINDS)
def test_each_of_the_19_kinds_keeps_the_labels_and_grows_with_the_severity(name, data):
    mild, strong = (dict(corruptions.shifted(data, 8, severity, 0)) for severity in (1, 5))
    assert len(mild) == 19
    assert "not the official" in corruptions.source(data)
    gaps = [(x - data.test[0][y]).abs().mean() for x, y in (mild[name], strong[name])]
    assert 0 < gaps[0] < gaps[1] < 0.3


def test_the_official_files_are_read_without_the_validation_rows(data, tmp_path, monkeypatch):
    monkeypatch.setattr(corruptions, "_OFFICIAL_ROWS", 30)
    (tmp_path / "CIFAR-10-C").mkdir()
    rows = np.arange(150, dtype=np.uint8)
    np.save(tmp_path / "CIFAR-10-C" / "labels.npy", rows)
    np.save(
        tmp_path / "CIFAR-10-C" / "gaussian_noise.npy",
        np.tile(rows[:, None, None, None], (1, 4, 4, 3)),
    )
    found = corruptions.shifted(data, 10, 2, 0)
    _, (x, y) = next(found)
    assert sorted(y.tolist()) == list(range(50, 60))
    assert (255 * x[:, 0, 0, 0]).round().tolist() == y.tolist()
    _, (_, y) = next(corruptions.shifted(data, 10, 2, 0, validation=True))
    assert y.tolist() == list(range(30, 40))
    with pytest.raises(ValueError, match="shot_noise.npy is missing"):
        next(found)
