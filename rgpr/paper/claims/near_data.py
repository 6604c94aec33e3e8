"""The RGPR paper's claims on tuning: Fig. 4, and Tables 2 and 6 to 10."""

from __future__ import annotations

from functools import partial

import pandas as pd

from rgpr.paper.claims.verdicts import OURS, PAPER, Claim, Finding, Measured, datasets, listed
from rgpr.paper.data.outliers import paper_table
from rgpr.paper.results import published

_MODELS = {  # name: (method, variant)
    "BNO": ("BNO", "alone"),
    "LLL": ("LLL", "alone"),
    "RGPR": ("LLL", "RGPR, tuned"),
    "guarded": ("LLL", "RGPR, guarded"),
    "whitened": ("LLL", "RGPR, whitened and guarded"),
    "ensemble": ("Ensemble", "alone"),
    "kNN": ("kNN", "alone"),
}
_MNIST = datasets("mnist", architecture="lenet")
_CIFAR = datasets("cifar10", architecture="resnet18")
_OTHERS = datasets("svhn", "cifar100", architecture="resnet18")
_DENSE = datasets("cifar10", "svhn", "cifar100", architecture="densenet121")


def _ours(run: Measured, experiment: str, metric: str, *models: str) -> pd.DataFrame:
    """A metric, with a row for each set of inputs and a column for each model."""
    where = {name: dict(zip(("method", "variant"), _MODELS[name], strict=True)) for name in models}
    return pd.DataFrame(
        {name: run.by("inputs", experiment, metric, **where[name]) for name in where}
    )


def _paper(run: Measured, table: str, metric: str, *models: str) -> pd.DataFrame:
    rows = published(table, run.parameters["dataset"])
    wide = rows[rows["metric"] == metric].pivot(index="inputs", columns=["method", "variant"])
    return pd.DataFrame({name: wide["value"][_MODELS[name]] for name in models})


def _aurocs(run: Measured, table: str, *models: str) -> tuple[pd.Series, pd.Series]:
    """Mean AUROCs, the paper's and ours, over the outlier sets that both have."""
    paper, ours = _paper(run, table, "AUROC", *models), _ours(run, "detection", "AUROC", *models)
    shared = paper.index.intersection(ours.index)
    return paper.loc[shared].mean(), ours.loc[shared].mean()


def _table(run: Measured) -> str:
    return paper_table(run.parameters["dataset"], run.parameters["architecture"])


def _both(paper: pd.Series, ours: pd.Series, holds: bool | None, what: str = "AUROC") -> Finding:
    return Finding(f"{what}: {listed(paper)}", f"{what}: {listed(ours)}", holds)


def _figure_4(run: Measured) -> Finding:
    nll, ece = (_ours(run, "Fig. 4", m, "RGPR", "LLL", "BNO").iloc[0] for m in ("NLL", "ECE"))
    holds = nll.is_monotonic_increasing and ece.is_monotonic_increasing
    return Finding("RGPR, LLL, BNO", f"NLL: {listed(nll, '.2f')}; ECE: {listed(ece)}", holds)


def _tuning_helps(run: Measured) -> Finding:
    paper, ours = _aurocs(run, _table(run), "LLL", "RGPR")
    mmc = _ours(run, "detection", "MMC", "LLL", "RGPR")
    same_way = (paper["RGPR"] > paper["LLL"]) == (ours["RGPR"] > ours["LLL"])
    return _both(paper, ours, same_way and (mmc["RGPR"] < mmc["LLL"]).all())


def _against_bno(run: Measured) -> Finding:
    paper, ours = _aurocs(run, _table(run), "BNO", "LLL")
    return _both(paper, ours, ours["LLL"] > ours["BNO"])


def _lsun(run: Measured) -> Finding:
    run.value("detection", "AUROC", inputs="LSUN")
    paper = _paper(run, _table(run), "AUROC", "LLL", "RGPR").loc["LSUN"]
    ours = _ours(run, "detection", "AUROC", "LLL", "RGPR").loc["LSUN"]
    return _both(paper, ours, ours["RGPR"] > ours["LLL"])


def _table_8(run: Measured) -> Finding:
    models = ("BNO", "LLL", "RGPR")
    paper, ours = _paper(run, "Table 8", "ECE", *models), _ours(run, "test", "ECE", *models)
    return _both(paper.iloc[0], ours.iloc[0], None, "ECE")


