"""What this project asks of `rgpr.fit`: detection, calibration, levels and the certificate."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import pandas as pd

from rgpr_lab.claims.findings import INCONCLUSIVE, MET, Finding, at_most, finding, numbers, text
from rgpr_lab.claims.measured import Measured
from rgpr_lab.claims.verdicts import NETWORKS, OURS, Claim, datasets
from rgpr_lab.data.outliers import is_near

_ON_A_RESNET = {
    ("ResNet-18, fitting", "fit"): 1.15,
    ("ResNet-18, 128 rows", "predict"): 1.05,
    ("ResNet-18, one row", "predict"): 1.12,
}
_ON_AN_MLP = {
    ("MLP, one row", "module"): 5.5,
    ("MLP, one row", "predict"): 7.0,
    ("MLP, 100,000 rows", "predict"): 3.0,
}
_TEXT, _IMAGES = [{"task": "text"}], [{"task": "images"}]
_TIE = " It is a tie if the 95 % interval of a paired bootstrap reaches across that bound."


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
    leads, scores = _intervals_of(run, "method", inputs=kind), mean_aurocs(run.rows)[kind]
    best = scores[leads.index].fillna(1).idxmax()
    lead = numbers(f"lead over {best}", scores["rgpr.fit"] - scores[best], "+.2%")
    lead["noise"] = _between(leads.loc[best].to_numpy(), "+.2%")
    shown = numbers("AUROC", scores[["rgpr.fit", best]], ".2%")
    if scores["rgpr.fit"] > enough:
        return finding(MET, True, shown, lead)
    return _leading(leads, margin, shown, lead)


def _costs_little(run: Measured) -> Finding:
    both = ["rgpr.fit", "Temperature"]
    nll, accuracy = (run.by("method", "rivals", m, method=both) for m in ("NLL", "accuracy"))
    holds = nll[both[0]] <= nll[both[1]] + 0.015 and at_most(abs(accuracy.diff().iloc[-1]), 0.001)
    return finding(MET, holds, numbers("NLL", nll, ".3f"), numbers("accuracy", accuracy, ".2%"))


def _leading(leads: pd.DataFrame, margin: float, *tables: pd.DataFrame) -> Finding:
    """Whether leads, given by the `lower` and `upper` ends of their intervals, pass −`margin`."""
    verdict, table = finding(MET, (leads["upper"] >= -margin).all(), *tables)
    return Finding(
        INCONCLUSIVE if verdict == MET and leads["lower"].min() <= -margin else verdict, table
    )


def _intervals_of(run: Measured, keys: str | list[str], **where: object) -> pd.DataFrame:
    return pd.DataFrame({end: run.by(keys, "lead", end, **where) for end in ("lower", "upper")})


def _between(ends: Iterable[float], pattern: str) -> str:
    return " to ".join(text(end, pattern) for end in ends)


def _under_shift(group: str, metrics: list[str], margin: float, run: Measured) -> Finding:
    both = ["rgpr.fit", "Temperature"]
    leads = _intervals_of(run, "variant", method=both[1], inputs=group, variant=metrics)
    tables = []
    for metric in metrics:
        scores = run.by("method", "by harm", metric, method=both, inputs=group)
        pattern = ".1%" if metric == "ECE" else ".3f"
        lead = numbers(f"lead in {metric}", scores[both[1]] - scores[both[0]], f"+{pattern}")
        lead["noise"] = _between(leads.loc[metric].to_numpy(), f"+{pattern}")
        tables += [numbers(metric, scores, pattern), lead]
    return _leading(leads, margin, *tables)


def _few_rows(run: Measured) -> Finding:
    keys, rival = ["inputs", "x"], "nearest row"
    ours, theirs = (run.by(keys, "few rows", "AUROC", method=m) for m in ("rgpr.fit", rival))
    leads = _intervals_of(run, keys, method=rival)
    names = [f"{inliers}, {rows:.0f} rows" for inliers, rows in leads.index]
    table = numbers("lead", (ours - theirs).loc[leads.index].set_axis(names), "+.1%")
    table["noise"] = [_between(ends, "+.1%") for ends in leads.to_numpy()]
    return _leading(leads, 0.02, table)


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


def _on_tables(experiment: str, metric: str, margin: float, run: Measured) -> Finding:
    """Whether rgpr.fit is within `margin` of the best rival, for each table and kind of fault."""
    scores = run.by(["inputs", "variant", "method"], experiment, metric).unstack()
    scores = scores.drop("no drift", level="variant", errors="ignore")
    scores = scores.set_axis([", ".join(names) for names in scores.index])
    ours, best = scores["rgpr.fit"], scores.drop(columns="rgpr.fit").max(axis=1)
    tables = numbers("rgpr.fit", ours, ".1%"), numbers("best rival", best, ".1%")
    return finding(MET, (ours >= best - margin).all(), *tables)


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
    return [
        Claim(
            OURS,
            f"rgpr.fit on {name}{where}",
            notebook,
            says,
            rule + _TIE * ("AUROC" in rule),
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
            "far outliers": NETWORKS,
            "near outliers": [case for case in NETWORKS if case["dataset"] == "cifar10"],
            "near outliers of CIFAR-100": [c for c in NETWORKS if c["dataset"] == "cifar100"],
            "the test set": NETWORKS,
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
        "rgpr.fit under harmless shifts",
        "dataset_shift",
        "Where a corruption leaves the network right, rgpr.fit stays sure of it.",
        "Over the corruptions that cost at most 5 points of accuracy on validation images, its ECE "
        f"is at most 2 points above temperature scaling's.{_TIE}",
        partial(_under_shift, "harmless", ["ECE"], 0.02),
        _IMAGE_SETS,
    ),
    Claim(
        OURS,
        "rgpr.fit under harmful shifts",
        "dataset_shift",
        "Where a corruption makes the network err, rgpr.fit is better calibrated than a "
        "temperature.",
        f"Over all other corruptions, its NLL and ECE are below temperature scaling's.{_TIE}",
        partial(_under_shift, "harmful", ["NLL", "ECE"], 0),
        _IMAGE_SETS,
    ),
    Claim(
        OURS,
        "rgpr.fit with few rows",
        "few_rows",
        "With a pretrained network and a few unlabelled rows, rgpr.fit finds outliers about as "
        "well as a search for the nearest row.",
        f"For each kind and number of rows, its AUROC is at most 2 points lower.{_TIE}",
        _few_rows,
        [{"task": task} for task in ("classifier", "encoder", "text")],
    ),
    Claim(
        OURS,
        "Decisions hold their levels",
        "decisions",
        "P-values, label sets and intervals are right as often as they promise.",
        "Over many splits, each mean share is within three standard errors of its level. Sets may "
        "cover 2 points more, since each class has about 50 held-out images.",
        _levels,
    ),
    Claim(
        OURS,
        "Intervals follow the noise",
        "decisions",
        "On real tables, rgpr.fit's intervals are at least as good as MAPIE's of varying width.",
        "On each table, its mean interval score is no higher than that of MAPIE's normalised "
        "residuals, with the better of two models of their size.",
        _intervals,
    ),
    Claim(
        OURS,
        "Wrong rows in tables",
        "decisions",
        "rgpr.fit finds a table's wrong rows as well as an isolation forest or the local outlier "
        "factor.",
        "For each table and kind of fault, its AUROC is at most 1 point below the best rival's.",
        partial(_on_tables, "wrong rows", "AUROC", 0.01),
    ),
    Claim(
        OURS,
        "Drift in tables",
        "decisions",
        "rgpr.fit notices that a table has drifted as often as a test for each column does.",
        "For each table and kind of drift, its share of alarms at the level of 1 % is at most 10 "
        "points lower.",
        partial(_on_tables, "drift", "alarms", 0.1),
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
        "One row takes at most 5.5 forward passes in the module, and 7 in predict. 100,000 rows "
        "take at most 3.",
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
    Claim(
        OURS,
        "rgpr.fit is cheap on a forecaster",
        "speed",
        "A regression with many outputs is fitted in some dozens of passes over its data.",
        "An MLP with 720 outputs and 4,000 rows takes at most 40 forward passes.",
        partial(_costs, {("a forecaster, fitting", "fit"): 40}),
    ),
]
