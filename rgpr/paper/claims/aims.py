"""What this project asks of `rgpr.fit`: detection, calibration, levels and the certificate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pandas as pd

from rgpr.paper.claims.findings import MET, NOISE, Finding, at_most, finding, numbers, text
from rgpr.paper.claims.measured import Measured
from rgpr.paper.claims.verdicts import OURS, Claim, datasets
from rgpr.paper.data.outliers import is_near

_ARCHITECTURES = {
    "mnist": ["lenet"],
    "cifar10": ["resnet18", "densenet121", "resnet20", "resnet56"],
    "svhn": ["resnet18", "densenet121"],
    "cifar100": ["resnet18", "densenet121", "densenet100"],
}
_NETWORKS = [{"dataset": d, "architecture": a} for d, each in _ARCHITECTURES.items() for a in each]
_ON_A_RESNET = {
    ("ResNet-18, fitting", "fit"): 1.15,
    ("ResNet-18, 128 rows", "predict"): 1.05,
    ("ResNet-18, one row", "predict"): 1.12,
}
_ON_AN_MLP = {
    ("MLP, one row", "module"): 5.5,
    ("MLP, one row", "predict"): 7.0,
    ("MLP, 20,000 rows", "predict"): 5.0,
}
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


def _against(run: Measured, kind: str, margin: float, enough: float) -> Finding:
    """Whether the lead over each rival is surely more than −`margin`."""
    run.by("inputs", "rivals", "AUROC", method="rgpr.fit")
    lower, upper = (run.by("method", "lead", end, inputs=kind) for end in ("lower", "upper"))
    scores = mean_aurocs(run.rows)[kind]
    best = scores[lower.index].fillna(1).idxmax()
    lead = numbers(f"lead over {best}", scores["rgpr.fit"] - scores[best], "+.2%")
    lead["noise"] = f"{text(lower[best], '+.2%')} to {text(upper[best], '+.2%')}"
    met, shown = scores["rgpr.fit"] > enough, numbers("AUROC", scores[["rgpr.fit", best]], ".2%")
    verdict, table = finding(MET, met or upper.min() >= -margin, shown, lead)
    return Finding(
        NOISE if verdict == MET and not met and lower.min() <= -margin else verdict, table
    )


def _costs_little(run: Measured) -> Finding:
    both = ["rgpr.fit", "Temperature"]
    nll, accuracy = (run.by("method", "rivals", m, method=both) for m in ("NLL", "accuracy"))
    holds = nll[both[0]] <= nll[both[1]] + 0.015 and at_most(abs(accuracy.diff().iloc[-1]), 0.001)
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
    gaps = share - share.index.get_level_values("x")
    rounded_up = 0.02 * (share.index.get_level_values("method") == "true class in the set")
    names = [f"{method}, {inputs}, level {level:.0%}" for method, inputs, level in share.index]
    table = numbers("", share.set_axis(names), ".2%")
    table["noise"] = "± " + numbers("", 3 * error.set_axis(names), ".2%")["ours"]
    return finding(MET, gaps.between(-3 * error, 3 * error + rounded_up).all(), table)


def _intervals(run: Measured) -> Finding:
    rivals = ["MAPIE, normalised", "MAPIE, normalised by a ridge"]
    scores = run.by(["inputs", "method"], "interval score", "score", method=["rgpr.fit", *rivals])
    ours, theirs = scores.xs("rgpr.fit", level=1), scores.unstack()[rivals].min(axis=1)
    tables = numbers("rgpr.fit", ours, "#.3g"), numbers("MAPIE", theirs, "#.3g")
    return finding(MET, (ours <= theirs.loc[ours.index]).all(), *tables)


def _certified(run: Measured) -> Finding:
    radius = run.value("certificate", "radius")
    excess = run.by("x", "attack", "attacked") - run.by("x", "attack", "bound")
    nearest = numbers("the closest attack, less its bound", excess.max(), "+.2%")
    return finding(
        MET, radius <= 5 and (excess <= 0).all(), numbers("radius", radius, ".2f"), nearest
    )


def _costs(limits: dict[tuple[str, str], float], run: Measured) -> Finding:
    costs = {
        ", ".join(job): run.value(job[0], "ratio", method="rgpr", variant=job[1]) for job in limits
    }
    holds = all(cost <= limit for cost, limit in zip(costs.values(), limits.values(), strict=True))
    return finding(MET, holds, numbers("", costs, ".2f"))


def _detection(notebook: str, cases: dict[str, list[dict[str, str]]]) -> list[Claim]:
    """The claims on detection, for those of their cases that a notebook has."""
    ahead = partial(_against, kind="near", margin=0, enough=1)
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
            "For CIFAR-100, rgpr.fit finds CIFAR-10's images nearly as well as the best rival.",
            "Its AUROC is at most 1 point below the best rival's.",
            partial(ahead, margin=0.01),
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
    tie = " It is a tie if the 95 % interval of a paired bootstrap reaches across that bound."
    return [
        Claim(
            OURS,
            f"rgpr.fit on {name}{where}",
            notebook,
            says,
            rule + tie * ("AUROC" in rule),
            judge,
            cases[name],
        )
        for name, (says, rule, judge) in rules.items()
        if name in cases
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
        "Over many splits, each mean share is within three standard errors of its level. Sets may "
        "cover 2 points more, since each class has about 50 held-out images.",
        _levels,
        datasets("mnist"),
    ),
    Claim(
        OURS,
        "Intervals follow the noise",
        "decisions",
        "On real tables, rgpr.fit's intervals are at least as good as MAPIE's of varying width.",
        "On each table, its mean interval score is no higher than that of MAPIE's normalised "
        "residuals, with the better of two models of their size.",
        _intervals,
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
        "rgpr.fit is cheap on a ResNet",
        "speed",
        "On a ResNet, fitting and predicting cost little more than running the network.",
        "Fitting takes at most 1.15 forward passes over its data, a batch of 128 images 1.05, and "
        "one image 1.12.",
        partial(_costs, _ON_A_RESNET),
    ),
    Claim(
        OURS,
        "rgpr.fit is cheap on a small network",
        "speed",
        "On a small network, all of rgpr.fit's outputs cost less than one usual detector.",
        "One row takes at most 5.5 forward passes in the module, and 7 in predict. 20,000 rows "
        "take at most 5.",
        partial(_costs, _ON_AN_MLP),
    ),
    Claim(
        OURS,
        "rgpr.fit is cheap with 1,000 classes",
        "speed",
        "A wide head with many classes is fitted in a few passes over its data.",
        "A layer of 2,048 × 1,000 with 30,000 rows takes at most 12 forward passes.",
        partial(_costs, {("a wide head, fitting", "fit"): 12}),
    ),
]
