"""Test images under 19 kinds of corruption, each at five severities.

The kinds are those of CIFAR-10-C (Hendrycks and Dietterich, 2019). Unless that data set is in the
data folder, they are imitated with torchvision and Pillow, so they are not the official images.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from rgpr_lab.data.datasets import Pair, Splits
from rgpr_lab.experiments import environment
from rgpr_lab.networks.training import seeded

SEVERITIES = (1, 2, 3, 4, 5)
_OFFICIAL_ROWS = 10_000


def _blur(x: Tensor, sigma: float) -> Tensor:
    return torch.as_tensor(v2.functional.gaussian_blur(x, [9, 9], [sigma, sigma]))


def _filtered(x: Tensor, kernel: Tensor) -> Tensor:
    planes = functional.pad(x.flatten(0, 1)[:, None], [len(kernel) // 2] * 4, mode="reflect")
    return functional.conv2d(planes, (kernel / kernel.sum())[None, None]).view_as(x)


def _disk(radius: float) -> Tensor:
    line = torch.arange(-3.0, 4.0)
    return (radius + 0.5 - line.hypot(line[:, None])).clamp(0, 1)


def _field(x: Tensor, cells: int) -> Tensor:
    """A random pattern of that many cells across, with mean 0 and deviation 1."""
    coarse = torch.randn(len(x), 1, cells, cells)
    return functional.interpolate(coarse, x.shape[-2:], mode="bicubic")


def _warped(x: Tensor, pixels: float, cells: int) -> Tensor:
    same = functional.affine_grid(torch.eye(2, 3).expand(len(x), 2, 3), [*x.shape], False)
    shifts = torch.cat([_field(x, cells), _field(x, cells)], dim=1).permute(0, 2, 3, 1)
    grid = same + 2 * pixels / x.shape[-1] * shifts
    return functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def _zoomed(x: Tensor, most: float) -> Tensor:
    bilinear = v2.InterpolationMode.BILINEAR
    scales = torch.linspace(1, most, 6).tolist()
    views = [v2.functional.affine(x, 0, [0, 0], s, [0, 0], bilinear) for s in scales]
    return torch.stack(views).mean(dim=0)


def _through_pillow(x: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    images = map(v2.functional.to_pil_image, (255 * x).round().byte())
    return torch.stack([v2.functional.pil_to_tensor(change(image)) for image in images]) / 255


def _pixelated(share: float, image: Image.Image) -> Image.Image:
    side, box = round(share * image.width), Image.Resampling.BOX
    return image.resize((side, side), box).resize(image.size, box)


def _flakes(x: Tensor, share: float) -> Tensor:
    return 3 * _filtered((torch.rand_like(x[:, :1]) < share).float(), torch.eye(5))


def _compressed(quality: int, image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


# Each takes the images and the severity, from 1 to 5.
KINDS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "gaussian_noise": lambda x, s: x + (0.025 + 0.015 * s) * torch.randn_like(x),
    "shot_noise": lambda x, s: torch.poisson(x * 900 / 1.8**s) * 1.8**s / 900,
    "impulse_noise": lambda x, s: x.where(
        torch.rand_like(x) > 0.014 * s, torch.rand_like(x).round()
    ),
    "speckle_noise": lambda x, s: x * (1 + (0.025 + 0.035 * s) * torch.randn_like(x)),
    "gaussian_blur": lambda x, s: _blur(x, 0.25 + 0.15 * s),
    "defocus_blur": lambda x, s: _filtered(x, _disk(0.4 + 0.25 * s)),
    "glass_blur": lambda x, s: _blur(_warped(x, 0.3 + 0.15 * s, x.shape[-1]), 0.4),
    "motion_blur": lambda x, s: _filtered(
        x, torch.eye(9) * (1 + 0.5 * s - torch.arange(-4, 5).abs()).clamp(0, 1)
    ),
    "zoom_blur": lambda x, s: _zoomed(x, 1 + 0.05 * s),
    "snow": lambda x, s: x.lerp(torch.ones(()), 0.05 * s) + _flakes(x, 0.01 * s),
    "frost": lambda x, s: x.lerp(0.75 + 0.15 * (_field(x, 6) + _field(x, 20)), 0.1 + 0.07 * s),
    "fog": lambda x, s: x.lerp(0.6 + 0.2 * _field(x, 3), 0.12 * s),
    "spatter": lambda x, s: x.lerp(
        torch.tensor(0.2), (3 * _field(x, 12) - 6.5 + 0.7 * s).clamp(0, 1)
    ),
    "brightness": lambda x, s: x + 0.06 * s,
    "contrast": lambda x, s: x.lerp(x.mean(dim=(2, 3), keepdim=True), 0.1 + 0.15 * s),
    "saturate": lambda x, s: v2.functional.adjust_saturation(x, [0.3, 0.1, 1.5, 2, 3][s - 1]),
    "elastic_transform": lambda x, s: _warped(x, 0.3 + 0.25 * s, 6),
    "pixelate": lambda x, s: _through_pillow(x, partial(_pixelated, 1 - 0.08 * s)),
    "jpeg_compression": lambda x, s: _through_pillow(x, partial(_compressed, 90 - 10 * s)),
}
# These resemble none of the damage on which `rgpr.fit` rehearses.
UNREHEARSED = [name for name in KINDS if name.endswith("_blur")]
UNREHEARSED += ["saturate", "elastic_transform", "pixelate", "jpeg_compression"]


def source(data: Splits) -> str:
    """What `shifted` gives for these data, in words."""
    official = f"CIFAR-{data.outputs}-C"
    if data.name.startswith("cifar") and (environment.data_folder() / official).is_dir():
        return official
    return "corruptions imitated, not the official CIFAR-10-C"


def shifted(
    data: Splits, rows: int, severity: int, seed: int, *, validation: bool = False
) -> Iterator[tuple[str, Pair]]:
    """For each kind, `rows` test images at that severity; the same ones at every severity.

    With `validation`, they are the first validation images instead.
    """
    folder, clean = environment.data_folder() / source(data), data.test
    for number, (name, corrupt) in enumerate(KINDS.items()):
        with seeded(seed, number):
            # The official files start with the images whose originals are the validation set.
            first = len(data.validation[0])
            if validation:
                clean, chosen = data.validation, torch.arange(first)[:rows]
            elif folder.is_dir():
                chosen = first + torch.randperm(_OFFICIAL_ROWS - first)[:rows]
            else:
                chosen = torch.randperm(len(clean[0]))[:rows]
            if folder.is_dir():
                x, y = _official(folder, name, chosen + (severity - 1) * _OFFICIAL_ROWS)
            else:
                x, y = (part[chosen] for part in clean)
                x = (255 * corrupt(x, severity).clamp(0, 1)).round() / 255
        yield name, (x, y)


def _official(folder: Path, name: str, rows: Tensor) -> Pair:
    found = []
    for path in (folder / f"{name}.npy", folder / "labels.npy"):
        try:
            stored = np.load(path, mmap_mode="r", allow_pickle=False)
            found.append(torch.tensor(stored[rows.numpy()]))
        except (OSError, ValueError, IndexError, EOFError) as error:
            raise ValueError(
                f"{path} is missing or truncated ({error}). Unpack {folder.name} again, or remove "
                "that folder to use imitated corruptions."
            ) from error
    return found[0].permute(0, 3, 1, 2) / 255, found[1].long()
