"""The folder of a sweep, whose format is described in docs/formats.md."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

import rgpr
from rgpr_lab.experiments import own_files, results_file
from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.runner.sweeps.grid import MARKER, Job

VERSION = 3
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
    release: str | None = None  # the version of rgpr that ran it; unknown before version 3
    rows: int = 1  # that its results file must have at least, if it wrote one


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
        with own_files.locked(self.path / ".lock", "sweep"):
            _write_json(self.path / MARKER, {"format": _FORMAT, "version": VERSION})
            # A table that the jobs would not give again has been edited, or has outlived a job.
            tables = {self.path / name: table for name, table in self.tables().items()}
            differing = (path for path in tables if not results_file.holds(path, tables[path]))
            own_files.set_aside(differing, self.path, "tables")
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

    def supersede(self, key: str) -> None:
        """Take a job out of the tables, and keep whatever it has made under `superseded`."""
        folder = self.folder(key)
        files = list(folder.glob("*"))
        if any(path.name != "job.json" for path in files):
            own_files.set_aside(files, self.path, key)
            folder.rmdir()

    def expect(self, job: Job) -> None:
        """Note a job that is about to start."""
        self.supersede(job.key)
        self._describe(job, "waiting", "", [])

    def keep(self, job: Job, files: Mapping[str, bytes], error: str) -> None:
        """Store what a job made. Its job.json comes last, so a job is either whole or waiting."""
        folder = self.folder(job.key)
        files = {name: files[name] for name in files if _inside(name) and name != "job.json"}
        for name, content in files.items():
            write_atomically(folder / name, content)
        rows = _measurements(folder, job.notebook.name, files)
        if rows == 0 and not error:
            error = f"it left no measurement in its results file, {job.notebook.name}.csv."
        self._describe(job, "failed" if error else "finished", error, [*files], rows or 0)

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

    def _describe(self, job: Job, status: str, error: str, files: list[str], rows: int = 0) -> None:
        notebook, parameters = job.notebook, job.notebook.defaults | job.given
        parameters.pop("out", None)
        names = (job.key, notebook.name, notebook.path.name)
        more = (job.inputs, rgpr.__version__, rows)
        record = Record(*names, job.given, parameters, notebook.code, status, error, *more)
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


def _measurements(folder: Path, notebook: str, files: Iterable[str]) -> int | None:
    """How many rows a job's results file has now; None if the job wrote no such file."""
    name = f"{notebook}.csv"
    return results_file.count(folder / name) if name in files else None


def _read(path: Path) -> Record | None:
    try:
        fields = json.loads(path.read_bytes()) | {"key": path.parent.name}
        files, folder = fields.pop("files"), path.parent
        record = Record(**fields)
        whole = all((folder / name).is_file() for name in files)
        rows = _measurements(folder, record.notebook, files) if whole else None
        if not whole or (rows is not None and rows < record.rows):
            record = replace(record, status="waiting")
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None  # so the job is run again
    return record if _inside(record.file) else None


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1).encode())
