"""The RGPR paper's claims on far-away inputs: Tables 1 and 3 to 5, and Fig. 5."""

from __future__ import annotations

from functools import partial

import pandas as pd

from rgpr_lab.claims.findings import (
    CONSTRUCTION,
    DIRECTION,
    MET,
    NUMBERS,
    Finding,
    at_most,
    finding,
    numbers,
)
from rgpr_lab.claims.measured import Measured
from rgpr_lab.claims.verdicts import OURS, PAPER, Claim, datasets
from rgpr_lab.results import published

_IMAGES = datasets("mnist", architecture="lenet")
_IMAGES += datasets("cifar10", "svhn", "cifar100", architecture="resnet18")
_TABLES = datasets("boston", "concrete", "energy", "wine", csv="")
_BASES = ["LLL", "KFL", "SWAG", "SVDKL"]


def uniform(run: Measured) -> float:
    """1/C for the run's images."""
    return 0.01 if run.parameters["dataset"] == "cifar100" else 0.1


def _paper(table: str, run: Measured, metric: str, variant: str) -> pd.Series:
    rows = published(table, run.parameters["dataset"])
    rows = rows[(rows["metric"] == metric) & (rows["variant"] == variant)]
    return rows.set_index("method")["value"]


def _table_1(variant: str, tolerance: float, verdict: str, run: Measured) -> Finding:
    paper = _paper("Table 1", run, "MMC", variant)
    ours = run.by("method", "Table 1, Algorithm 1", "MMC", variant=variant, method=[*paper.index])
    holds = at_most((ours - paper).abs(), tolerance).all()
    return finding(verdict, holds, numbers("mean confidence", ours, published=paper))


def _table_3(run: Measured) -> Finding:
    paper = _paper("Table 3", run, "MMC", "alone") - _paper("Table 3", run, "MMC", "RGPR")
    alone, extended = (
        run.by("method", "Table 3, Algorithm 1", "MMC", variant=variant, method=_BASES)
        for variant in ("alone", "RGPR")
    )
    lost = alone - extended
    return finding(NUMBERS, (lost <= 0.02).all(), numbers("confidence lost", lost, published=paper))


def _figure_5(run: Measured) -> Finding:
    where = {"inputs": "Algorithm 1, 1,000 samples", "x": 1e5, "variant": ["alone", "RGPR"]}
    ours = run.by("variant", "Fig. 5", "MMC", **where)
    holds = ours["RGPR"] <= uniform(run) + 0.03 < ours["alone"]
    return finding(DIRECTION, holds, numbers("mean confidence", ours))


def _integrated(run: Measured) -> Finding:
    mmc, auroc = (
        run.by("method", "Table 1, integrated", metric, variant="RGPR")
        for metric in ("MMC", "AUROC")
    )
    holds = (mmc <= uniform(run) + 0.015).all() and (auroc >= 0.995).all()
    worst = numbers(f"lowest AUROC of the {len(auroc)}", auroc.min())
    return finding(MET, holds, numbers("mean confidence", mmc), worst)


def _regression(run: Measured, metric: str, variant: str, *methods: str) -> pd.Series:
    wanted = [*methods] or ["LLL", "KFL", "SWAG", "SVGP"]
    return run.by("method", "Tables 4 and 5", metric, variant=variant, method=wanted)


def _as_the_authors(run: Measured, metric: str, variant: str) -> pd.Series:
    """Error bars with the authors' settings. SVGP has no network, and so needs none."""
    own = run.by("method", "Table 4", metric, variant=variant, method=["LLL", "KFL", "SWAG"])
    return pd.concat([own, _regression(run, metric, variant, "SVGP")])


def _growth(run: Measured, metric: str) -> tuple[pd.Series, pd.DataFrame]:
    """By which factor RGPR multiplies each base's error bar, and that beside the paper's."""
    paper = _paper("Table 4", run, metric, "RGPR") / _paper("Table 4", run, metric, "alone")
    ours = _as_the_authors(run, metric, "RGPR") / _as_the_authors(run, metric, "alone")
    return ours, numbers("factor", ours, ",.3f", paper)


def _table_4_values(methods: list[str], run: Measured) -> Finding:
    holds, tables = True, []
    for metric, place in {"std in": "on the data", "std out": "far away"}.items():
        for variant in ("alone", "RGPR"):
            ours = _as_the_authors(run, metric, variant)[methods]
            paper = _paper("Table 4", run, metric, variant).reindex(methods)
            holds &= (ours / paper).between(1 / 1.5, 1.5).all()
            tables.append(numbers(f"{place}, {variant}", ours, ",.4g", paper))
    return finding(NUMBERS, holds, *tables)


def _table_4_in(run: Measured) -> Finding:
    ours, table = _growth(run, "std in")
    return finding(DIRECTION, (ours <= 1.05).all(), table)


