"""A run's measurements as a rule reads them, noting which rows it has used."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from rgpr_lab.results import parameters, seeds, source


class MissingError(LookupError):
    """A rule needs a measurement that the run does not have."""


class Measured:
    """The rows of one setting of a notebook. Values are averaged over whatever is not asked for."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.rows, self.parameters = rows, parameters(rows)
        self._used = pd.Series(False, rows.index)

    @property
    def seeds(self) -> list[Measured]:
        """The same for each seed alone."""
        return [Measured(rows) for _, rows in self.rows.groupby(seeds(self.rows), sort=False)]

    @property
    def seed_counts(self) -> tuple[int, int]:
        """The fewest and the most seeds of a method, among the values that have been asked for."""
        counts = seeds(self.rows)[self._used].groupby(self.rows["method"]).nunique()
        return int(counts.min()), int(counts.max())

    @property
    def scale(self) -> str:
        """The run, data and networks behind the values that have been asked for."""
        rows = self.rows[self._used]
        return source(rows.assign(origin=rows.get("origin", f"{self.parameters['profile']} run")))

    def by(self, keys: str | list[str], experiment: str, metric: str, **where: Any) -> pd.Series:
        """A metric for each value of `keys`. A list in `where` asks for all that it holds."""
        chosen = self._chosen(experiment, metric, where)
        self._used |= chosen
        return self.rows[chosen].groupby(keys, sort=False)["value"].mean(skipna=False)

    def value(self, experiment: str, metric: str, **where: Any) -> float:
        """One number."""
        return float(self.by("metric", experiment, metric, **where).iloc[0])

    def last(self, column: str, experiment: str, metric: str) -> Any:
        """The largest value of another column, such as `x`. This uses no measurement."""
        return self.rows[column][self._chosen(experiment, metric, {})].max()

    def sampling_error(self, experiment: str, share: float) -> float:
        """Two standard errors of a share of that experiment's test images."""
        images = int(self.last("inputs", experiment, "ERR").split()[0].replace(",", ""))
        return 2 * math.sqrt(share * (1 - share) / images)

    def _chosen(self, experiment: str, metric: str, where: dict[str, Any]) -> pd.Series:
        chosen = (self.rows["experiment"] == experiment) & (self.rows["metric"] == metric)
        for column, wanted in where.items():
            values = wanted if isinstance(wanted, list) else [wanted]
            chosen &= self.rows[column].isin(values)
            if set(values) - set(self.rows[column][chosen]):
                raise MissingError(column, wanted)
        if not chosen.any():
            raise MissingError(experiment, metric)
        return chosen
