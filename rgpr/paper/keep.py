"""Keep finished runs as the recorded ones: `python -m rgpr.paper.keep runs/far_away.csv`."""

from __future__ import annotations

import argparse
import json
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


def _seeds(rows: pd.DataFrame) -> pd.Series:
    return rows["parameters"].map(lambda text: json.loads(text)["seed"])


def keep(rows: pd.DataFrame) -> Path:
    """Add one run to the file of its setting, in place of an earlier run with the same seed."""
    notebook, values = rows["notebook"].iloc[0], results.parameters(rows)
    if values["profile"] != "cpu":
        raise ValueError(f"This is a {values['profile']} run. Recorded runs need -p profile cpu.")
    if own := [name for name in _OWN if values.get(name)]:
        raise ValueError(f"Nobody else could repeat this run. Run it again without {own[0]}.")
    path = environment.NOTEBOOKS / "results" / f"{'-'.join([notebook, *_setting(rows)])}.csv"
    for earlier in results.recorded_files(notebook):
        if _setting(kept := results_file.read(earlier)) == _setting(rows):
            path, rows = earlier, pd.concat([kept[_seeds(kept) != values["seed"]], rows])
            break
    rows = rows.reset_index(drop=True)
    results_file.write_compact(path, rows.loc[_seeds(rows).sort_values(kind="stable").index])
    return path


def main() -> None:
    """Keep every run in the given results files, which may be a sweep's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    try:
        for file in parser.parse_args().files:
            for _, rows in results_file.read(file).groupby(["notebook", "parameters"], sort=False):
                print(keep(rows))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
