"""The RGPR paper's claims on far-away inputs: Tables 1 and 3 to 5, and Fig. 5."""

from __future__ import annotations

from functools import partial

import pandas as pd

from rgpr.paper.claims.verdicts import OURS, PAPER, Claim, Finding, Measured, datasets, listed
from rgpr.paper.results import published

_IMAGES = datasets("mnist", "cifar10", "svhn", "cifar100")
_TABLES = datasets("boston", "concrete", "energy", "wine", csv="")
_BASES = ["LLL", "KFL", "SWAG", "SVDKL"]


def _paper(table: str, run: Measured, metric: str, variant: str) -> pd.Series:
    rows = published(table, run.parameters["dataset"])
    rows = rows[(rows["metric"] == metric) & (rows["variant"] == variant)]
    return rows.set_index("method")["value"]


def _uniform(run: Measured) -> float:
    return 0.01 if run.parameters["dataset"] == "cifar100" else 0.1


def _table_1(variant: str, tolerance: float, run: Measured) -> Finding:
    paper = _paper("Table 1", run, "MMC", variant)
    ours = run.by("method", "Table 1, Algorithm 1", "MMC", variant=variant, method=[*paper.index])
    holds = ((ours - paper).abs() <= tolerance).all()
    return Finding(f"MMC: {listed(paper)}", f"MMC: {listed(ours[paper.index])}", holds)


def _table_3(run: Measured) -> Finding:
    paper = _paper("Table 3", run, "MMC", "alone") - _paper("Table 3", run, "MMC", "RGPR")
    alone, extended = (
        run.by("method", "Table 3, Algorithm 1", "MMC", variant=variant, method=_BASES)
        for variant in ("alone", "RGPR")
    )
    losses = [f"loses at most {100 * each.max():.1f} points" for each in (paper, alone - extended)]
    return Finding(losses[0], losses[1], (alone - extended <= 0.02).all())


def _figure_5(run: Measured) -> Finding:
    where = {"inputs": "Algorithm 1, 1,000 samples", "x": 1e5, "variant": ["alone", "RGPR"]}
    ours = run.by("variant", "Fig. 5", "MMC", **where)
    holds = ours["RGPR"] <= _uniform(run) + 0.03 < ours["alone"]
    return Finding("falls to 1/C with RGPR only", f"MMC: {listed(ours)}", holds)


def _integrated(run: Measured) -> Finding:
    mmc, auroc = (
        run.by("method", "Table 1, integrated", metric, variant="RGPR")
        for metric in ("MMC", "AUROC")
    )
    worst = listed({"MMC": mmc.max(), "AUROC": auroc.min()})
    holds = mmc.max() <= _uniform(run) + 0.015 and auroc.min() >= 0.995
    return Finding("", f"the worst of {len(mmc)} bases: {worst}", holds)


def _regression(run: Measured, metric: str, variant: str) -> pd.Series:
    methods = ["LLL", "KFL", "SWAG", "SVGP"]
    return run.by("method", "Tables 4 and 5", metric, variant=variant, method=methods)


def _growth(run: Measured, metric: str, variant: str = "RGPR") -> tuple[pd.Series, pd.Series]:
    """By which factor RGPR multiplies each base's error bar: in the paper, and here."""
    paper = _paper("Table 4", run, metric, "RGPR") / _paper("Table 4", run, metric, "alone")
    return paper, _regression(run, metric, variant) / _regression(run, metric, "alone")


def _table_4_in(run: Measured) -> Finding:
    paper, ours = _growth(run, "std in")
    return Finding(
        f"at most × {paper.max():.3f}", f"at most × {ours.max():.3f}", ours.max() <= 1.05
    )


def _table_4_out(run: Measured) -> Finding:
    paper, ours = _growth(run, "std out")
    return Finding(
        f"at least × {paper.min():.2f}", f"at least × {ours.min():.2f}", ours.min() >= 1.25
    )


def _table_4_svgp(run: Measured) -> Finding:
    paper = _paper("Table 4", run, "std out", "RGPR")["SVGP"]
    ours = _regression(run, "std out", "RGPR")["SVGP"]
    return Finding(f"{paper:,.0f}", f"{ours:,.0f}", abs(ours / paper - 1) <= 0.05)


def _table_5(run: Measured) -> Finding:
    alone, extended = (_regression(run, "MSE", variant) for variant in ("alone", "RGPR"))
    paper = listed(_paper("Table 5", run, "MSE", "RGPR"), "#.3g")
    return Finding(paper, f"MSE: {listed(extended, '#.3g')}", (alone == extended).all())


def _automatic(run: Measured) -> Finding:
    ours = _growth(run, "std in", "RGPR, auto")[1].max()
    return Finding("", f"at most × {ours:.3f}", ours <= 1.03)


_images = partial(Claim, notebook="far_away", cases=_IMAGES)
_tables = partial(Claim, notebook="uci_regression", cases=_TABLES)
CLAIMS = [
    _images(
        PAPER,
        "Table 1, with RGPR",
        rule="By Algorithm 1, each base's MMC on far-away noise is within 2 points of the paper's.",
        judge=partial(_table_1, "RGPR", 0.02),
    ),
    _images(
        PAPER,
        "Table 1, bases alone",
        rule="Without RGPR, each base's MMC there is within 10 points of the paper's.",
        judge=partial(_table_1, "alone", 0.1),
    ),
    _images(
        PAPER,
        "Table 3",
        rule="At σ² = 1, RGPR lowers no base's MMC on the test set by more than 2 points.",
        judge=_table_3,
    ),
    _images(
        PAPER,
        "Fig. 5",
        rule="On test images × 100,000, LLL's MMC is within 3 points of 1/C with RGPR, and not "
        "without it.",
        judge=_figure_5,
    ),
    _images(
        OURS,
        "The integrated residual",
        rule="On far-away noise at σ² = 1, every base's MMC is within 1.5 points of 1/C, and its "
        "AUROC at least 99.5 %.",
        judge=_integrated,
    ),
    _tables(
        PAPER,
        "Table 4, In",
        rule="At σ² = 0.001, every base's error bar on the test set grows by at most 5 %.",
        judge=_table_4_in,
    ),
    _tables(
        PAPER,
        "Table 4, Out",
        rule="Every base's error bar on far-away inputs grows by at least 25 %.",
        judge=_table_4_out,
    ),
    _tables(
        PAPER,
        "Table 4, SVGP",
        rule="With RGPR, SVGP's far-away error bar is within 5 % of the paper's.",
        judge=_table_4_svgp,
    ),
    _tables(PAPER, "Table 5", rule="RGPR changes no base's error.", judge=_table_5),
    _tables(
        OURS,
        "Automatic variance in regression",
        rule='With variance="auto", every base\'s error bar on the test set grows by at most 3 %.',
        judge=_automatic,
    ),
]
