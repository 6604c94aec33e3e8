"""One image file as 8-bit RGB, whatever its depth, with any transparency filled in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageStat

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".apng", ".gif", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
}
_WHITES = (255, 1023, 4095, 65535)  # of cameras with 8, 10, 12 and 16 bits
_DEEP = re.compile(r";16[BLN]")  # in Pillow's name for a way to store 16 bits for each channel


def value_range(paths: Iterable[Path]) -> tuple[float, float]:
    """Black and white for the images of more than 8 bits among `paths`. Refuses unreadable files.

    Such files do not say what their white is, and a 12-bit camera fills a sixteenth of the range.
    One range serves the whole set, so that a dark image stays darker than a bright one.
    """
    low, high, floating = 0.0, 0.0, False
    for path in paths:
        with _opened(path) as image:
            if _is_deep(image):
                values = np.nan_to_num(_values(image), posinf=0, neginf=0)
                low, high = min(low, float(values.min())), max(high, float(values.max()))
                floating |= image.mode == "F"
    whites = () if low < 0 else (1, 255) if floating else _WHITES
    return low, next((white for white in whites if high <= white), high)


def read(path: str | Path, deep_range: tuple[float, float]) -> Image.Image:
    """The picture as a viewer shows it; of an animation, its first frame."""
    with _opened(path) as stored:
        deep, image = _is_deep(stored), ImageOps.exif_transpose(stored)
        if deep:
            low, high = deep_range
            shares = np.nan_to_num((_values(image) - low) / (high - low)).clip(0, 1)
            scaled = Image.fromarray((255 * shares).round().astype(np.uint8))
            if "A" in image.getbands():
                scaled.putalpha(image.getchannel("A"))
            image = scaled
        if not image.has_transparency_data:
            return image.convert("RGB")
        image = image.convert("RGBA")
        visible = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
        white_ink = visible.count[0] and visible.extrema[0][0] > 200  # would vanish on white
        paper = Image.new("RGBA", image.size, "black" if white_ink else "white")
        return Image.alpha_composite(paper, image).convert("RGB")


def _is_deep(image: Image.Image) -> bool:
    """Of a file that is not loaded yet, whose tiles still tell how it is stored."""
    tiles = getattr(image, "tile", ())
    return image.mode.startswith(("I", "F")) or any(_DEEP.search(str(t.args)) for t in tiles)


def _values(image: Image.Image) -> NDArray[np.float64]:
    """Of a deep image. Of 16-bit colours, Pillow keeps only the upper 8 bits."""
    grey = len(image.getbands()) == 1
    return np.asarray(image, np.float64) if grey else 256.0 * np.asarray(image.convert("RGB"))


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image ({error}): remove it.") from error
