"""The CNN+GP poster's claims. Its figures give no numbers, so they are judged by what they show."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd

from rgpr.paper.claims.verdicts import OURS, POSTER, Claim, Finding, Measured, datasets, listed
from rgpr.paper.results import published

_RF, _SORF = "CNN+GP (RF)", "CNN+GP (SORF)"
_EARLIER = ["CNN", "GPDNN", "SVDKL"]
_MNIST = datasets("mnist", architecture="shallow")
_RECORDED = _MNIST + datasets("cifar10", architecture="deep")
_PAPER_ONLY = datasets("cifar10", architecture="shallow")
_PAPER_ONLY += datasets("cifar100", architecture="deep")


def _largest(run: Measured, metric: str, *methods: str) -> pd.Series:
    """Each method's score when trained on the most data."""
    size = run.by("x", "Fig. 1", metric).index.max()
    return run.by("method", "Fig. 1", metric, x=size, method=[*methods])


def _miscalibrated(methods: list[str], run: Measured) -> Finding:
    ece, mmc, err = (_largest(run, m, *methods, "Temperature") for m in ("ECE", "MMC", "ERR"))
    holds = ((ece >= 2 * ece["Temperature"]) & (mmc > 1 - err))[methods].all()
    excess = listed(100 * (mmc + err - 1)[methods], "+.1f")
    return Finding("overconfident", f"ECE: {listed(ece)}; confidence − accuracy: {excess}", holds)


def _figure_1(run: Measured) -> Finding:
    ratios = {}
    for metric in ("MNLL", "Brier"):
        scores = run.by(["method", "x"], "Fig. 1", metric).unstack()
        ratios[metric] = (scores.loc[[_RF, _SORF]] / scores.drop([_RF, _SORF]).min()).max().max()
    ours = f"at worst, times the best competitor's: {listed(ratios, '.2f')}"
    return Finding("competitive at every size", ours, max(ratios.values()) <= 1.1)


def _figure_2(run: Measured) -> Finding:
    ece = _largest(run, "ECE", *_EARLIER, _RF)
    return Finding("well calibrated", f"ECE: {listed(ece)}", ece[_RF] < ece[_EARLIER].min())


def _figure_3(run: Measured) -> Finding:
    error = run.by("x", "Fig. 3", "ERR").rename(lambda depth: f"depth {depth:.0f}")
    holds = error.max() <= error["depth 1"] + 0.02
    return Finding("deeper GPs work as well", f"ERR: {listed(error)}", holds)


def _figure_4(run: Measured) -> Finding:
    where = {"method": ["CNN", _RF, _SORF]}
    entropy, auroc = (run.by("method", "outliers", m, **where) for m in ("entropy", "AUROC"))
    holds = ((entropy > entropy["CNN"]) & (auroc >= 0.9))[[_RF, _SORF]].all()
    ours = f"entropy: {listed(entropy, '.2f')}; AUROC: {listed(auroc)}"
    return Finding("high entropy on notMNIST alone", ours, holds)


def _table(number: int, run: Measured) -> Finding:
    rows = published(f"Poster table {number}", run.parameters["dataset"])
    paper = rows.set_index(["metric", "method"])["value"].unstack()
    ours = pd.DataFrame({m: run.by("method", "Tables 1 and 2", m) for m in paper.index}).T
    size = run.by("method", "Tables 1 and 2", "parameters")
    gains = [each[_SORF] - each["MC dropout"] for each in (paper, ours)]
    holds = (np.sign(gains[0]) == np.sign(gains[1])).all() and size[_SORF] < size["MC dropout"]
    texts = [f"SORF − MC dropout: {listed(gain, '+.3f')}" for gain in gains]
    return Finding(texts[0], texts[1], holds)


def _kernel(run: Measured) -> Finding:
    error = run.by(["x", "method", "inputs"], "kernel", "error").unstack(["method", "inputs"])
    slopes = np.polyfit(np.log(error.index), np.log(error), 1)[0]
    ratio = (error["SORF"] / error["RF"]).mean().max()
    ours = f"slopes from {slopes.min():.2f} to {slopes.max():.2f}; SORF's error × {ratio:.2f}"
    return Finding("K ≈ ΦΦᵀ", ours, (abs(slopes + 0.5) <= 0.1).all() and ratio <= 1)


