"""What this project asks of `rgpr.fit`: detection, calibration, levels and the certificate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pandas as pd

from rgpr.paper.claims.verdicts import OURS, Claim, Finding, Measured, datasets, listed
from rgpr.paper.data.outliers import is_near

_ARCHITECTURES = {
    "mnist": ["lenet"],
    "cifar10": ["resnet18", "densenet121", "resnet20", "resnet56"],
    "svhn": ["resnet18", "densenet121"],
    "cifar100": ["resnet18", "densenet121"],
}
_NETWORKS = [{"dataset": d, "architecture": a} for d, each in _ARCHITECTURES.items() for a in each]
_TEXT, _IMAGES = [{"task": "text"}], [{"task": "images"}]


def mean_aurocs(rows: pd.DataFrame) -> pd.DataFrame:
    """Each detector's mean AUROC over the "near" outlier sets and over the "far" ones."""
    rows = rows[(rows["experiment"] == "rivals") & (rows["metric"] == "AUROC")]
    kinds = [is_near(*pair) for pair in zip(rows["data"], rows["inputs"], strict=True)]
    groups = rows.assign(kind=["near" if near else "far" for near in kinds]).groupby(
        ["method", "kind"], sort=False
    )
    return groups["value"].mean(skipna=False).unstack()


def _against(run: Measured, kind: str, rival: str | None, margin: float, enough: float) -> Finding:
    run.by("inputs", "rivals", "AUROC", method="rgpr.fit")
    scores = mean_aurocs(run.rows)[kind]
    rivals = scores.drop("rgpr.fit").sort_values()
    shown = scores[["rgpr.fit", rival or rivals.index[-1]]]
    ours, theirs = shown
    return Finding("", f"AUROC: {listed(shown, '.2%')}", ours > theirs - margin or ours > enough)


def _costs_little(run: Measured) -> Finding:
    both = ["rgpr.fit", "Temperature"]
    nll, accuracy = (run.by("method", "rivals", m, method=both) for m in ("NLL", "accuracy"))
    holds = nll[both[0]] <= nll[both[1]] + 0.015 and abs(accuracy.diff().iloc[-1]) <= 0.001 + 1e-9
    return Finding("", f"NLL: {listed(nll, '.3f')}; accuracy: {listed(accuracy, '.2%')}", holds)


def _under_shift(run: Measured) -> Finding:
    both = ["rgpr.fit", "Temperature"]
    nll, ece = (
        run.by("method", "shift", m, method=both, x=[1, 2, 3, 4, 5]) for m in ("NLL", "ECE")
    )
    holds = nll[both[0]] < nll[both[1]] and ece[both[0]] < ece[both[1]]
    return Finding("", f"NLL: {listed(nll, '.2f')}; ECE: {listed(ece)}", holds)


def _levels(run: Measured) -> Finding:
    keys = ["method", "inputs", "x"]
    share, error = (run.by(keys, "levels", metric) for metric in ("coverage", "standard error"))
    gaps = (share - share.index.get_level_values("x")).abs()
    text = f"{len(gaps)} levels, missed by at most {100 * gaps.max():.2f} points"
    return Finding("", text, bool((gaps <= 3 * error).all()))


def _certified(run: Measured) -> Finding:
    radius = run.value("certificate", "radius")
    excess = run.by("x", "attack", "attacked") - run.by("x", "attack", "bound")
    return Finding("", f"radius {radius:.2f}", radius <= 5 and bool((excess <= 0).all()))


def _cheap(run: Measured) -> Finding:
    costs = run.by("variant", "rgpr.fit on ResNet-18", "ratio", variant=["fit", "predict"])
    holds = costs["fit"] <= 1.4 and costs["predict"] <= 1.08
    return Finding("", f"forward passes: {listed(costs, '.2f')}", holds)


def _detection(notebook: str, cases: dict[str, list[dict[str, str]]]) -> list[Claim]:
    """The claims on detection, for those of their cases that a notebook has."""
    ahead = partial(_against, kind="near", rival=None, margin=0, enough=1)
    rules: dict[str, tuple[str, Callable[[Measured], Finding]]] = {
        "far outliers": (
            "Its mean AUROC is above every rival's, or above 99.5 %.",
            partial(ahead, kind="far", enough=0.995),
        ),
        "near outliers": ("Its AUROC is above every rival's.", ahead),
        "near outliers of CIFAR-100": (
            "Its AUROC is at most 2 points below that of the largest softmax.",
            partial(ahead, rival="Softmax", margin=0.02),
        ),
        "queries out of scope": (
            "Its AUROC is at most 0.5 points below the best rival's.",
            partial(ahead, margin=0.005),
        ),
        "the test set": (
            "Its NLL is at most 0.015 above temperature scaling's, and its accuracy within 0.1 "
            "points.",
            _costs_little,
        ),
    }
    where = ", transformers" * (notebook == "transformers")
    return [
        Claim(OURS, f"rgpr.fit on {name}{where}", notebook, *rules[name], each)
        for name, each in cases.items()
    ]


_IMAGE_SETS = datasets("mnist", "cifar10", "cifar100")
CLAIMS = [
    *_detection(
        "ood_detection",
        {
            "far outliers": _NETWORKS,
            "near outliers": [case for case in _NETWORKS if case["dataset"] == "cifar10"],
            "near outliers of CIFAR-100": [c for c in _NETWORKS if c["dataset"] == "cifar100"],
            "the test set": _NETWORKS,
        },
    ),
    *_detection(
        "transformers",
        {
            "far outliers": _IMAGES,
            "near outliers": _IMAGES,
            "queries out of scope": _TEXT,
            "the test set": _TEXT + _IMAGES,
        },
    ),
    Claim(
        OURS,
        "rgpr.fit under shift",
        "dataset_shift",
        "Over the five severities, its mean NLL and ECE are below temperature scaling's.",
        _under_shift,
        _IMAGE_SETS,
    ),
    Claim(
        OURS,
        "Decisions hold their levels",
        "decisions",
        "Over many splits, each mean share is within three standard errors of its level.",
        _levels,
        datasets("mnist"),
    ),
    Claim(
        OURS,
        "The certificate",
        "decisions",
        "The radius for a confidence of 1/C + 0.05 is at most 5, and no gradient attack passes the "
        "bound.",
        _certified,
        datasets("mnist"),
    ),
    Claim(
        OURS,
        "rgpr.fit is cheap",
        "speed",
        "On ResNet-18 it takes at most 1.4 forward passes over its data, and a prediction 1.08.",
        _cheap,
    ),
]