def _table_4_out(run: Measured) -> Finding:
    ours, table = _growth(run, "std out")
    return finding(DIRECTION, (ours >= 1.25).all(), table)


def _table_4_svgp(run: Measured) -> Finding:
    paper = _paper("Table 4", run, "std out", "RGPR").get("SVGP")
    ours = _regression(run, "std out", "RGPR", "SVGP")["SVGP"]
    return finding(
        NUMBERS, abs(ours / paper - 1) <= 0.05, numbers("error bar", ours, ",.0f", paper)
    )


def _table_5(run: Measured) -> Finding:
    ours = {variant: _regression(run, "MSE", variant) for variant in ("alone", "RGPR")}
    tables = (
        numbers(f"squared error, {variant}", each, "#.3g", _paper("Table 5", run, "MSE", variant))
        for variant, each in ours.items()
    )
    return finding(CONSTRUCTION, (ours["alone"] == ours["RGPR"]).all(), *tables)


def _automatic(run: Measured) -> Finding:
    alone, auto = (_regression(run, "std in, with noise", v) for v in ("alone", "RGPR, auto"))
    return finding(MET, (auto <= 1.03 * alone).all(), numbers("factor", auto / alone, ".3f"))


_images, _tables = partial(Claim, cases=_IMAGES), partial(Claim, cases=_TABLES)
CLAIMS = [
    _images(
        PAPER,
        "Table 1, with RGPR",
        "far_away",
        "With RGPR, every base method is unsure of far-away noise, to the published degree.",
        "By Algorithm 1, each base's mean confidence is within 2 points of the paper's. It depends "
        "only on the number of samples, and we inferred those numbers from this very table.",
        partial(_table_1, "RGPR", 0.02, CONSTRUCTION),
    ),
    _images(
        PAPER,
        "Table 1, bases alone",
        "far_away",
        "Without RGPR, the base methods are as confident of far-away noise as published.",
        "Each base's mean confidence there is within 10 points of the paper's.",
        partial(_table_1, "alone", 0.1, NUMBERS),
    ),
    _images(
        PAPER,
        "Table 3",
        "far_away",
        "RGPR costs almost no confidence on ordinary test images.",
        "At σ² = 1, it lowers no base's mean confidence on the test set by more than 2 points.",
        _table_3,
    ),
    _images(
        PAPER,
        "Fig. 5",
        "far_away",
        "As test images are scaled up, confidence falls to 1/C with RGPR, and not without it.",
        "On test images × 100,000, LLL's mean confidence is within 3 points of 1/C with RGPR only.",
        _figure_5,
        cases=[_IMAGES[0], *datasets("cifar10", "svhn", "cifar100", architecture="resnet")],
    ),
    _images(
        OURS,
        "The integrated residual",
        "far_away",
        "With the added variance integrated, and not sampled, every base method reaches 1/C.",
        "On far-away noise at σ² = 1, every base's mean confidence is within 1.5 points of 1/C, "
        "and its AUROC at least 99.5 %.",
        _integrated,
    ),
    _tables(
        PAPER,
        "Table 4, on the data",
        "uci_regression",
        "RGPR hardly widens a regression's error bars on its test set.",
        "With the authors' settings, every base's error bar on the test set grows by at most 5 %.",
        _table_4_in,
    ),
    _tables(
        PAPER,
        "Table 4, far away",
        "uci_regression",
        "RGPR clearly widens the error bars far from the data.",
        "With the authors' settings, every base's far-away error bar grows by at least 25 %.",
        _table_4_out,
    ),
    *(
        _tables(
            PAPER,
            f"Table 4, the values of {name}",
            "uci_regression",
            f"The error bars of {name} have the published size, with and without RGPR.",
            "With the authors' settings, each is within a factor of 1.5 of the paper's.",
            partial(_table_4_values, methods),
        )
        for name, methods in {"Laplace": ["LLL", "KFL"], "SWAG": ["SWAG"]}.items()
    ),
    _tables(
        PAPER,
        "Table 4, SVGP",
        "uci_regression",
        "Where the far-away error bar comes from RGPR alone, it has the published size.",
        "With RGPR, SVGP's far-away error bar is within 5 % of the paper's.",
        _table_4_svgp,
    ),
    _tables(
        PAPER,
        "Table 5",
        "uci_regression",
        "RGPR changes no regression's prediction error.",
        "Each base's squared error is the same with RGPR. It only adds variance, so it must be.",
        _table_5,
    ),
    _tables(
        OURS,
        "Automatic variance in regression",
        "uci_regression",
        "The default σ² leaves the error bars on the data alone, in any units.",
        'With variance="auto", every base\'s error bar on the test set, with its noise, grows by '
        "at most 3 %.",
        _automatic,
    ),
]
