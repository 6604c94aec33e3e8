"""The sets of outliers on which detection is evaluated. None of them is ever tuned on."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from torch import Tensor
from torchvision.transforms import v2

from rgpr_lab.data import datasets, folders
from rgpr_lab.data.datasets import TITLES, Splits
from rgpr_lab.experiments import environment

_COLOUR = ("svhn", "cifar10", "cifar100")
_PATCHES = "patches of two photographs"
_CPU_CAPS = {"cifar100": 3000}  # which leaves 2,000 outliers, as many as of each noise
_FOLDER_LIMIT = 10_000  # images, spread evenly over a larger folder


def paper_table(dataset: str, architecture: str) -> str:
    """The RGPR paper's table on outlier detection for this classifier."""
    if architecture.startswith("densenet"):
        return "Table 7"
    return "Table 2" if dataset == "cifar10" else "Table 6"


def is_near(inliers: str, outliers: str) -> bool:
    """Whether a set of outliers, by its title, looks much like the inliers, and is not just far."""
    both_cifar = inliers.startswith("CIFAR") and outliers.startswith("CIFAR")
    return both_cifar or outliers in (TITLES["emnist_letters"], "out of scope")


def noise(images: Tensor, seed: int) -> Tensor:
    """The paper's Noise set: each image with its pixels permuted, blurred, and given contrast."""
    generator = torch.Generator().manual_seed(seed)
    n, channels, height, width = images.shape
    low, high = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
    shares = (images - low) / (high - low).clamp(min=1e-30)
    order = torch.rand(n, 1, height * width, generator=generator).argsort(dim=2)
    permuted = shares.flatten(2).gather(2, order.expand(-1, channels, -1)).view(images.shape)
    draws = torch.rand(2, n, 1, 1, 1, generator=generator)
    sigma, contrast = 1 + 1.5 * draws[0], 5 + 25 * draws[1]

    def gaussian(size: int) -> Tensor:
        distances = torch.arange(size)[:, None] - torch.arange(size)
        return (-((distances / sigma) ** 2) / 2).softmax(dim=-1)

    blurred = gaussian(height) @ permuted @ gaussian(width).mT
    return low.lerp(high, torch.sigmoid(contrast * (blurred - 0.5)))


def tuning_noise(data: Splits, seed: int) -> Tensor:
    """The paper's Noise set made from training images, as many as there are for validation."""
    return noise(data.train[0][: len(data.validation[0])], 2 * seed)


def for_rivals(data: Splits, profile: str, seed: int) -> Tensor:
    """Outliers on which rivals choose their settings. They are of other kinds than `evaluated`."""
    x = data.validation[0][:500]
    if profile == "quick":
        return 1 - x
    letters = _like(_benchmark("notmnist", profile)[: len(x)], x).expand_as(x)
    return torch.cat([_photographs(x, seed), letters])


def evaluated(data: Splits, profile: str, seed: int, folder: str = "") -> dict[str, Tensor]:
    """The outlier sets for `data` by name, in its shape, with the images of `folder` if given."""
    x, sets = data.test[0][:2000], {}
    if folder:
        sets[f"the folder {Path(folder).expanduser().resolve().name}"] = _folder(folder, x)
    if profile == "quick":
        sets[_PATCHES] = _photographs(x, seed)
    elif data.name == "mnist":
        sets |= {
            TITLES[name]: _benchmark(name, profile) for name in ("emnist_letters", "fashion_mnist")
        }
        sets["grey CIFAR-10"] = _like(_benchmark("cifar10", profile), x)
    else:
        sets |= {TITLES[name]: _benchmark(name, profile) for name in _COLOUR if name != data.name}
        sets |= _lsun(x)
    uniform = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed))
    return sets | {"uniform noise": uniform, "Noise": noise(x, 2 * seed + 1)}


def letters(data: Splits, profile: str, seed: int) -> tuple[str, Tensor]:
    """The poster's outliers for MNIST, and their name: notMNIST, or the quick stand-in."""
    if profile == "quick":
        return _PATCHES, _photographs(data.test[0], seed)
    return TITLES["notmnist"], _benchmark("notmnist", profile)


def _lsun(x: Tensor) -> dict[str, Tensor]:
    folder = environment.data_folder() / "lsun"
    if folder.is_dir() and folders.has_images(folder):
        return {"LSUN": _folder(folder, x)}
    if folder.is_dir():
        warnings.warn(
            f"LSUN is skipped, since {folder} holds no image files. If it is in LSUN's lmdb form, "
            "export the images into that folder, with LSUN's own `data.py export`.",
            stacklevel=2,
        )
    return {}


def _benchmark(name: str, profile: str) -> Tensor:
    """Its test images, without those that serve as another classifier's validation set."""
    x = datasets.image_split(name, "test", profile, _CPU_CAPS.get(name))[0]
    return x[datasets.validation_size(len(x)) :] if name in _COLOUR else x


def _like(images: Tensor, x: Tensor) -> Tensor:
    """Colour images with the channels and the size of `x`."""
    size = x.shape[-1]
    steps = [v2.Resize(size), v2.CenterCrop(size), *[v2.Grayscale()] * (x.shape[1] == 1)]
    return torch.as_tensor(v2.Compose(steps)(images)).clamp(0, 1)


def _folder(folder: str | Path, x: Tensor) -> Tensor:
    images = folders.unlabelled(folder, lambda i: _like(v2.functional.pil_to_tensor(i) / 255, x))
    rows = torch.linspace(0, len(images) - 1, min(len(images), _FOLDER_LIMIT), dtype=torch.float64)
    return torch.stack([images[row][0] for row in rows.round().long().tolist()])


def _photographs(x: Tensor, seed: int) -> Tensor:
    from sklearn.datasets import load_sample_images

    photographs = [torch.tensor(i).permute(2, 0, 1) / 255 for i in load_sample_images().images]
    shares = torch.rand(len(x), 2, generator=torch.Generator().manual_seed(seed))
    corners = (shares * (torch.tensor(photographs[0].shape[1:]) - 112)).long().tolist()
    patches = [
        photographs[i % 2][:, top : top + 112, left : left + 112]
        for i, (top, left) in enumerate(corners)
    ]
    return _like(torch.stack(patches), x)
