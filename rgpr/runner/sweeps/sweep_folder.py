"""The folder of a sweep, whose format is described in docs/formats.md."""

from __future__ import annotations

import itertools
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
import pandas as pd

from rgpr._core.files import write_atomically
from rgpr.experiments import results_file
from rgpr.runner.sweeps.grid import Job

VERSION = 2
MARKER = "sweep.json"
_FORMAT = "rgpr-sweep"
_OURS = ("jobs", "results.csv", "summary.csv")
_STATISTICS = ("mean", "std", "runs", "standard_error")
_MEASUREMENT = ["experiment", "method", "variant", "inputs", "x", "metric", "data", "network"]


@dataclass(frozen=True)
class Record:
    """What the folder knows of a job: its job.json."""

    key: str
    notebook: str
    file: str  # the executed notebook's name
    given: dict[str, Any]
    parameters: dict[str, Any]  # with the defaults
    code: str  # a hash of the notebook's code
    status: str  # "waiting", "finished" or "failed"
    error: str
    inputs: dict[str, str] | None = None  # hashes of the files that it read; unknown in version 1


class SweepFolder:
    """A folder per job, and two tables that are made from them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if (path / MARKER).exists():
            self._check_version()
        elif taken := [name for name in _OURS if (path / name).exists()]:
            raise ValueError(f"{path} is not a sweep's, but has {taken[0]}: choose another folder.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep other sweeps out, and bring the tables up to date however the block ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise ValueError(f"Another sweep is writing to {self.path}: wait for it.") from error
        with lock:
            _write_json(self.path / MARKER, {"format": _FORMAT, "version": VERSION})
            try:
                yield
            finally:
                for name, table in self.tables().items():
                    results_file.write(self.path / name, table)

    def folder(self, key: str) -> Path:
        """Where a job's files are."""
        return self.path / "jobs" / key

    def records(self) -> dict[str, Record]:
        """All jobs by key, in order of notebook and parameters. One that lost files is waiting."""
        found = [record for path in self.path.glob("jobs/*/job.json") if (record := _read(path))]
        found.sort(key=lambda r: (r.file, [(isinstance(v, str), v) for v in r.parameters.values()]))
        return {record.key: record for record in found}

    def expect(self, job: Job) -> None:
        """Note a job that is about to start. If it had finished on other inputs, keep that too."""
        before = _read(self.folder(job.key) / "job.json")
        if before is not None and before.status == "finished":
            places = (self.path / "superseded" / f"{job.key}-{n}" for n in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.parent.mkdir(exist_ok=True)
            self.folder(job.key).rename(place)
        self._describe(job, "waiting", "", [])

    def keep(self, job: Job, files: Mapping[str, bytes], error: str) -> None:
        """Store what a job made. Its job.json comes last, so a job is either whole or waiting."""
        folder = self.folder(job.key)
        shutil.rmtree(folder, ignore_errors=True)  # what an earlier, failed attempt left
        files = {name: files[name] for name in files if _inside(name) and name != "job.json"}
        for name, content in files.items():
            write_atomically(folder / name, content)
        self._describe(job, "failed" if error else "finished", error, [*files])

    def tables(self) -> dict[str, pd.DataFrame]:
        """By file name: the finished jobs' measurements, and their means over seeds."""
        parts: list[pd.DataFrame] = []
        names: dict[str, None] = {}  # of the parameters' columns, in order
        for record in self.records().values():
            rows = (
                results_file.among(self.folder(record.key)) if record.status == "finished" else None
            )
            if rows is not None:
                own = {_column(name): value for name, value in record.parameters.items()}
                # As objects, or a whole number would turn into a float beside another's gaps.
                columns = pd.DataFrame([{"job": record.key, **own}] * len(rows), dtype=object)
                parts.append(pd.concat([rows.assign(notebook=record.notebook), columns], axis=1))
                names |= dict.fromkeys(own)
        empty = pd.DataFrame(columns=[*results_file.COLUMNS, "job"])
        rows = pd.concat(parts or [empty], ignore_index=True)

        keys = ["notebook", *(name for name in names if name != "seed"), *_MEASUREMENT]
        groups = rows.astype({"value": float}).groupby(keys, dropna=False, sort=False)["value"]
        summary = rows.assign(
            mean=groups.transform("mean", skipna=False),
            std=groups.transform("std", skipna=False),
            runs=groups.transform("size"),
            standard_error=lambda each: each["std"] / each["runs"] ** 0.5,
        )
        summary = summary.drop_duplicates(keys)[[*keys, *_STATISTICS]]
        return {"results.csv": rows, "summary.csv": summary}

    def _describe(self, job: Job, status: str, error: str, files: list[str]) -> None:
        notebook, parameters = job.notebook, job.notebook.defaults | job.given
        parameters.pop("out", None)
        names = (job.key, notebook.name, notebook.path.name)
        record = Record(*names, job.given, parameters, notebook.code, status, error, job.inputs)
        _write_json(self.folder(job.key) / "job.json", asdict(record) | {"files": files})

    def _check_version(self) -> None:
        try:
            marker = json.loads((self.path / MARKER).read_bytes())
            newer = {_FORMAT: marker["version"]}[marker["format"]] > VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self.path / MARKER} is damaged, or another program's. If the folder is a sweep "
                f'of this release, write {{"format": "{_FORMAT}", "version": {VERSION}}} to it.'
            ) from error
        if newer:
            raise ValueError(f"{self.path} was written by a newer rgpr: upgrade rgpr.")


def _column(parameter: str) -> str:
    taken = parameter in (*results_file.COLUMNS, "job", *_STATISTICS)
    return f"parameter_{parameter}" if taken else parameter


def _inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _read(path: Path) -> Record | None:
    try:
        fields = json.loads(path.read_bytes()) | {"key": path.parent.name}
        whole = all((path.parent / name).is_file() for name in fields.pop("files"))
        record = Record(**fields | ({} if whole else {"status": "waiting"}))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None  # so the job is run again
    return record if _inside(record.file) else None


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1).encode())
