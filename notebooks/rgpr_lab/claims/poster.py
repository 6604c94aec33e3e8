"""The CNN+GP poster's claims. Its figures give no numbers, so they are judged by what they show."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import pandas as pd

from rgpr_lab.claims.far_away import uniform
from rgpr_lab.claims.findings import (
    DIRECTION,
    INCONCLUSIVE,
    MET,
    NUMBERS,
    Finding,
    at_most,
    directed,
    finding,
    numbers,
    text,
)
from rgpr_lab.claims.measured import Measured
from rgpr_lab.claims.verdicts import OURS, POSTER, Claim, datasets
from rgpr_lab.results import LABELS, published

_RF, _SORF = "CNN+GP (RF)", "CNN+GP (SORF)"
_EARLIER = ["CNN", "GPDNN", "SVDKL"]
_MNIST = datasets("mnist", architecture="shallow")
_CIFAR_10 = datasets("cifar10", architecture="deep")
_RECORDED = _MNIST + _CIFAR_10
_FIGURE_1_ONLY = datasets("cifar10", architecture="shallow")
_FIGURE_1_ONLY += datasets("cifar100", architecture="deep")


def _largest(run: Measured, metric: str, *methods: str, of: str = "Fig. 1") -> pd.Series:
    """Each method's score, with the poster's settings, when trained on the most data."""
    size = run.last("x", "Fig. 1", metric)
    return run.by("method", of, metric, x=size, method=[*methods], variant="alone")


def _noise(run: Measured, *methods: str) -> float:
    """Of a difference between two errors or ECEs, from the widest of the bootstrap intervals."""
    if "bootstrap" not in set(run.rows["experiment"]):
        return run.sampling_error("Fig. 1", _largest(run, "ERR", *methods).max())
    widths = [_largest(run, metric, *methods, of="bootstrap") for metric in ("ERR", "ECE")]
    return math.sqrt(2) * float(pd.concat(widths).max())


def _miscalibrated(methods: list[str], run: Measured) -> Finding:
    def gains(run: Measured) -> dict[str, float]:
        mmc, error = (_largest(run, metric, *methods) for metric in ("MMC", "ERR"))
        ece = _largest(run, "ECE", *methods, "Temperature")
        found = {f"confidence − accuracy, {m}": mmc[m] + error[m] - 1 for m in methods}
        return found | {
            f"ECE − 2 × Temperature's, {m}": ece[m] - 2 * ece["Temperature"] for m in methods
        }

    table = numbers("ECE", _largest(run, "ECE", *methods, "Temperature"))
    return directed(run, gains, _noise(run, *methods), table)


def _figure_1(run: Measured) -> Finding:
    ratios, noise = {}, {}
    for metric in ("MNLL", "Brier"):
        _largest(run, metric, "CNN", _RF, _SORF)  # without these, the claim has not been run
        scores = run.by(["method", "x"], "Fig. 1", metric, variant="alone").unstack()
        margins = 0 * scores
        if "bootstrap" in set(run.rows["experiment"]):
            margins = run.by(["method", "x"], "bootstrap", metric, variant="alone").unstack()
        for size, best in scores.drop([_RF, _SORF]).fillna(math.inf).idxmin().items():
            relative = (margins / scores)[size]
            for method in (_RF, _SORF):
                name = f"{LABELS.get(metric, metric)}, {method}, {size:,.0f} images"
                ratios[name] = scores[size][method] / scores[size][best]
                noise[name] = ratios[name] * math.hypot(relative[method], relative[best])
    ratio, margin = pd.Series(ratios), pd.Series(noise)
    table = numbers("times the best rival's", ratio, ".2f")
    if margin.any():
        table["noise"] = "± " + numbers("times the best rival's", margin, ".2f")["ours"]
    verdict = DIRECTION if (ratio <= 1.1).all() else INCONCLUSIVE
    return finding(verdict, (ratio - margin <= 1.1).all(), table)


def _figure_2(run: Measured) -> Finding:
    def gain(run: Measured) -> dict[str, float]:
        ece = _largest(run, "ECE", *_EARLIER, _RF)
        return {"lead over the best of the others": ece[_EARLIER].min() - ece[_RF]}

    noise = _noise(run, _RF)
    return directed(run, gain, noise, numbers("ECE", _largest(run, "ECE", *_EARLIER, _RF)))


def _figure_3(run: Measured) -> Finding:
    error = run.by("x", "Fig. 3", "ERR").rename(lambda depth: f"depth {depth:.0f}")
    return finding(
        DIRECTION, at_most(error, error["depth 1"] + 0.02).all(), numbers("error", error)
    )


def _figure_4(run: Measured) -> Finding:
    where = {"method": ["CNN", _RF, _SORF]}
    entropy, auroc = (run.by("method", "outliers", m, **where) for m in ("entropy", "AUROC"))
    holds = ((entropy > entropy["CNN"]) & (auroc >= 0.9))[[_RF, _SORF]].all()
    return finding(DIRECTION, holds, numbers("entropy", entropy, ".2f"), numbers("AUROC", auroc))


def _scores(number: int, run: Measured) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Ours and the poster's, with a row for each score and a column for each method."""
    rows = published(f"Poster table {number}", run.parameters["dataset"])
    paper = rows.set_index(["metric", "method"])["value"].unstack()
    ours = {m: run.by("method", "Tables 1 and 2", m, variant="alone") for m in paper.index}
    return pd.DataFrame(ours).T, paper


