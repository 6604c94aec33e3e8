"""The RGPR paper's propositions and toy figures, which need no benchmark."""

from __future__ import annotations

from functools import partial

from rgpr.paper.claims.verdicts import PAPER, Claim, Finding, Measured, listed


def _slopes(theory: dict[str, float], run: Measured) -> Finding:
    ours = run.by("method", "log-log slopes", "slope", method=[*theory])
    holds = all(abs(ours[name] - slope) <= 0.02 for name, slope in theory.items())
    texts = [", then ".join(f"{slope:.4g}" for slope in each) for each in (theory.values(), ours)]
    return Finding(f"slope {texts[0]}", f"slope {texts[1]}", holds)


def _figure_1(run: Measured) -> Finding:
    far = run.by("variant", "Fig. 1", "MMC", x=1e12)
    holds = far["alone"] > 0.5 and abs(far["RGPR"] - 1 / 4) <= 0.001
    return Finding("confident far away, but not with RGPR", f"MMC: {listed(far)}", holds)


def _figure_2(run: Measured) -> Finding:
    error = run.by("x", "Fig. 2", "gap").rename(lambda count: f"K = {count:.0f}:")
    holds = error.is_monotonic_decreasing and error.iloc[-1] <= 0.01
    return Finding("the band tends to the kernel's", f"gap: {listed(error)}", holds)


def _figure_3(run: Measured) -> Finding:
    ours = run.by("variant", "Fig. 3", "AUROC", variant=["input only", "all layers"])
    holds = ours["all layers"] > ours["input only"]
    return Finding("hidden layers follow the data's shape", f"AUROC: {listed(ours)}", holds)


def _figure_6(run: Measured) -> Finding:
    ours = run.by("variant", "slopes", "slope")
    holds = abs(ours["alone"] - 1) <= 0.02 and (abs(ours.drop("alone") - 1.5) <= 0.02).all()
    return Finding("alone 1, RGPR 1.5", listed(ours, ".3f"), holds)


def _proposition_1(run: Measured) -> Finding:
    both = {m: run.by("method", "Prop. 1", m, x=0.001) for m in ("mean", "variance")}
    gaps = {name: abs(each["RGPR"] / each["exact GP"] - 1) for name, each in both.items()}
    holds = max(gaps.values()) <= 0.001
    return Finding("equal for small data", f"relative gap: {listed(gaps, '.0e')}", holds)


def _proposition_2(run: Measured) -> Finding:
    change = run.value("Prop. 2", "change")
    return Finding("unchanged", f"the largest change is {change:g}", change == 0)


def _theorem_4(run: Measured) -> Finding:
    mmc = run.by(["variant", "x"], "rays", "MMC", inputs="4 classes")["RGPR"].iloc[-1]
    slope = run.value("log-log slopes", "slope", method="binary confidence - 1/2")
    holds = abs(mmc - 1 / 4) <= 0.001 and abs(slope + 0.5) <= 0.02
    return Finding("confidence 0.25, slope −0.5", f"confidence {mmc:.4f}, slope {slope:.3f}", holds)


def _lemma_5(run: Measured) -> Finding:
    share = run.by("x", "Lemma 5", "unsettled")
    last = share[share > 0].index.max()
    return Finding("a last kink on every ray", f"the last is near α = {last:.0e}", last < 1e7)


_claim = partial(Claim, PAPER, synthetic=True)
CLAIMS = [
    _claim(
        "Fig. 1",
        "toy_classification",
        "At radius 1e12, LLL's MMC is above 50 %, and with RGPR within 0.1 points of 1/C.",
        _figure_1,
    ),
    _claim(
        "Fig. 2",
        "kernel",
        "The standard deviation of K ReLUs approaches the kernel's as K grows, to 1 % at K = 200.",
        _figure_2,
    ),
    _claim(
        "Fig. 3",
        "toy_classification",
        "The residual variance tells the data from the rest of the picture better on all layers "
        "than on the input alone.",
        _figure_3,
    ),
    _claim(
        "Fig. 6",
        "toy_regression",
        "Far away the error bar grows like |x| alone and |x|^1.5 with RGPR, to 0.02 in the power.",
        _figure_6,
    ),
    _claim(
        "Eq. 9",
        "kernel",
        "The finite covariance's error falls as 1/K: its log-log slope is within 0.02 of −1.",
        partial(_slopes, {"error of K features": -1}),
    ),
    _claim(
        "Proposition 1",
        "kernel",
        "On fixed features, with the data shrunk to a thousandth, RGPR's mean and variance are "
        "within 0.1 % of the exact GP's.",
        _proposition_1,
    ),
    _claim(
        "Proposition 2",
        "toy_classification",
        "RGPR changes no mean logit on the test set.",
        _proposition_2,
    ),
    _claim(
        "Proposition 3",
        "kernel",
        "The variance's log-log slope along rays is within 0.02 of 2 alone, and of 3 with RGPR.",
        partial(_slopes, {"variance, LLL": 2, "variance, LLL with RGPR": 3}),
    ),
    _claim(
        "Theorem 4",
        "kernel",
        "At scale 1e10 confidence is within 0.001 of 1/C, and with two classes its excess falls "
        "with a log-log slope within 0.02 of −½.",
        _theorem_4,
    ),
    _claim(
        "Lemma 5",
        "kernel",
        "On 200 rays, no ReLU switches between the scales 1e7 and 1e10.",
        _lemma_5,
    ),
]