def _table_9(run: Measured) -> Finding:
    table = "Table 9, DenseNet" if run.parameters["architecture"] == "densenet121" else "Table 9"
    both = _paper(run, table, "σ²", "RGPR"), _ours(run, "tuning", "σ²", "RGPR")
    largest = (each["RGPR"].sort_values().tail(1) for each in both)
    paper, ours = (f"largest σ²: {each.item():.4g} ({each.index.item()})" for each in largest)
    return Finding(paper, ours, None)


def _table_10(run: Measured) -> Finding:
    paper, ours = _aurocs(run, "Table 10", "ensemble", "RGPR")
    return _both(paper, ours, ours["RGPR"] >= ours["ensemble"] - 0.01)


def _whitened_does_no_harm(run: Measured) -> Finding:
    auroc = _ours(run, "detection", "AUROC", "LLL", "whitened")
    nll = _ours(run, "test", "NLL", "LLL", "whitened").iloc[0]
    gain = 100 * (auroc["whitened"] - auroc["LLL"])
    ours = f"AUROC in points: {listed(gain, '+.2f')}; NLL: {listed(nll, '.3f')}"
    return Finding("", ours, (gain >= 0).all() and nll["whitened"] <= nll["LLL"] + 0.02)


def _whitened_leads(run: Measured) -> Finding:
    ours = _ours(run, "detection", "AUROC", "RGPR", "guarded", "kNN", "whitened").mean()
    holds = ours["whitened"] > max(ours["RGPR"], ours["guarded"], ours["kNN"] - 0.005)
    return Finding("", f"AUROC: {listed(ours)}", holds)


_claim = partial(Claim, notebook="ood_detection")
_HELPS = (
    "Tuned RGPR lowers LLL's MMC on every outlier set, and moves the mean AUROC the way that it "
    "moves in the paper, over the sets that both have."
)
CLAIMS = [
    Claim(
        PAPER,
        "Fig. 4",
        "rotated_mnist",
        "Averaged over the angles, tuned RGPR has the lowest NLL and ECE, then LLL, then BNO.",
        _figure_4,
    ),
    _claim(PAPER, "Table 2", rule=_HELPS, judge=_tuning_helps, cases=_CIFAR),
    _claim(
        PAPER,
        "Table 2, BNO",
        rule="LLL has a higher mean AUROC than BNO.",
        judge=_against_bno,
        cases=_CIFAR,
    ),
    _claim(PAPER, "Table 6", rule=_HELPS, judge=_tuning_helps, cases=_MNIST + _OTHERS),
    _claim(PAPER, "Table 7", rule=_HELPS, judge=_tuning_helps, cases=_DENSE),
    _claim(
        PAPER,
        "Tables 2, 6 and 7, LSUN",
        rule="Tuned RGPR raises LLL's AUROC on LSUN, if the data folder has a copy.",
        judge=_lsun,
        cases=_CIFAR + _OTHERS + _DENSE,
    ),
    _claim(
        PAPER,
        "Table 8",
        rule="None: an ECE of 20.8 % at the MMC of Table 7 would need over 18 % error, so the "
        "paper's ECE cannot be the one that we compute.",
        judge=_table_8,
        cases=_DENSE,
    ),
    _claim(
        PAPER,
        "Table 9",
        rule="None: σ² depends on how activations are scaled, which the paper does not say.",
        judge=_table_9,
        cases=_MNIST + _CIFAR + _OTHERS + _DENSE,
    ),
    _claim(
        PAPER,
        "Table 10",
        rule="Tuned RGPR's mean AUROC is at most 1 point below that of a deep ensemble.",
        judge=_table_10,
        cases=_MNIST + _CIFAR + _OTHERS,
    ),
    _claim(
        OURS,
        "Whitened taps do no harm",
        rule="Their AUROC is no lower than LLL's on any outlier set, and their test NLL at most "
        "0.02 higher.",
        judge=_whitened_does_no_harm,
        cases=_MNIST + _CIFAR + _OTHERS + _DENSE,
    ),
    _claim(
        OURS,
        "Whitened taps lead",
        rule="Their mean AUROC is above that of standardized taps, with or without the guard, and "
        "at most 0.5 points below that of k-nearest neighbours.",
        judge=_whitened_leads,
        cases=_CIFAR,
    ),
]
