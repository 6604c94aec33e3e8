"""Keep finished runs as the recorded ones: `python -m rgpr.paper.keep runs/far_away.csv`."""

from __future__ import annotations

import argparse
from pathlib import Path

import pandas as pd

from rgpr.experiments import environment, results_file
from rgpr.paper import results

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


def main() -> None:
    """Keep every run in the given results files, which may be a sweep's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--partial", action="store_true", help="replace only what they measured")
    arguments = parser.parse_args()
    try:
        for file in arguments.files:
            for _, rows in results_file.read(file).groupby(["notebook", "parameters"], sort=False):
                print(keep(rows, partial=arguments.partial))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
