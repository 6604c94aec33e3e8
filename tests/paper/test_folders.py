import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from rgpr.paper.data import folders
from rgpr.paper.networks import pretrained


@pytest.fixture
def root(tmp_path):
    for number in range(20):
        folder = tmp_path / ("cats" if number < 15 else "dogs")
        folder.mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).convert("L" if number % 2 else "RGBA").save(
            folder / f"{number}.PNG"
        )
    (tmp_path / "cats" / "._1.png").write_bytes(b"left by macOS")
    (tmp_path / "cats" / "notes.txt").write_text("not an image")
    return tmp_path


def test_every_class_is_split_three_ways_without_overlap(root):
    classes, parts = folders.labelled(root, to_tensor, seed=0)
    assert classes == ["cats", "dogs"]
    assert [sum(label for _, label in part) for part in parts] == [3, 1, 1]
    shades = [round(255 * x[0, 0, 0].item()) for part in parts for x, _ in part]
    assert sorted(shades) == list(range(20))


def test_bad_folders_are_named(root):
    with pytest.raises(FileNotFoundError, match="no folder"):
        folders.labelled(root / "birds", to_tensor, 0)
    with pytest.raises(ValueError, match="two or more subfolders"):
        folders.labelled(root / "cats", to_tensor, 0)
    (root / "dogs" / "0.jpg").write_bytes(b"broken")
    with pytest.raises(ValueError, match="0.jpg cannot be read"):
        folders.unlabelled(root / "dogs", to_tensor)


def test_a_local_timm_folder_is_loaded_but_never_a_pickle(tmp_path):
    original, cpu = timm.create_model("resnet10t").eval(), torch.device("cpu")
    timm.models._hub.save_for_hf(original, tmp_path, safe_serialization=False)
    with pytest.raises(FileNotFoundError, match="Pickled weights"):
        pretrained.timm_backbone(str(tmp_path), 32, cpu)
    timm.models._hub.save_for_hf(original, tmp_path, safe_serialization=True)
    backbone, transform, _ = pretrained.timm_backbone(str(tmp_path), 32, cpu)
    x = transform(Image.new("RGB", (50, 40), "teal"))[None]
    assert torch.equal(backbone(x), original.forward_head(original.forward_features(x), True))
