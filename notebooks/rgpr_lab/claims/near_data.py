"""The RGPR paper's claims on tuning: Fig. 4, and Tables 2 and 6 to 10."""

from __future__ import annotations

from functools import partial

import pandas as pd

from rgpr_lab.claims.findings import (
    AUROC_NOISE,
    DIRECTION,
    INCONCLUSIVE,
    MET,
    NOT_COMPARABLE,
    NUMBERS,
    Finding,
    at_most,
    directed,
    finding,
    numbers,
    text,
)
from rgpr_lab.claims.measured import Measured
from rgpr_lab.claims.verdicts import NETWORKS, OURS, PAPER, Case, Claim, datasets
from rgpr_lab.data.outliers import paper_table
from rgpr_lab.results import published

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
_BEST_CIFAR = datasets("cifar10", architecture="resnet")
_DENSE = datasets("cifar10", "svhn", "cifar100", architecture="densenet")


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
    """Mean AUROCs, ours and the paper's, over the outlier sets that both have."""
    paper, ours = _paper(run, table, "AUROC", *models), _ours(run, "detection", "AUROC", *models)
    shared = paper.index.intersection(ours.index)
    return ours.loc[shared].mean(skipna=False), paper.loc[shared].mean()


def _table(run: Measured) -> str:
    return paper_table(run.parameters["dataset"], run.parameters["architecture"])


def _figure_4(run: Measured) -> Finding:
    def means(run: Measured, metric: str) -> pd.Series:
        return _ours(run, "Fig. 4", metric, "RGPR", "LLL", "BNO").iloc[0]

    pairs = [("RGPR", "LLL"), ("LLL", "BNO")]
    names = {f"{m}, {b} − {a}": (m, a, b) for m in ("NLL", "ECE") for a, b in pairs}

    def gains(run: Measured) -> dict[str, float]:
        return {name: means(run, m)[b] - means(run, m)[a] for name, (m, a, b) in names.items()}

    nll, ece = means(run, "NLL"), means(run, "ECE")
    least = {name: 0.05 * nll[a] if m == "NLL" else 0.01 for name, (m, a, _) in names.items()}
    patterns = {name: ".2f" if m == "NLL" else ".1%" for name, (m, _, _) in names.items()}
    tables = numbers("NLL", nll, ".2f"), numbers("ECE", ece)
    return directed(run, gains, least, *tables, pattern=patterns)


def _as_in_the_paper(first: str, second: str, run: Measured) -> Finding:
    """Whether the mean AUROC moves from `first` to `second` the way that it does in the paper."""
    ours, paper = _aurocs(run, _table(run), first, second)
    better, worse = paper.sort_values(ascending=False).index
    name, lead = f"lead of {better} over {worse}", paper[better] - paper[worse]

    def gain(run: Measured) -> dict[str, float]:
        means = _aurocs(run, _table(run), first, second)[0]
        return {name: means[better] - means[worse]}

    means = numbers("mean AUROC", ours, ".2%", paper)
    verdict, table = directed(run, gain, AUROC_NOISE, means, pattern=".2%")
    table.loc[name, "published"] = text(lead, "+.2%")
    return Finding(
        INCONCLUSIVE if at_most(lead, AUROC_NOISE) and ours.notna().all() else verdict, table
    )


def _values(run: Measured) -> Finding:
    ours, paper = _aurocs(run, _table(run), "LLL", "RGPR")
    holds = at_most((ours - paper).abs(), 0.02).all()
    return finding(NUMBERS, holds, numbers("mean AUROC", ours, published=paper))


def _lsun(run: Measured) -> Finding:
    def aurocs(run: Measured) -> pd.Series:
        run.value("detection", "AUROC", inputs="LSUN", method="LLL")
        return _ours(run, "detection", "AUROC", "LLL", "RGPR").loc["LSUN"]

    ours, paper = aurocs(run), _paper(run, _table(run), "AUROC", "LLL", "RGPR").loc["LSUN"]
    table = numbers("AUROC", ours, published=paper)
    return directed(run, lambda each: {"gain": aurocs(each).diff()["RGPR"]}, AUROC_NOISE, table)


def _table_8(run: Measured) -> Finding:
    models = ("BNO", "LLL", "RGPR")
    paper, ours = _paper(run, "Table 8", "ECE", *models), _ours(run, "test", "ECE", *models)
    return finding(NOT_COMPARABLE, True, numbers("ECE", ours.iloc[0], published=paper.iloc[0]))


def _table_9(run: Measured) -> Finding:
    table = "Table 9, DenseNet" if _table(run) == "Table 7" else "Table 9"
    ours, paper = _ours(run, "tuning", "σ²", "RGPR"), _paper(run, table, "σ²", "RGPR")
    return finding(NOT_COMPARABLE, True, numbers("σ²", ours["RGPR"], ".3g", paper["RGPR"]))


