"""Folders of image files, as training data or as outliers."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import tempfile
import unicodedata
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, Subset

from rgpr_lab.data import datasets, dealing, pictures, sources
from rgpr_lab.experiments import environment

Transform = Callable[[Image.Image], Tensor]
Images = Dataset[tuple[Tensor, int]]
Samples = list[tuple[Path, int]]
_NOTES = (".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".db", ".ini")  # kept beside images
_PARTS = {  # what people call the folders of a data set that is split already
    "train": "train|training",
    "validation": "val|valid|validation|dev",
    "test": "test|testing|eval",
}
_UNKNOWN = "their kind is not known as an image's. Convert any images among them to PNG or JPEG"


def walk(
    folder: Path, skipped: Callable[[Path], bool] = lambda _: False, above: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """All but hidden files, at any depth and through links, unless one leads back up."""
    if folder.resolve() in above or skipped(folder):
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from walk(path, skipped, (*above, folder.resolve())) if path.is_dir() else [path]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in pictures.SUFFIXES


def _files(folder: Path) -> list[Path]:
    """The images in a folder, with a warning about other files that might be some."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}: give the path of one with images.")
    paths = list(walk(folder))
    _warn_of([p for p in paths if not _is_image(p) and p.suffix.lower() not in _NOTES], _UNKNOWN)
    return list(filter(_is_image, paths))


def _warn_of(skipped: list[Path], reason: str) -> None:
    if skipped:
        warnings.warn(
            f"{len(skipped):,} file(s), such as {skipped[0]}, are left out: {reason}.", stacklevel=2
        )


