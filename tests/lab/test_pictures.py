import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from rgpr_lab.data import folders, outliers

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def loaded(folder):
    return torch.stack([x for x, _ in folders.unlabelled(folder, to_tensor)])


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("png", np.uint16, 65535),
        ("tif", np.uint16, 4095),
        ("tif", np.int32, 65535),
        ("tif", np.float32, 1),
        ("tif", np.float32, 255),
        ("tif", np.float32, 3000),
        ("gif", np.uint8, 255),
        ("jfif", np.uint8, 255),
        ("avif", np.uint8, 255),
    ],
)
def test_every_depth_and_kind_shows_the_picture_and_a_dark_one_stays_dark(
    name, dtype, white, tmp_path
):
    for number, share in enumerate([1, 0.2]):
        Image.fromarray((share * white * RAMP).astype(dtype)).save(tmp_path / f"{number}.{name}")
    expected = torch.tensor(np.stack([RAMP, 0.2 * RAMP])).float()[:, None].expand(2, 3, 8, 8)
    torch.testing.assert_close(loaded(tmp_path), expected, atol=0.04, rtol=0)


@pytest.mark.parametrize(("ink", "expected"), [(0, 1 - RAMP), (255, RAMP)])
def test_a_drawing_that_lies_in_the_transparency_shows(ink, expected, tmp_path):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink))
    image.putalpha(Image.fromarray((255 * RAMP).astype(np.uint8)))
    image.save(tmp_path / "drawing.png")
    torch.testing.assert_close(
        loaded(tmp_path)[0, 0], torch.tensor(expected).float(), atol=0.01, rtol=0
    )


def test_linked_classes_count_and_whatever_is_left_out_is_named(tmp_path):
    root = tmp_path / "root"
    for folder in (root / "cats", tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
        for number in range(25):
            Image.new("RGB", (4, 4)).save(folder / f"{number}.png")
    (root / "dogs").symlink_to(tmp_path / "elsewhere")
    (root / "cats" / "loop").symlink_to(root)
    classes, parts = folders.labelled(root, to_tensor, 0)
    assert (classes, sum(map(len, parts))) == (["cats", "dogs"], 50)

    (root / "birds").mkdir()
    (root / "birds" / "a.heic").touch()
    Image.new("RGB", (4, 4)).save(root / "stray.png")
    with pytest.warns(UserWarning) as seen:  # noqa: PT030
        folders.labelled(root, to_tensor, 0)
    for name, warning in zip(["a.heic", "stray.png", "birds holds no images"], seen, strict=True):
        assert name in str(warning.message)


def test_lsun_in_its_lmdb_form_is_skipped_with_a_message(tmp_path, monkeypatch):
    monkeypatch.setenv("RGPR_DATA", str(tmp_path))
    (tmp_path / "lsun" / "classroom_val_lmdb").mkdir(parents=True)
    (tmp_path / "lsun" / "classroom_val_lmdb" / "data.mdb").write_bytes(b"\0" * 64)
    with pytest.warns(UserWarning, match="LSUN is skipped.*lmdb"):
        assert outliers._lsun(torch.zeros(1, 3, 32, 32)) == {}


@pytest.mark.parametrize("white", [4095, 65535])
def test_colour_images_of_16_bits_get_the_folders_range_too(white, tmp_path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    colours = RAMP[..., None] * [1, 0.5, 0.25]
    rows = b"".join(b"\0" + row.tobytes() for row in (white * colours).astype(">u2"))
    parts = (
        b"IHDR" + struct.pack(">IIB4B", 8, 8, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    expected = torch.tensor(colours).float().permute(2, 0, 1)
    torch.testing.assert_close(loaded(tmp_path)[0], expected, atol=1 / 15, rtol=0)
