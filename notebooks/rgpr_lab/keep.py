"""Keep finished runs as the recorded ones: `rgpr keep runs/far_away.csv`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from rgpr_lab import results
from rgpr_lab.experiments import environment, results_file

# Runs that agree in these share a file.
_SETTING = ("dataset", "architecture", "task", "part", "training")
_OWN = ("own_network", "outliers", "csv", "folder", "weights")


def _setting(rows: pd.DataFrame) -> list[str]:
    values = results.parameters(rows)
    if rows["notebook"].iloc[0] == "ood_detection":
        values.setdefault("part", "paper")
    return [str(values[name]) for name in _SETTING if values.get(name, "auto") != "auto"]


def _measurements(rows: pd.DataFrame) -> pd.Series:
    return rows[["experiment", "method", "variant", "inputs", "x", "metric"]].apply(
        lambda row: repr(row.tolist()), axis=1
    )


def keep(rows: pd.DataFrame, *, partial: bool = False) -> Path:
    """Add one run to the file of its setting, in place of an earlier run with the same seed.

    A `partial` run, such as one of a single method, replaces only what it has measured.
    """
    notebook, values = rows["notebook"].iloc[0], results.parameters(rows)
    if values["profile"] != "cpu":
        raise ValueError(f"This is a {values['profile']} run. Recorded runs need -p profile cpu.")
    if own := [name for name in _OWN if values.get(name)]:
        raise ValueError(f"Nobody else could repeat this run. Run it again without {own[0]}.")
    path = environment.NOTEBOOKS / "results" / f"{'-'.join([notebook, *_setting(rows)])}.csv"
    for earlier in results.recorded_files(notebook):
        if _setting(kept := results_file.read(earlier)) == _setting(rows):
            outdated = results.seeds(kept) == values["seed"]
            if partial:
                outdated &= _measurements(kept).isin(_measurements(rows))
            path, rows = earlier, pd.concat([kept[~outdated], rows])
            break
    rows = rows.reset_index(drop=True)
    results_file.write_compact(path, rows.loc[results.seeds(rows).sort_values(kind="stable").index])
    return path


def keep_all(file: Path, *, partial: bool) -> Iterator[Path]:
    """Keep every run in a results file, which may be a sweep's."""
    for _, rows in results_file.read(file).groupby(["notebook", "parameters"], sort=False):
        yield keep(rows, partial=partial)
