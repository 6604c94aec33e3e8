"""One image file as 8-bit RGB, whatever its depth, with any transparency filled in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageStat

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".apng", ".gif", ".webp", ".avif"),
    *(".bmp", ".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
}
_WHITES = (255, 1023, 4095, 65535)  # of cameras with 8, 10, 12 and 16 bits


def value_range(paths: Iterable[Path]) -> tuple[float, float]:
    """Black and white for the images of more than 8 bits among `paths`. Refuses unreadable files.

    Such files do not say what their white is, and a 12-bit camera fills a sixteenth of the range.
    One range serves the whole set, so that a dark image stays darker than a bright one.
    """
    low, high, floating = 0.0, 0.0, False
    for path in paths:
        with _opened(path) as image:
            if _is_deep(image):
                values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
                low, high = min(low, float(values.min())), max(high, float(values.max()))
                floating |= image.mode == "F"
    whites = () if low < 0 else (1, 255) if floating else _WHITES
    return low, next((white for white in whites if high <= white), high)


def read(path: Path, deep_range: tuple[float, float]) -> Image.Image:
    """The picture as a viewer shows it; of an animation, its first frame."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if _is_deep(image):
            low, high = deep_range
            shares = np.nan_to_num((np.asarray(image, np.float64) - low) / (high - low)).clip(0, 1)
            image = Image.fromarray((255 * shares).round().astype(np.uint8))
        if not image.has_transparency_data:
            return image.convert("RGB")
        image = image.convert("RGBA")
        visible = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
        white_ink = visible.count[0] and visible.extrema[0][0] > 200  # would vanish on white
        paper = Image.new("RGBA", image.size, "black" if white_ink else "white")
        return Image.alpha_composite(paper, image).convert("RGB")


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image ({error}): remove it.") from error