def _order(number: int, run: Measured) -> Finding:
    ours, paper = _scores(number, run)
    leads = {f"{LABELS.get(m, m)}, lead of {paper.loc[m].idxmin()}": m for m in paper.index}

    def gains(run: Measured) -> dict[str, float]:
        scores = _scores(number, run)[0]
        return {
            name: scores.loc[m, paper.loc[m].idxmax()] - scores.loc[m, paper.loc[m].idxmin()]
            for name, m in leads.items()
        }

    chance, shares = run.sampling_error("Tables 1 and 2", ours.loc["ERR"].mean()), ("ERR", "ECE")
    least = {name: chance if m in shares else 0.05 * ours.loc[m].min() for name, m in leads.items()}
    forms = {m: ".1%" if m in shares else ".3f" for m in paper.index}
    size = run.by("method", "Tables 1 and 2", "parameters", variant="alone")
    tables = [numbers(LABELS.get(m, m), ours.loc[m], forms[m], paper.loc[m]) for m in paper.index]
    tables.append(numbers("parameters", size, ",.0f"))
    found = directed(run, gains, least, *tables, pattern={n: forms[m] for n, m in leads.items()})
    return finding(found.verdict, size[_SORF] < size["MC dropout"], found.numbers)


def _errors(number: int, run: Measured) -> Finding:
    ours, paper = (each.loc["ERR"] for each in _scores(number, run))
    holds = at_most((ours - paper).abs(), 0.02).all()
    return finding(NUMBERS, holds, numbers("error", ours, published=paper))


def _kernel(run: Measured) -> Finding:
    error = run.by(["x", "method", "inputs"], "kernel", "error").unstack(["method", "inputs"])
    fitted = np.polyfit(np.log(error.index), np.log(error), 1)[0]
    slopes = pd.Series(fitted, list(map(", ".join, error.columns)))
    ratio = (error["SORF"] / error["RF"]).mean()
    holds = (abs(slopes + 0.5) <= 0.1).all() and (ratio <= 1).all()
    tables = numbers("slope", slopes, ".2f"), numbers("SORF's error over RF's", ratio, ".2f")
    return finding(NUMBERS, holds, *tables)


def _mnist(run: Measured) -> Finding:
    error, ece = (_largest(run, metric, _RF, _SORF) for metric in ("ERR", "ECE"))
    holds = at_most(pd.concat([error, ece]), 0.02).all()
    return finding(MET, holds, numbers("error", error, ".2%"), numbers("ECE", ece, ".2%"))


def _chosen_keep(run: Measured) -> Finding:
    held_out = run.by("x", "keep", "MNLL", method=_SORF).fillna(math.inf)
    keep, size = held_out.idxmin(), run.last("x", "Fig. 1", "ECE")
    where = {"method": _SORF, "variant": f"chosen keep {keep}", "x": size}
    ece, margin = (run.value(of, "ECE", **where) for of in ("Fig. 1", "bootstrap"))
    table = numbers(f"ECE at keep {keep}", ece, ".2%").assign(noise=f"± {text(margin, '.2%')}")
    return finding(MET, ece < 0.01, table)


def _worth_choosing(run: Measured) -> Finding:
    held_out = run.by(["method", "x"], "keep", "MNLL", method=[_RF, _SORF]).fillna(math.inf)
    method, keep = held_out.idxmin()
    size, chosen = run.last("x", "Fig. 1", "ECE"), f"{method} at keep {keep}"
    where = {"method": method, "variant": f"chosen keep {keep}", "x": size}
    error, nll, ece = (run.value("Fig. 1", metric, **where) for metric in ("ERR", "MNLL", "ECE"))
    plain, scaled = _largest(run, "ERR", "CNN"), _largest(run, "MNLL", "Temperature")
    return finding(
        MET,
        error < plain["CNN"] and nll < scaled["Temperature"] and ece <= 0.02,
        numbers("error", {chosen: error, **plain}),
        numbers("NLL", {chosen: nll, **scaled}, ".3f"),
        numbers("ECE", {chosen: ece}),
    )


def _far_away(run: Measured) -> Finding:
    mmc = run.by("variant", "far away", "MMC", method=[_RF, _SORF], x=1e6)
    holds = mmc["RGPR"] <= uniform(run) + 0.015 < mmc["alone"]
    return finding(MET, holds, numbers("mean confidence", mmc))


def _speed(run: Measured) -> Finding:
    ratio = run.value("speed", "times as fast")
    return finding(MET, ratio >= 6, numbers("times as fast", ratio, ".1f"))


