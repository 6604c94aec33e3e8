import pytest
import torch
from PIL import Image

from rgpr_lab.data import datasets, outliers


@pytest.fixture(scope="module")
def data():
    return datasets.images("mnist", "quick")


def test_a_folder_of_any_images_becomes_a_set_in_the_inliers_shape(data, tmp_path):
    (tmp_path / "cats" / "deeper").mkdir(parents=True)
    Image.new("RGB", (90, 40), "white").save(tmp_path / "cats" / "a.jpg")
    Image.new("L", (10, 10), "black").save(tmp_path / "cats" / "deeper" / "b.png")
    sets = outliers.evaluated(data, "quick", 0, str(tmp_path / "cats"))
    means = sets["the folder cats"].mean(dim=(1, 2, 3))
    torch.testing.assert_close(means, torch.tensor([1.0, 0.0]), atol=0.01, rtol=0)
    for images in sets.values():
        assert images.shape[1:] == (1, 28, 28)
        assert 0 <= images.min() <= images.max() <= 1


def test_no_tuning_noise_is_evaluated_under_any_seed(data):
    evaluated = outliers.evaluated(data, "quick", 0)["Noise"].flatten(1)
    for seed in (0, 1):
        assert torch.cdist(outliers.tuning_noise(data, seed).flatten(1), evaluated).min() > 0