def _mnist(run: Measured) -> Finding:
    error, ece = (_largest(run, metric, _RF, _SORF) for metric in ("ERR", "ECE"))
    ours = f"ERR: {listed(error, '.2%')}; ECE: {listed(ece, '.2%')}"
    return Finding("", ours, max(error.max(), ece.max()) <= 0.02 + 1e-9)


def _far_away(run: Measured) -> Finding:
    mmc = run.by("variant", "far away", "MMC", method=[_RF, _SORF], x=1e6)
    uniform = 0.01 if run.parameters["dataset"] == "cifar100" else 0.1
    return Finding("", f"MMC: {listed(mmc)}", mmc["RGPR"] <= uniform + 0.015 < mmc["alone"])


def _speed(run: Measured) -> Finding:
    ratio = run.value("speed", "times as fast")
    return Finding("", f"{ratio:.1f} times as fast", ratio >= 6)


_calibration = partial(Claim, notebook="cnn_gp_calibration", cases=_RECORDED)
_deep = partial(Claim, notebook="deep_gp_and_sorf")
_OVERCONFIDENT = "more confident than accurate, with at least twice the ECE of temperature scaling."
_ORDER = (
    "SORF has fewer parameters than MC dropout, and wins and loses on the same four scores as on "
    "the poster."
)
CLAIMS = [
    _calibration(
        POSTER,
        "CNNs are miscalibrated",
        rule=f"The plain CNN is {_OVERCONFIDENT}",
        judge=partial(_miscalibrated, ["CNN"]),
    ),
    _calibration(
        POSTER,
        "Earlier hybrids are too",
        rule=f"GPDNN and SVDKL are {_OVERCONFIDENT}",
        judge=partial(_miscalibrated, ["GPDNN", "SVDKL"]),
    ),
    _deep(
        POSTER,
        "Random features",
        rule="The error of ΦΦᵀ falls like N^−½, to 0.1 in the exponent, at each input width. "
        "Averaged over N, SORF's is no larger than that of independent features.",
        judge=_kernel,
        synthetic=True,
    ),
    _calibration(
        POSTER,
        "Fig. 1",
        rule="At each training size, both CNN+GPs' MNLL and Brier score are at most 10 % above the "
        "best competitor's.",
        judge=_figure_1,
        cases=_RECORDED + _PAPER_ONLY,
    ),
    _calibration(
        POSTER,
        "Fig. 2",
        rule="CNN+GP (RF) has a lower ECE than the plain CNN, GPDNN and SVDKL.",
        judge=_figure_2,
    ),
    _deep(
        POSTER,
        "Fig. 3",
        rule="No deeper GP's error is more than 2 points above that of one layer.",
        judge=_figure_3,
        cases=datasets("cifar10"),
    ),
    _calibration(
        POSTER,
        "Fig. 4",
        rule="On notMNIST both CNN+GPs have a higher mean entropy than the plain CNN, and entropy "
        "tells it from MNIST with an AUROC of at least 90 %.",
        judge=_figure_4,
        cases=_MNIST,
    ),
    _deep(POSTER, "Table 1", rule=_ORDER, judge=partial(_table, 1), cases=datasets("cifar10")),
    _deep(POSTER, "Table 2", rule=_ORDER, judge=partial(_table, 2), cases=datasets("cifar100")),
    _calibration(
        OURS,
        "CNN+GP on MNIST",
        rule="Both CNN+GPs have an error and an ECE of at most 2 %.",
        judge=_mnist,
        cases=_MNIST,
    ),
    _calibration(
        OURS,
        "RGPR on CNN+GP",
        rule="On noise × 1,000,000 the CNN+GPs' MMC is within 1.5 points of 1/C with RGPR, and not "
        "without it.",
        judge=_far_away,
    ),
    _deep(
        OURS,
        "SORF is fast",
        rule="At d = N = 4,096 and batch 256, it is at least 6 times as fast as dense features.",
        judge=_speed,
        synthetic=True,
    ),
]