def _table(number: int, dataset: str, title: str) -> list[Claim]:
    claim = partial(Claim, POSTER, cases=datasets(dataset))
    return [
        claim(
            f"Table {number}, the order",
            _DEEP,
            f"On {title}, structured features and dropout win on the published scores.",
            "SORF has fewer parameters than MC dropout, and each of the four scores has the "
            f"poster's winner. {_CHANCE} For the other scores it is 5 %.",
            partial(_order, number),
        ),
        claim(
            f"Table {number}, the values",
            _DEEP,
            f"On {title}, both networks are as accurate as published.",
            "Both errors are within 2 points of the poster's.",
            partial(_errors, number),
        ),
    ]


_CALIBRATION, _DEEP = "cnn_gp_calibration", "deep_gp_and_sorf"
_CHANCE = "For errors and ECEs, the noise is what another sample of test images could change."
_OVERCONFIDENT = "more confident than accurate, with at least twice the ECE of temperature scaling."
CLAIMS = [
    Claim(
        POSTER,
        "CNNs are miscalibrated",
        _CALIBRATION,
        "A plain convolutional network is surer than it is right.",
        f"It is {_OVERCONFIDENT} {_CHANCE}",
        partial(_miscalibrated, ["CNN"]),
        _RECORDED,
    ),
    Claim(
        POSTER,
        "Earlier hybrids are miscalibrated",
        _CALIBRATION,
        "A network stays too sure under a Gaussian process, if its filters are not Bayesian.",
        f"GPDNN and SVDKL are {_OVERCONFIDENT} {_CHANCE}",
        partial(_miscalibrated, ["GPDNN", "SVDKL"]),
        _RECORDED,
    ),
    Claim(
        POSTER,
        "Random features",
        _DEEP,
        "Random ReLU features approximate the kernel, and structured ones do so as well.",
        "The error of ΦΦᵀ falls like N^−½, to 0.1 in the exponent, at each input width. Averaged "
        "over N, SORF's is no larger than that of independent features.",
        _kernel,
        synthetic=True,
    ),
    Claim(
        POSTER,
        "Fig. 1",
        _CALIBRATION,
        "CNN+GP predicts as well as its rivals, however much training data there is.",
        "At each training size, both CNN+GPs' NLL and Brier score are at most 10 % above the best "
        "rival's. An excess that the bootstrap intervals cover is noise.",
        _figure_1,
        _RECORDED + _FIGURE_1_ONLY,
    ),
    Claim(
        POSTER,
        "Fig. 2",
        _CALIBRATION,
        "CNN+GP is better calibrated than the plain network and the earlier hybrids.",
        f"CNN+GP (RF) has a lower ECE than the plain CNN, GPDNN and SVDKL. {_CHANCE}",
        _figure_2,
        _RECORDED,
    ),
    Claim(
        POSTER,
        "Fig. 3",
        _DEEP,
        "A stack of Gaussian processes works as well as one.",
        "No deeper GP's error is more than 2 points above that of one layer.",
        _figure_3,
        datasets("cifar10"),
    ),
    Claim(
        POSTER,
        "Fig. 4",
        _CALIBRATION,
        "Trained on digits, CNN+GP is unsure of letters.",
        "On notMNIST both CNN+GPs have a higher mean entropy than the plain CNN, and entropy "
        "tells it from MNIST with an AUROC of at least 90 %.",
        _figure_4,
        _MNIST,
    ),
    *_table(1, "cifar10", "CIFAR-10"),
    *_table(2, "cifar100", "CIFAR-100"),
    Claim(
        OURS,
        "CNN+GP on MNIST",
        _CALIBRATION,
        "On MNIST, CNN+GP is both accurate and calibrated.",
        "Both CNN+GPs have an error and an ECE of at most 2 %.",
        _mnist,
        _MNIST,
    ),
    Claim(
        OURS,
        "A chosen keep on MNIST",
        _CALIBRATION,
        "With the keep probability that the validation images choose, SORF is well calibrated.",
        "On all of MNIST, the ECE of CNN+GP (SORF) is under 1 %.",
        _chosen_keep,
        _MNIST,
    ),
    Claim(
        OURS,
        "A chosen keep on CIFAR",
        _CALIBRATION,
        "With a chosen keep probability, CNN+GP beats a plain network with a fitted temperature.",
        "The validation NLL chooses the keep probability, and between RF and SORF. That CNN+GP has "
        "a lower error than the plain CNN, a lower NLL than temperature scaling, and an ECE of at "
        "most 2 %.",
        _worth_choosing,
        datasets("cifar10", "cifar100", architecture="deep"),
    ),
    Claim(
        OURS,
        "RGPR on CNN+GP",
        _CALIBRATION,
        "CNN+GP stays confident far from its data, until RGPR is added.",
        "On noise × 1,000,000 the CNN+GPs' mean confidence is within 1.5 points of 1/C with RGPR, "
        "and not without it.",
        _far_away,
        _RECORDED,
    ),
    Claim(
        OURS,
        "SORF is fast",
        _DEEP,
        "Structured random features are far faster than dense ones.",
        "At d = N = 4,096 and batch 256, they are at least 6 times as fast.",
        _speed,
        synthetic=True,
    ),
]
