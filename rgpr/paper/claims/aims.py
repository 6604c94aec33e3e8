"""What this project asks of `rgpr.fit`: detection, calibration, levels and the certificate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pandas as pd

from rgpr.paper.claims.findings import MET, Finding, finding, numbers
from rgpr.paper.claims.measured import Measured
from rgpr.paper.claims.verdicts import OURS, Claim, datasets
from rgpr.paper.data.outliers import is_near

_ARCHITECTURES = {
    "mnist": ["lenet"],
    "cifar10": ["resnet18", "densenet121", "resnet20", "resnet56"],
    "svhn": ["resnet18", "densenet121"],
    "cifar100": ["resnet18", "densenet121"],
}
_NETWORKS = [{"dataset": d, "architecture": a} for d, each in _ARCHITECTURES.items() for a in each]
_TEXT, _IMAGES = [{"task": "text"}], [{"task": "images"}]


def aurocs_by_kind(rows: pd.DataFrame) -> pd.DataFrame:
    """The detectors' AUROCs, with a column `kind` that calls each outlier set "near" or "far"."""
    rows = rows[(rows["experiment"] == "rivals") & (rows["metric"] == "AUROC")]
    kinds = [is_near(*pair) for pair in zip(rows["data"], rows["inputs"], strict=True)]
    return rows.assign(kind=["near" if near else "far" for near in kinds])


def mean_aurocs(rows: pd.DataFrame) -> pd.DataFrame:
    """Each detector's mean AUROC over the near outlier sets and over the far ones."""
    groups = aurocs_by_kind(rows).groupby(["method", "kind"], sort=False)
    return groups["value"].mean(skipna=False).unstack()


def _against(run: Measured, kind: str, rival: str | None, margin: float, enough: float) -> Finding:
    run.by("inputs", "rivals", "AUROC", method="rgpr.fit")
    scores = mean_aurocs(run.rows)[kind]
    rivals = scores.drop("rgpr.fit").sort_values()
    shown = scores[["rgpr.fit", rival or rivals.index[-1]]]
    ours, theirs = shown
    return finding(MET, ours > theirs - margin or ours > enough, numbers("AUROC", shown, ".2%"))


def _costs_little(run: Measured) -> Finding:
    both = ["rgpr.fit", "Temperature"]
    nll, accuracy = (run.by("method", "rivals", m, method=both) for m in ("NLL", "accuracy"))
    holds = nll[both[0]] <= nll[both[1]] + 0.015 and abs(accuracy.diff().iloc[-1]) <= 0.001 + 1e-9
    return finding(MET, holds, numbers("NLL", nll, ".3f"), numbers("accuracy", accuracy, ".2%"))


def _under_shift(run: Measured) -> Finding:
    both = ["rgpr.fit", "Temperature"]
    nll, ece = (
        run.by("method", "shift", m, method=both, x=[1, 2, 3, 4, 5]) for m in ("NLL", "ECE")
    )
    holds = nll[both[0]] < nll[both[1]] and ece[both[0]] < ece[both[1]]
    return finding(MET, holds, numbers("NLL", nll, ".2f"), numbers("ECE", ece))


def _levels(run: Measured) -> Finding:
    keys = ["method", "inputs", "x"]
    share, error = (run.by(keys, "levels", metric) for metric in ("coverage", "standard error"))
    gaps = (share - share.index.get_level_values("x")).abs()
    names = [f"{method}, {inputs}, level {level:.0%}" for method, inputs, level in share.index]
    table = numbers("", share.set_axis(names), ".2%")
    table["noise"] = "± " + numbers("", 3 * error.set_axis(names), ".2%")["ours"]
    return finding(MET, (gaps <= 3 * error).all(), table)


def _certified(run: Measured) -> Finding:
    radius = run.value("certificate", "radius")
    excess = run.by("x", "attack", "attacked") - run.by("x", "attack", "bound")
    nearest = numbers("the closest attack, less its bound", excess.max(), "+.2%")
    return finding(
        MET, radius <= 5 and (excess <= 0).all(), numbers("radius", radius, ".2f"), nearest
    )


def _cheap(run: Measured) -> Finding:
    costs = run.by("variant", "rgpr.fit on ResNet-18", "ratio", variant=["fit", "predict"])
    holds = costs["fit"] <= 1.4 and costs["predict"] <= 1.08
    return finding(MET, holds, numbers("forward passes", costs, ".2f"))


def _detection(notebook: str, cases: dict[str, list[dict[str, str]]]) -> list[Claim]:
    """The claims on detection, for those of their cases that a notebook has."""
    ahead = partial(_against, kind="near", rival=None, margin=0, enough=1)
    rules: dict[str, tuple[str, str, Callable[[Measured], Finding]]] = {
        "far outliers": (
            "rgpr.fit is the best detector of noise, and of images of quite another kind.",
            "Its mean AUROC is above every rival's, or above 99.5 %.",
            partial(ahead, kind="far", enough=0.995),
        ),
        "near outliers": (
            "For CIFAR-10, rgpr.fit is the best detector of CIFAR-100's similar photographs.",
            "Its AUROC is above every rival's.",
            ahead,
        ),
        "near outliers of CIFAR-100": (
            "For CIFAR-100, rgpr.fit finds CIFAR-10's images nearly as well as plain confidence.",
            "Its AUROC is at most 2 points below that of the largest softmax.",
            partial(ahead, rival="Softmax", margin=0.02),
        ),
        "queries out of scope": (
            "rgpr.fit finds requests that fit no known intent as well as the best rival.",
            "Its AUROC is at most 0.5 points below the best rival's.",
            partial(ahead, margin=0.005),
        ),
        "the test set": (
            "On ordinary inputs, rgpr.fit costs next to nothing in likelihood or accuracy.",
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
        "On corrupted images, rgpr.fit is better calibrated than temperature scaling.",
        "Over the five severities, its mean NLL and ECE are below temperature scaling's.",
        _under_shift,
        _IMAGE_SETS,
    ),
    Claim(
        OURS,
        "Decisions hold their levels",
        "decisions",
        "P-values, label sets and intervals are right as often as they promise.",
        "Over many splits, each mean share is within three standard errors of its level.",
        _levels,
        datasets("mnist"),
    ),
    Claim(
        OURS,
        "The certificate",
        "decisions",
        "A few times as far out as the data reach, every input is certain to get a low confidence.",
        "The radius for a confidence of 1/C + 0.05 is at most 5, and no gradient attack passes the "
        "bound.",
        _certified,
        datasets("mnist"),
    ),
    Claim(
        OURS,
        "rgpr.fit is cheap",
        "speed",
        "Fitting and predicting cost little more than running the network.",
        "On ResNet-18 it takes at most 1.4 forward passes over its data, and a prediction 1.08.",
        _cheap,
    ),
]
