"""The RGPR paper's propositions and toy figures, which need no benchmark."""

from __future__ import annotations

from functools import partial

from rgpr_lab.claims.findings import (
    AUROC_NOISE,
    CONSTRUCTION,
    DIRECTION,
    NUMBERS,
    Finding,
    directed,
    finding,
    numbers,
)
from rgpr_lab.claims.measured import Measured
from rgpr_lab.claims.verdicts import PAPER, Claim


def _slopes(theory: dict[str, float], run: Measured) -> Finding:
    ours = run.by("method", "log-log slopes", "slope", method=[*theory])
    holds = all(abs(ours[name] - slope) <= 0.02 for name, slope in theory.items())
    return finding(NUMBERS, holds, numbers("slope", ours, ".3f", theory))


def _figure_1(run: Measured) -> Finding:
    far = run.by("variant", "Fig. 1", "MMC", x=1e12)
    holds = far["alone"] > 0.5 and abs(far["RGPR"] - 1 / 4) <= 0.001
    return finding(DIRECTION, holds, numbers("mean confidence", far))


def _figure_2(run: Measured) -> Finding:
    error = run.by("x", "Fig. 2", "gap").rename(lambda count: f"K = {count:.0f}")
    holds = error.is_monotonic_decreasing and error.iloc[-1] <= 0.01
    return finding(NUMBERS, holds, numbers("gap to the limit", error))


def _figure_3(run: Measured) -> Finding:
    def aurocs(run: Measured) -> dict[str, float]:
        return dict(run.by("variant", "Fig. 3", "AUROC", variant=["input only", "all layers"]))

    def gain(run: Measured) -> dict[str, float]:
        return {"gain of all layers": aurocs(run)["all layers"] - aurocs(run)["input only"]}

    return directed(run, gain, AUROC_NOISE, numbers("AUROC", aurocs(run)))


def _figure_6(run: Measured) -> Finding:
    ours = run.by("variant", "slopes", "slope")
    theory = {variant: 1 if variant == "alone" else 1.5 for variant in ours.index}
    holds = all(abs(ours[name] - slope) <= 0.02 for name, slope in theory.items())
    return finding(NUMBERS, holds, numbers("power", ours, ".3f", theory))


def _proposition_1(run: Measured) -> Finding:
    both = {m: run.by("method", "Prop. 1", m, x=0.001) for m in ("mean", "variance")}
    holds = all(abs(each["RGPR"] / each["exact GP"] - 1) <= 0.001 for each in both.values())
    return finding(NUMBERS, holds, *(numbers(name, each, ".4f") for name, each in both.items()))


def _proposition_2(run: Measured) -> Finding:
    change = run.value("Prop. 2", "change")
    return finding(CONSTRUCTION, change == 0, numbers("largest change of a logit", change, "g"))


def _theorem_4(run: Measured) -> Finding:
    mmc = run.by(["variant", "x"], "rays", "MMC", inputs="4 classes")["RGPR"].iloc[-1]
    slope = run.value("log-log slopes", "slope", method="binary confidence - 1/2")
    holds = abs(mmc - 1 / 4) <= 0.001 and abs(slope + 0.5) <= 0.02
    tables = numbers("mean confidence", mmc, ".2%", 1 / 4), numbers("slope", slope, ".3f", -0.5)
    return finding(NUMBERS, holds, *tables)


def _lemma_5(run: Measured) -> Finding:
    share = run.by("x", "Lemma 5", "unsettled")
    last = share[share > 0].index.max()
    return finding(DIRECTION, last < 1e7, numbers("scale of the last kink", last, ".0e"))


_claim = partial(Claim, PAPER, synthetic=True)
CLAIMS = [
    _claim(
        "Fig. 1",
        "toy_classification",
        "A Bayesian ReLU network stays confident far from its data, and RGPR cures that.",
        "At radius 1e12, LLL's mean confidence is above 50 %, and with RGPR within 0.1 points of "
        "1/C.",
        _figure_1,
    ),
    _claim(
        "Fig. 2",
        "kernel",
        "Ever more random ReLUs add up to a Gaussian process with the cubic spline kernel.",
        "The standard deviation of K ReLUs approaches the kernel's as K grows, to 1 % at K = 200.",
        _figure_2,
    ),
    _claim(
        "Fig. 3",
        "toy_classification",
        "On the hidden layers, the added variance follows the shape of the data.",
        "The added variance tells the data from the rest of the picture better on all layers than "
        "on the input alone.",
        _figure_3,
    ),
    _claim(
        "Fig. 6",
        "toy_regression",
        "With RGPR, a regression's error bar grows faster than its prediction.",
        "Far away the error bar grows like |x| alone and |x|^1.5 with RGPR, to 0.02 in the power.",
        _figure_6,
    ),
    _claim(
        "Eq. 9",
        "kernel",
        "The covariance of K random ReLUs converges to the kernel.",
        "As for any such sum, the error falls as 1/K: its log-log slope is within 0.02 of −1.",
        partial(_slopes, {"error of K features": -1}),
    ),
    _claim(
        "Proposition 1",
        "kernel",
        "If the data lie close to the origin, the added ReLUs need no training.",
        "On fixed features, with the data shrunk to a thousandth, RGPR's mean and variance are "
        "within 0.1 % of the exact Gaussian process's.",
        _proposition_1,
    ),
    _claim(
        "Proposition 2",
        "toy_classification",
        "RGPR leaves the network's mean outputs as they were.",
        "No mean logit on the test set changes. RGPR only adds variance, so none can.",
        _proposition_2,
    ),
    _claim(
        "Proposition 3",
        "kernel",
        "With RGPR, the variance grows with the cube of the distance.",
        "The variance's log-log slope along rays is within 0.02 of 2 alone, and of 3 with RGPR.",
        partial(_slopes, {"variance, LLL": 2, "variance, LLL with RGPR": 3}),
    ),
    _claim(
        "Theorem 4",
        "kernel",
        "Far enough away, RGPR gives every class the same probability.",
        "At scale 1e10 confidence is within 0.1 points of 1/C. With two classes, its excess over ½ "
        "falls with a log-log slope within 0.02 of −½.",
        _theorem_4,
    ),
    _claim(
        "Lemma 5",
        "kernel",
        "Far enough along any ray, a ReLU network is linear.",
        "On 200 rays, no ReLU switches between the scales 1e7 and 1e10.",
        _lemma_5,
    ),
]
