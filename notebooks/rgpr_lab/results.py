"""A notebook's measurements: those of this run, the recorded ones, and the papers' own."""

from __future__ import annotations

import json
import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import rgpr
from rgpr_lab import profiles
from rgpr_lab.experiments import devices, environment, own_files
from rgpr_lab.experiments.checks import count
from rgpr_lab.experiments.parameters import require_unchanged
from rgpr_lab.experiments.results_file import COLUMNS, PLAIN, read, write

RECORDED = "Recorded cpu run"
LABELS = {"MMC": "mean confidence", "ERR": "error", "MNLL": "NLL"}  # for the papers' own names
SHARES = (  # in %
    *("accuracy", "MMC", "AUROC", "FPR@95", "ECE", "ERR"),
    *("coverage", "rejected", "alarms", "standard error"),
)
_OF_A_RUN = ("value", "parameters", "versions", "device", "time")
PUBLISHED = Path(__file__).with_name("published.csv")


def is_share(metric: str) -> bool:
    """Whether a metric is shown in %. Its name may go on with a level, as in "coverage at 90%"."""
    return metric.partition(" at ")[0] in SHARES


class Run:
    """One execution of a notebook: its profile, its device and its measurements."""

    def __init__(
        self, notebook: str, out: str, *, profile: str, device: str, seed: int, **parameters: object
    ) -> None:
        self.profile = profiles.named(profile, str(parameters.get("training", "auto")))
        self.device, self.seed = devices.choose_device(device), count("seed", seed, minimum=0)
        self.path = Path(out).expanduser() / f"{notebook}.csv"
        texts = [value for value in parameters.values() if isinstance(value, str | Path)]
        files = own_files.of_run(notebook, parameters, self.path.parent)
        own_files.require_replaceable(files, texts)
        own_files.supersede(notebook, files, self.path.parent)
        self.path.parent.mkdir(parents=True, exist_ok=True)  # fails now, not after hours
        parameters = {"profile": profile, "seed": seed, "device": device, **parameters}
        versions = {"rgpr": rgpr.__version__, "python": platform.python_version()}
        versions |= {name: metadata.version(name) for name in ("torch", "numpy", "gpytorch")}
        self._rows: dict[tuple[str, ...], dict[str, object]] = {}
        self._context: dict[str, object] = {
            "format_version": PLAIN,
            "notebook": notebook,
            "parameters": json.dumps(parameters, ensure_ascii=False, default=str),
            "versions": " ".join(f"{name}={version}" for name, version in versions.items()),
            "device": _describe(self.device),
        }
        self.using("none", "none")

    def using(self, data: str, network: str, fingerprint: str = "") -> None:
        """Name what the next measurements are really made on."""
        self._context |= {"data": data, "network": network, "data_fingerprint": fingerprint}

    def record(
        self,
        experiment: str,
        method: str,
        variant: str = "",
        *,
        inputs: str = "",
        x: float = float("nan"),
        **metrics: float | torch.Tensor,
    ) -> None:
        """Add one row per metric, and rewrite the file, so that a later failure loses nothing.

        A measurement that was made before is replaced, so a cell can be run again.
        """
        require_unchanged(str(self._context["notebook"]))
        row = {"experiment": experiment, "method": method, "variant": variant, "inputs": inputs}
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        for metric, value in metrics.items():
            measured = {"x": float(x), "metric": metric, "value": float(value), "time": time}
            self._rows[*row.values(), repr(float(x)), metric] = self._context | row | measured
        write(self.path, self.results[list(COLUMNS)])

    @property
    def results(self) -> pd.DataFrame:
        """The measurements so far, with their `origin`."""
        rows = pd.DataFrame(list(self._rows.values()), columns=list(COLUMNS))
        return rows.assign(origin=self.origin)

    @property
    def about(self) -> pd.DataFrame:
        """One row that says what is in use, for a figure that has no measurements."""
        return pd.DataFrame([self._context]).assign(origin=self.origin)

    @property
    def origin(self) -> str:
        """What tells this run's tables and figures from the recorded ones."""
        return f"This {self.profile.name} run"


def recorded_files(notebook: str) -> list[Path]:
    """The committed cpu-profile runs of a notebook: the files NAME.csv and NAME-*.csv."""
    folder = environment.NOTEBOOKS / "results"
    return [*folder.glob(f"{notebook}.csv"), *sorted(folder.glob(f"{notebook}-*.csv"))]


def recorded(notebook: str) -> list[pd.DataFrame]:
    """The rows of each, with their `origin`. One file has all the seeds of a setting."""
    return [read(path).assign(origin=RECORDED) for path in recorded_files(notebook)]


def parameters(rows: pd.DataFrame) -> dict[str, Any]:
    """Those of the first row, with what the notebook did before it had all of today's."""
    values: dict[str, Any] = json.loads(rows["parameters"].iloc[0])
    if rows["notebook"].iloc[0] == "far_away" and "dataset" in values:
        values.setdefault("architecture", "lenet" if values["dataset"] == "mnist" else "resnet18")
    return values


def seeds(rows: pd.DataFrame) -> pd.Series:
    """The seed of each row."""
    known = {text: json.loads(text).get("seed", 0) for text in set(rows["parameters"])}
    return rows["parameters"].map(known)


def means(rows: pd.DataFrame, *over: str) -> pd.DataFrame:
    """Each run's mean over those columns, such as `x`, with all that says where it came from."""
    varying = ("value", "time", "data_fingerprint", *over)  # each split has its own fingerprint
    keys = [name for name in rows if name not in varying]
    return rows.groupby(keys, sort=False, dropna=False, as_index=False)["value"].mean(skipna=False)


def over_seeds(rows: pd.DataFrame) -> pd.DataFrame:
    """One row per measurement: the mean over its seeds, and if they are several, its `error`."""
    if "parameters" not in rows or rows["parameters"].nunique() < 2:
        return rows
    keys = [name for name in rows if name not in _OF_A_RUN]
    values = rows.groupby(keys, sort=False, dropna=False)["value"]
    return pd.DataFrame({"value": values.mean(skipna=False), "error": values.sem()}).reset_index()


def source(rows: pd.DataFrame) -> str:
    """The run, data and networks behind some results."""
    what = "; ".join(dict.fromkeys([*rows["data"], *rows["network"]]))
    return f"{', '.join(dict.fromkeys(rows['origin']))}: {what}" if "origin" in rows else what


def published(table: str, dataset: str) -> pd.DataFrame:
    """The papers' numbers for one data set, with percentages as fractions."""
    frame = pd.read_csv(PUBLISHED, keep_default_na=False)
    return frame[(frame["table"] == table) & (frame["dataset"] == dataset)]


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return f"cpu ({name}; threads: {torch.get_num_threads()})"
    return device.type
