"""Folders of image files, as training data or as outliers."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, Subset

from rgpr._core.arguments import warn
from rgpr.experiments import environment
from rgpr.paper.data import pictures, sources

Transform = Callable[[Image.Image], Tensor]
Images = Dataset[tuple[Tensor, int]]
_NOTES = (".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".db", ".ini")  # kept beside images
_UNKNOWN = "their kind is not known as an image's. Convert any images among them to PNG or JPEG"


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All but hidden files, at any depth and through links, unless one leads back up."""
    if folder.resolve() not in above:
        for path in sorted(folder.iterdir()):
            if not path.name.startswith("."):
                yield from _walk(path, (*above, folder.resolve())) if path.is_dir() else [path]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in pictures.SUFFIXES


def _files(folder: Path) -> list[Path]:
    """The images in a folder, with a warning about other files that might be some."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}: give the path of one with images.")
    paths = list(_walk(folder))
    _warn_of([p for p in paths if not _is_image(p) and p.suffix.lower() not in _NOTES], _UNKNOWN)
    return list(filter(_is_image, paths))


def _warn_of(skipped: list[Path], reason: str) -> None:
    if skipped:
        warn(f"{len(skipped):,} file(s), such as {skipped[0]}, are left out: {reason}.")


class _Files(Images):
    def __init__(self, samples: list[tuple[Path, int]], transform: Transform) -> None:
        self.samples, self.transform = samples, transform
        self._range = pictures.value_range(path for path, _ in samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(pictures.read(path, self._range)), label


def has_images(folder: Path) -> bool:
    """Whether there is an image file in a folder or below it."""
    return any(map(_is_image, _walk(folder)))


def fingerprint(folder: str | os.PathLike[str]) -> str:
    """Identifies a folder's images and their names."""
    root, digest = Path(folder).expanduser(), hashlib.sha256()
    for path in filter(_is_image, _walk(root)):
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
    files = _files(root)
    by_class: dict[str, list[Path]] = {}
    for path in files:
        if path.parent != root:
            by_class.setdefault(path.relative_to(root).parts[0], []).append(path)
    if len(by_class) < 2 or min(map(len, by_class.values())) < 5:
        counts = {name: len(paths) for name, paths in by_class.items()}
        raise ValueError(
            f"{folder} needs two or more subfolders, one per class, with at least 5 images each. "
            f"It has {counts or 'none'}."
        )
    _warn_of([path for path in files if path.parent == root], "they lie in no class's subfolder")
    for path in sorted(root.glob("[!._]*")):
        if path.is_dir() and path.name not in by_class:
            warn(f"{path} holds no images, so it is not one of the classes.")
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
    images = _Files(samples, transform)
    return list(by_class), [Subset(images, part) for part in parts]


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
