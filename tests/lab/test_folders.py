import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from rgpr_lab.data import folders
from rgpr_lab.networks import pretrained


@pytest.fixture
def root(tmp_path):
    for number in range(200):
        folder = tmp_path / ("cats" if number < 150 else "dogs")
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
    assert [sum(label for _, label in part) for part in parts] == [30, 10, 10]
    shades = [round(255 * x[0, 0, 0].item()) for part in parts for x, _ in part]
    assert sorted(shades) == list(range(200))


def write(root, folders, each):
    for place, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for number in range(each):
            Image.new("RGB", (4, 4), (place, number, 0)).save(root / folder / f"{number}.png")


def places(part):
    return {round(255 * x[0, 0, 0].item()) for x, _ in part}


def test_a_small_folder_holds_out_enough_to_reject_or_is_refused(tmp_path):
    write(tmp_path / "small", "abc", 30)
    assert [len(part) for part in folders.labelled(tmp_path / "small", to_tensor, 0)[1]] == [
        39,
        33,
        18,
    ]
    write(tmp_path / "tiny", "abc", 16)
    with pytest.raises(ValueError, match="48 images.*at least 50"):
        folders.labelled(tmp_path / "tiny", to_tensor, 0)


@pytest.mark.parametrize(
    "names", ["train test", "Training Testing", "seg_train seg_test", "train val"]
)
def test_a_folder_that_is_split_already_keeps_its_split(names, tmp_path):
    write(tmp_path, [f"{part}/{name}" for part in names.split() for name in ("ant", "bee")], 40)
    classes, (train, *held_out) = folders.labelled(tmp_path, to_tensor, 0)
    drawn, given = held_out if "val" not in names else held_out[::-1]
    assert classes == ["ant", "bee"]
    assert (places(train), places(drawn), places(given), len(given)) == ({0, 1}, {0, 1}, {2, 3}, 80)
    assert all(round(255 * x[0, 0, 0].item()) % 2 == label for x, label in given)
    write(tmp_path, ["more/ant"], 1)
    with pytest.raises(ValueError, match="is split into .* but also has .'more'"):
        folders.labelled(tmp_path, to_tensor, 0)


def test_a_train_can_be_a_vehicle(tmp_path):
    write(tmp_path, ["bus", "train"], 30)
    assert folders.labelled(tmp_path, to_tensor, 0)[0] == ["bus", "train"]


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