class _Files(Images):
    def __init__(self, samples: Samples, transform: Transform) -> None:
        self.samples, self.transform = samples, transform
        self.range = pictures.value_range(path for path, _ in samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return self.transform(pictures.read(path, self.range)), label


def has_images(folder: Path) -> bool:
    """Whether there is an image file in a folder or below it."""
    return any(map(_is_image, walk(folder)))


def fingerprint(folder: str | os.PathLike[str]) -> str:
    """Identifies a folder's images and their names."""
    root = Path(folder).expanduser()
    return digest(root, filter(_is_image, walk(root)))


def digest(root: Path, paths: Iterable[Path]) -> str:
    """A hash of these files, and of their names below `root`."""
    found = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        found.update(os.fsencode(path.relative_to(root).as_posix()))
        with path.open("rb") as stream:
            hashlib.file_digest(stream, lambda: found)
    return found.hexdigest()[:16]


def unlabelled(folder: str | os.PathLike[str], transform: Transform) -> _Files:
    """All images in a folder and its subfolders, with the label 0."""
    return _Files(_unlabelled(folder), transform)


def _unlabelled(folder: str | os.PathLike[str]) -> Samples:
    files = _files(Path(folder).expanduser())
    if not files:
        raise ValueError(f"{folder} holds no images: give a folder with JPEG or PNG files.")
    return [(path, 0) for path in files]


def labelled(
    folder: str | os.PathLike[str], transform: Transform, seed: int
) -> tuple[list[str], list[Images]]:
    """The classes of a folder with one subfolder each, and images to train, validate and test.

    If it is split already, into folders such as train and test, those parts are kept. Whatever
    they lack for validation or testing is drawn from the training images, in each class alike.
    """
    found = {part: _by_class(path) for part, path in _parts(Path(folder).expanduser()).items()}
    classes = list(found["train"])
    if len(classes) < 2 or min(map(len, found["train"].values())) < 5:
        counts = {name: len(paths) for name, paths in found["train"].items()}
        raise ValueError(
            f"{folder} needs two or more subfolders, one per class, with at least 5 training "
            f"images each. It has {counts or 'none'}."
        )
    if unknown := {name for each in found.values() for name in each} - {*classes}:
        raise ValueError(
            f"{folder} has no training images of {sorted(unknown)}: add or rename some."
        )
    parts: dict[str, Samples] = {part: [] for part in _PARTS}
    for part, by_class in found.items():
        for name, paths in by_class.items():
            parts[part] += [(path, classes.index(name)) for path in paths]
    ranks = _ranks(parts["train"], seed)
    own = int(ranks.max()) + 1 + len(parts["validation"])
    validation, test = datasets.held_out_sizes(own, f"images to learn from in {folder}")
    test = 0 if parts["test"] else test
    given = len(parts["validation"])
    validation = 0 if given >= datasets.FEWEST_ROWS else validation - given
    drawn = _dealt(parts["train"], ranks, validation, test)
    sets = drawn[0], parts["validation"] + drawn[1], parts["test"] + drawn[2]
    return classes, _subsets(sets, transform)


def split(
    folder: str | os.PathLike[str], transform: Transform, seed: int
) -> tuple[list[str], list[Images]]:
    """As `labelled`, or with no classes if all the images lie directly in the folder."""
    root = Path(folder).expanduser()
    if not root.is_dir() or any(map(has_images, filter(Path.is_dir, root.glob("[!._]*")))):
        return labelled(folder, transform, seed)
    samples = _unlabelled(folder)
    ranks = _ranks(samples, seed)
    sizes = datasets.held_out_sizes(int(ranks.max()) + 1, f"images to learn from in {folder}")
    return [], _subsets(_dealt(samples, ranks, *sizes), transform)


def _ranks(samples: Samples, seed: int) -> NDArray[np.int64]:
    keys = [zlib.crc32(path.read_bytes()) for path, _ in samples]
    return dealing.ranks(keys, [label for _, label in samples], seed)


def _dealt(samples: Samples, ranks: NDArray[np.int64], validation: int, test: int) -> list[Samples]:
    """Those to train, to validate and to test."""
    sides = dealing.sides(ranks, validation, test)
    return [list(itertools.compress(samples, sides == side)) for side in range(3)]


def _subsets(sets: Sequence[Samples], transform: Transform) -> list[Images]:
    """They are parts of one data set, so that deep images have one range of values."""
    images = _Files([sample for each in sets for sample in each], transform)
    ends = itertools.accumulate(map(len, sets), initial=0)
    return [Subset(images, range(start, end)) for start, end in itertools.pairwise(ends)]


def _parts(root: Path) -> dict[str, Path]:
    """The folder of each part. All is for training, unless the subfolders are named for parts."""
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}: give the path of one with images.")
    folders = [path for path in sorted(root.glob("[!._]*")) if path.is_dir() and has_images(path)]
    named = {
        part: path
        for path in folders
        for part, words in _PARTS.items()
        if re.search(rf"(?<![a-z])({words})(?![a-z])", path.name.lower())
    }
    if "train" not in named or (len(named) == 1 and len(folders) > 1):  # a train may be a vehicle
        return {"train": root}
    if others := [path.name for path in folders if path not in named.values()]:
        raise ValueError(
            f"{root} is split into {[path.name for path in named.values()]}, but also has "
            f"{others}. Move those away, or give the folder {named['train']}."
        )
    return named


def _by_class(root: Path) -> dict[str, list[Path]]:
    files = _files(root)
    by_class: dict[str, list[Path]] = {}
    for path in files:
        if path.parent != root:
            by_class.setdefault(_name(path.relative_to(root).parts[0]), []).append(path)
    if by_class:  # without any, it is a test set that has no labels, or the caller refuses it
        _warn_of([p for p in files if p.parent == root], "they lie in no class's subfolder")
    for path in sorted(root.glob("[!._]*")):
        if path.is_dir() and _name(path.name) not in by_class:
            warnings.warn(f"{path} holds no images, so it is not one of the classes.", stacklevel=2)
    return by_class


def _name(folder: str) -> str:
    """With each accent as one character, where macOS may store two."""
    return unicodedata.normalize("NFC", folder)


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
