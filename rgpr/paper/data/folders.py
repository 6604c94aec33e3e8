"""Folders of image files, as training data or as outliers."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset, Subset
from torchvision import datasets

from rgpr.experiments import environment
from rgpr.paper.data import sources

Transform = Callable[[Image.Image], Tensor]
Images = Dataset[tuple[Tensor, int]]


def _open(path: str | Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise ValueError(f"{path} cannot be read as an image ({error}): remove it.") from error


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in datasets.folder.IMG_EXTENSIONS


def _files(folder: Path) -> list[Path]:
    """The images at any depth, without the hidden files that editors and macOS leave behind."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}: give the path of one with images.")
    paths = (path for path in sorted(folder.rglob("*")) if _is_image(path) and path.is_file())
    return [
        p for p in paths if not any(part.startswith(".") for part in p.relative_to(folder).parts)
    ]


class _Files(Images):
    def __init__(self, samples: list[tuple[Path, int]], transform: Transform) -> None:
        self.samples, self.transform = samples, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(_open(path)), label


def fingerprint(folder: str | os.PathLike[str]) -> str:
    """Identifies a folder's images and their names."""
    root, digest = Path(folder).expanduser(), hashlib.sha256()
    for path in _files(root):
        digest.update(os.fsencode(path.relative_to(root).as_posix()) + path.read_bytes())
    return digest.hexdigest()[:16]


def unlabelled(folder: str | os.PathLike[str], transform: Transform) -> _Files:
    """All images in a folder and its subfolders, with the label 0."""
    files = _files(Path(folder).expanduser())
    if not files:
        raise ValueError(f"{folder} holds no images: give a folder with JPEG or PNG files.")
    return _Files([(path, 0) for path in files], transform)


def labelled(
    folder: str | os.PathLike[str], transform: Transform, seed: int
) -> tuple[list[str], list[Images]]:
    """The classes of a folder with one subfolder each, and a 60/20/20 split of every class."""
    root = Path(folder).expanduser()
    by_class: dict[str, list[Path]] = {}
    for path in _files(root):
        if path.parent != root:
            by_class.setdefault(path.relative_to(root).parts[0], []).append(path)
    if len(by_class) < 2 or min(map(len, by_class.values())) < 5:
        counts = {name: len(paths) for name, paths in by_class.items()}
        raise ValueError(
            f"{folder} needs two or more subfolders, one per class, with at least 5 images each. "
            f"It has {counts or 'none'}."
        )
    samples = [(path, label) for label, paths in enumerate(by_class.values()) for path in paths]
    labels, generator = (
        torch.tensor([label for _, label in samples]),
        torch.Generator().manual_seed(seed),
    )
    parts: list[list[int]] = [[], [], []]
    for label in range(len(by_class)):
        rows = (labels == label).nonzero().flatten()
        rows, fifth = rows[torch.randperm(len(rows), generator=generator)], len(rows) // 5
        for part, chosen in zip(
            parts, rows.split([len(rows) - 2 * fifth, fifth, fifth]), strict=True
        ):
            part += chosen.tolist()
    return list(by_class), [Subset(_Files(samples, transform), part) for part in parts]


def example(profile: str) -> tuple[Path, Path, str]:
    """Write six classes of real images as a folder, and the other four as a folder of outliers.

    Returns:
        Both folders, and what they hold.
    """
    if profile == "quick":
        from sklearn.datasets import load_digits

        digits = load_digits()  # 8×8; a margin makes them about as large as MNIST's
        images = np.pad(digits.images * 255 / 16, ((0, 0), (2, 2), (2, 2))).astype(np.uint8)
        labels, known, name = digits.target, range(6), "digits"
        title = "scikit-learn's digits 0 to 5 (outliers: 6 to 9)"
    else:
        images, labels = sources.read_images("cifar10", "test")
        images, labels = images[:3000], labels[:3000]
        known, name = range(2, 8), "cifar10"
        title = "the animals among 3,000 CIFAR-10 test images (outliers: the vehicles)"
    root = environment.cache_folder() / "folders" / name
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            for number, (image, label) in enumerate(zip(images, labels, strict=True)):
                folder = Path(scratch, name, "known" if label in known else "unknown", str(label))
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{number:04}.png")
            if not root.exists():
                Path(scratch, name).rename(root)
    return root / "known", root / "unknown", title
