"""Faults that tables really get, and the usual tools that look for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from scipy import stats
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from torch import Tensor

from rgpr_lab.data.mixed_tables import Table

Detector = Callable[[Tensor], Tensor]  # It gives higher numbers to stranger rows.


def wrong_rows(table: Table, random: torch.Generator) -> dict[str, Tensor]:
    """The test rows, with each kind of fault in every row."""
    x, _ = table.splits.test
    amounts = torch.tensor(table.amounts)
    chosen = amounts[torch.randint(len(amounts), [len(x)], generator=random)]
    far = 6 * torch.randn(len(x), 1, generator=random).sign()
    return {
        "one cell 6 deviations off": x.scatter(1, chosen[:, None], far),
        "all values doubled": 2 * x,
        "cells from other rows": x.gather(0, torch.randint(len(x), x.shape, generator=random)),
    }


def batches(table: Table, size: int, random: torch.Generator) -> Iterator[tuple[str, Tensor]]:
    """One batch of test rows with each kind of drift, and one without any."""
    x, y = table.splits.test
    order = torch.randperm(len(x), generator=random)
    x, y, amounts = x[order], y[order], torch.tensor(table.amounts)
    clean, is_amount = x[:size], torch.zeros(x.shape[1]).index_fill(0, amounts, 1)
    yield "no drift", clean
    stuck = amounts[torch.randint(len(amounts), [1], generator=random)]
    yield "a column sticks at its mean", clean.index_fill(1, stuck, 0)
    yield "amounts shrink by half", clean * (1 - is_amount / 2)
    rare = round(size * (y.double().mean().item() + 0.3))
    yield "the rarer class gains 30 points", torch.cat([x[y == 1][:rare], x[y == 0][: size - rare]])
    yield "five absurd rows", torch.cat([clean[:5] * (1 + 99 * is_amount), clean[5:]])


def row_detectors(table: Table, seed: int) -> dict[str, list[Detector]]:
    """Each rival with several settings. It is fitted on the training and the validation rows."""
    rows = _known(table).numpy()
    rivals = {
        "isolation forest": [
            IsolationForest(max_samples=share, random_state=seed) for share in ("auto", 1.0)
        ],
        "local outlier factor": [LocalOutlierFactor(k, novelty=True) for k in (5, 20, 50)],
    }
    return {
        name: [partial(_strangeness, each.fit(rows)) for each in settings]
        for name, settings in rivals.items()
    }


def column_tests(table: Table, batch: Tensor) -> float:
    """The p-value of a test for each column, with Bonferroni's correction.

    An amount gets the Kolmogorov–Smirnov test, and any other column the chi-square test.
    """
    known, p_values = _known(table), []
    is_new = [False] * len(known) + [True] * len(batch)
    for number, (old, new) in enumerate(zip(known.T, batch.T, strict=True)):
        if number in table.amounts:
            p_values.append(stats.ks_2samp(old, new, method="asymp").pvalue)
        else:
            counts = stats.contingency.crosstab(is_new, torch.cat([old, new]).numpy()).count
            p_values.append(stats.chi2_contingency(counts).pvalue)
    return min(1.0, float(min(p_values)) * len(p_values))


def _known(table: Table) -> Tensor:
    return torch.cat([table.splits.train[0], table.splits.validation[0]])


def _strangeness(rival: IsolationForest | LocalOutlierFactor, rows: Tensor) -> Tensor:
    return -torch.from_numpy(rival.score_samples(rows.numpy()))