def _table_10(run: Measured) -> Finding:
    ours, paper = _aurocs(run, "Table 10", "ensemble", "RGPR")
    holds = ours["RGPR"] >= ours["ensemble"] - AUROC_NOISE
    return finding(DIRECTION, holds, numbers("mean AUROC", ours, published=paper))


def _whitened_does_no_harm(run: Measured) -> Finding:
    auroc = _ours(run, "detection", "AUROC", "LLL", "whitened")
    nll = _ours(run, "test", "NLL", "LLL", "whitened").iloc[0]
    gain = auroc["whitened"] - auroc["LLL"]
    holds = (gain >= 0).all() and nll["whitened"] <= nll["LLL"] + 0.02
    return finding(MET, holds, numbers("AUROC gained", gain, "+.2%"), numbers("NLL", nll, ".3f"))


def _whitened_leads(run: Measured) -> Finding:
    ours = _ours(run, "detection", "AUROC", "RGPR", "guarded", "kNN", "whitened").mean()
    holds = ours["whitened"] > max(ours["RGPR"], ours["guarded"], ours["kNN"] - 0.005)
    return finding(MET, holds, numbers("mean AUROC", ours))


def _detection(table: str, networks: str, cases: list[Case]) -> list[Claim]:
    return [
        Claim(
            PAPER,
            f"{table}, the effect",
            "ood_detection",
            f"Tuning RGPR changes how well {networks} real outliers, in the published direction.",
            "From LLL to tuned RGPR, the mean AUROC moves the way that it does in the paper, over "
            "the outlier sets that both have. A move of at most 1 point is a tie, there or here.",
            partial(_as_in_the_paper, "LLL", "RGPR"),
            cases,
        ),
        Claim(
            PAPER,
            f"{table}, the values",
            "ood_detection",
            f"With and without RGPR, {networks} real outliers as well as published.",
            "The mean AUROCs of LLL and of tuned RGPR are both within 2 points of the paper's.",
            _values,
            cases,
        ),
    ]


CLAIMS = [
    Claim(
        PAPER,
        "Fig. 4",
        "rotated_mnist",
        "On rotated digits, tuned RGPR improves the calibration of last-layer Laplace, which in "
        "turn beats a trained Gaussian process.",
        "Averaged over the angles, tuned RGPR has the lowest NLL and ECE, then LLL, then BNO. Gaps "
        "of 5 % of the NLL, or 1 point of ECE, are noise.",
        _figure_4,
    ),
    *_detection("Table 2", "a CIFAR-10 ResNet finds", _BEST_CIFAR),
    Claim(
        PAPER,
        "Table 2, BNO",
        "ood_detection",
        "Last-layer Laplace finds outliers better than a Gaussian process trained on top.",
        "LLL leads BNO in mean AUROC, as in the paper. A lead of at most 1 point is a tie.",
        partial(_as_in_the_paper, "BNO", "LLL"),
        _CIFAR,
    ),
    *_detection("Table 6", "classifiers of MNIST, SVHN and CIFAR-100 find", _MNIST + _OTHERS),
    *_detection("Table 7", "DenseNets find", _DENSE),
    Claim(
        PAPER,
        "Tables 2, 6 and 7, LSUN",
        "ood_detection",
        "Tuned RGPR helps to find the photographs of LSUN.",
        "It raises LLL's AUROC on LSUN, if the data folder has a copy.",
        _lsun,
        _BEST_CIFAR + _OTHERS + _DENSE,
    ),
    Claim(
        PAPER,
        "Table 8",
        "ood_detection",
        "Tuned RGPR keeps a DenseNet's calibration on its test set.",
        "There is none. An ECE of 20.8 % at the confidence of Table 7 would need over 18 % error, "
        "so the paper's ECE cannot be the one that we compute.",
        _table_8,
        _DENSE,
    ),
    Claim(
        PAPER,
        "Table 9",
        "ood_detection",
        "Tuning gives each layer the published σ².",
        "There is none. σ² depends on how activations are scaled, which the paper does not say.",
        _table_9,
        _MNIST + _CIFAR + _OTHERS + _DENSE,
    ),
    Claim(
        PAPER,
        "Table 10",
        "ood_detection",
        "Tuned RGPR on one network finds outliers about as well as an ensemble of networks.",
        "Its mean AUROC is at most 1 point below that of a deep ensemble.",
        _table_10,
        _MNIST + _CIFAR + _OTHERS,
    ),
    Claim(
        OURS,
        "Whitened taps do no harm",
        "ood_detection",
        "Whitened taps never make a model a worse detector, or much worse on its test set.",
        "Their AUROC is no lower than LLL's on any outlier set, and their test NLL at most 0.02 "
        "higher.",
        _whitened_does_no_harm,
        NETWORKS,
    ),
    Claim(
        OURS,
        "Whitened taps lead",
        "ood_detection",
        "On CIFAR-10, whitened taps find outliers better than the paper's.",
        "Their mean AUROC is above that of standardized taps, with or without the guard, and at "
        "most 0.5 points below that of k-nearest neighbours.",
        _whitened_leads,
        _CIFAR,
    ),
]
