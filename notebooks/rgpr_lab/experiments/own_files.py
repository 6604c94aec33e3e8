"""Keeping a run from overwriting the user's files, or what an earlier run has measured."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import filelock
import safetensors

STAMP = "rgpr_sources"  # in an executed notebook's metadata
_MARKS = {  # by suffix: how our files start. Since 0.3, a site also has a list of its own files.
    ".csv": rb"format_version,notebook,|notebook,.*,mean,std,runs\b|row,.*,lower_95,upper_95,"
    rb"|table,dataset,method,variant,inputs,metric,value\b",
    ".html": rb"(?s)<!doctype html>.*<title>[^<]* \xc2\xb7 rgpr</title>",
}
_START = 2**20  # bytes in which a mark must lie


def require_replaceable(paths: Iterable[Path], inputs: Iterable[str | Path] = ()) -> None:
    """Refuse to write to `paths` if that would lose one of the user's files, or an input."""
    read = list(filter(os.path.exists, map(os.path.expanduser, inputs)))  # they may be any text
    for path in filter(Path.exists, paths):
        if any(map(path.samefile, read)):
            cause = "is an input of this run, which would overwrite it"
        elif not _is_ours(path):
            cause = "would be overwritten, but rgpr did not write it, or it has been edited since"
        else:
            continue
        raise FileExistsError(f"{path} {cause}. Move it, or choose another folder to write to.")


def locked(path: Path, writer: str) -> AbstractContextManager[object]:
    """Take the lock file `path` for a block, or refuse if another such `writer` holds it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout as error:
        raise ValueError(
            f"Another {writer} is writing to {path.parent}: wait for it, or choose another folder."
        ) from error


def set_aside(paths: Iterable[Path], out: Path, name: str) -> Path | None:
    """Move those of `paths` that exist to a new folder `out/superseded/NAME-N`, and return it."""
    if not (present := list(filter(Path.exists, paths))):
        return None
    places = (out / "superseded" / f"{name}-{number}" for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for path in present:
        path.rename(place / path.name)
    return place


def supersede(notebook: str, paths: Iterable[Path], out: Path) -> None:
    """Move an earlier run's files out of the way, and say where they are now."""
    if earlier := set_aside(paths, out, notebook):
        print(f"rgpr: the earlier run of {notebook} is now in {earlier}.", file=sys.stderr)


def of_run(notebook: str, parameters: Mapping[str, Any], out: Path) -> list[Path]:
    """The files that a notebook of that name writes to `out`, or that an earlier run left there."""
    paths = [out / f"{notebook}.csv"]
    if notebook == "your_own_model":
        paths += [out / "your_own_model.safetensors", out / "your_own_network.safetensors"]
    predictions = out / "predictions.csv"
    if notebook == "uci_regression" and (parameters.get("predict") or _is_ours(predictions)):
        paths.append(predictions)
    return paths


def sources(notebook: Mapping[str, Any]) -> str:
    """A hash of what a notebook's cells say, by which an edit shows."""
    texts = ["".join(cell["source"]) for cell in notebook["cells"]]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".ipynb":
        try:
            notebook = json.loads(path.read_bytes())
            metadata, found = notebook["metadata"], sources(notebook)
            return "papermill" in metadata and metadata.get(STAMP, found) == found
        except (ValueError, LookupError, TypeError):
            return False
    if path.suffix == ".safetensors":  # the network's plain weights always lie beside their model
        model = path.with_name("your_own_model.safetensors")
        return model.is_file() and _is_model(model)
    with path.open("rb") as stream:
        return path.suffix in _MARKS and bool(re.match(_MARKS[path.suffix], stream.read(_START)))


def _is_model(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return (file.metadata() or {}).get("format") == "rgpr-model"
    except safetensors.SafetensorError:
        return False
