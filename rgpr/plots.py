"""Figures for your own data. They need matplotlib, from the extra `plots`."""

import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from rgpr import metrics
from rgpr.checks import name_rows, require_extra, share
from rgpr.prediction import Prediction

require_extra("plots", "rgpr.plots", "matplotlib")

import matplotlib.pyplot as plt  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402

__all__ = ["drift", "novelty", "reasons", "reliability"]

_COLOURS = ("#0173b2", "#d55e00", "#029e73", "#cc78bc", "#de8f05", "#56b4e9")  # colour-blind safe
_BARS = 12


def reliability(
    probs: metrics.Values,
    labels: metrics.Values,
    *,
    bins: int = 15,
    label: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Accuracy against confidence. A calibrated classifier lies on the diagonal.

    Each dot is one bin of confidence, and its area shows how many rows that holds. Call it again
    with the same `ax` to compare models.

    Args:
        probs: Class probabilities, (n, classes).
        labels: The true classes, (n,).
        bins: How many, of equal width.
        label: The model's name in the legend, which also gives its expected calibration error.
        ax: Where to draw; by default a new figure.

    Examples:
        >>> ax = rgpr.plots.reliability(model.predict(x).probs, y, label="rgpr.fit")
        >>> ax.figure.savefig("reliability.png")
    """
    found, error = metrics.reliability_bins(probs, labels, bins), metrics.ece(probs, labels, bins)
    ax = _axes(ax)
    if not ax.collections:
        ax.axline((0, 0), (1, 1), color="black", linewidth=0.8, zorder=0)
    colour, filled = _COLOURS[len(ax.collections) % len(_COLOURS)], found.counts > 0
    points = found.confidence[filled], found.accuracy[filled]
    name = f"{label}{': ' * bool(label)}ECE {100 * error:.1f} %"
    ax.plot(*points, color=colour, linewidth=1, label=name)
    ax.scatter(*points, s=6 + 200 * found.counts[filled] / found.counts.sum(), color=colour)
    ax.set(xlabel="confidence", ylabel="share that is right", xlim=(0, 1.04), ylim=(-0.02, 1.04))
    ax.xaxis.set_major_formatter(_percent)
    ax.yaxis.set_major_formatter(_percent)
    ax.legend(frameon=False, loc="upper left")
    return ax


def novelty(
    inliers: Prediction | metrics.Values,
    outliers: Prediction | metrics.Values | Mapping[str, Prediction | metrics.Values],
    *,
    ax: Axes | None = None,
) -> Axes:
    """For each threshold on the novelty, the share of each set that lies above it.

    A good detector has a threshold where the inliers' curve is low and the outliers' are high. The
    vertical line is the one that rejects 5 % of inliers.

    Args:
        inliers: A prediction, or its `novelty`, or any score that is higher for stranger inputs.
        outliers: The same for one set of outliers, or for several by name.
        ax: Where to draw; by default a new figure.

    Examples:
        >>> ax = rgpr.plots.novelty(model.predict(x), {"shifted": model.predict(x + 4)})
        >>> ax.figure.savefig("novelty.png")
    """
    usual = _scores(inliers)
    sets = outliers if isinstance(outliers, Mapping) else {"outliers": outliers}
    curves = {"inliers": usual}
    for name, values in sets.items():
        scores = _scores(values)
        curves[f"{name}: AUROC {100 * metrics.auroc(-usual, -scores):.1f} %"] = scores
    low, edge, high = (usual[round(part * (len(usual) - 1))].item() for part in (0, 0.95, 0.99))
    right = max(scores[-1].item() for scores in curves.values())
    right = min(right, high + 2 * (high - low)) if high > low else min(right, low + 1)
    ax = _axes(ax)
    for number, (name, scores) in enumerate(curves.items()):  # far outliers run off to the right
        steps = torch.cat([scores.new_tensor([low]), scores.clamp(low, right + 1)])
        colour = _COLOURS[(number - 1) % len(_COLOURS)] if number else "0.4"
        ax.step(
            steps,
            torch.linspace(1, 0, len(steps), device="cpu"),
            where="post",
            color=colour,
            label=name,
        )
    ax.axvline(edge, color="black", linewidth=0.8, zorder=0)
    ax.set(xlabel="threshold on the novelty", ylabel="share above it", ylim=(-0.02, 1.02))
    ax.yaxis.set_major_formatter(_percent)
    ax.set_xlim(low, right if right > low else low + 1)
    for text in ax.legend(fontsize="small", framealpha=0.85, edgecolor="none").get_texts():
        text.set_parse_math(False)
    return ax


def reasons(prediction: Prediction, level: float = 0.05, *, ax: Axes | None = None) -> Axes:
    """Why rows were flagged: a bar for each of the commonest reasons, with its first few rows.

    Args:
        prediction: Of a model from `rgpr.fit`.
        level: A row is flagged if its p-value is at most this.
        ax: Where to draw; by default a new figure.

    Examples:
        >>> ax = rgpr.plots.reasons(model.predict(x * torch.tensor([1.0, 3.0])))
        >>> ax.figure.savefig("reasons.png")
    """
    flagged = (prediction.p_value <= share("level", level, 0.05)) & prediction.valid
    reason = prediction.reason
    counts = dict(Counter(reason[flagged.numpy()]).most_common(_BARS))
    ax = _bars(counts, [_COLOURS[1]] * len(counts), ax)
    for place, name in enumerate(counts):
        own = flagged & torch.from_numpy(reason == name)
        rows = name_rows(own.reshape(len(own), -1).any(dim=1), most=3)
        ax.annotate(rows, (0, place), (4, 0), textcoords="offset points", va="center", size="small")
    total = f"{int(flagged.sum()):,} of {int(prediction.valid.sum()):,}"
    ax.set(xlabel=f"flagged at {_percent(level, None)}: {total}")
    ax.locator_params(axis="x", integer=True)
    return ax


def drift(prediction: Prediction, level: float = 0.01, *, ax: Axes | None = None) -> Axes:
    """The monitors with the least p-values. Those whose bars pass the line have drifted.

    Args:
        prediction: For one batch, from a calibrated RGPR.
        level: Where to draw the line.
        ax: Where to draw; by default a new figure.

    Examples:
        >>> ax = rgpr.plots.drift(model.predict(x * torch.tensor([1.0, 0.5])))
        >>> ax.figure.savefig("drift.png")
    """
    edge = -math.log10(share("level", level, 0.01))
    least = sorted(prediction.drift_by.items(), key=lambda item: item[1])[:_BARS]
    longest = 4 * max(edge, 2)  # Any smaller p-value is just as clear.
    lengths = {name: -math.log10(max(p_value, 10**-longest)) for name, p_value in least}
    ax = _bars(lengths, [_COLOURS[1] if p_value <= level else "0.7" for _, p_value in least], ax)
    ax.axvline(edge, color="black", linewidth=0.8)
    ax.set(xlabel="p-value", xlim=(0, longest))
    ax.locator_params(axis="x", integer=True, nbins=4)
    ax.xaxis.set_major_formatter(lambda length, _: f"{10**-length:.0g}")
    return ax


def _bars(lengths: Mapping[str, float], colours: list[str], ax: Axes | None) -> Axes:
    """From the top down. The names may be a user's own, and are never read as mathematics."""
    ax = _axes(ax)
    ax.barh(range(len(lengths)), list(lengths.values()), color=colours, alpha=0.6)
    ax.set_yticks(range(len(lengths)), list(lengths), parse_math=False)
    ax.set_ylim(max(len(lengths), 4) - 0.5, -0.5)
    return ax


def _scores(values: Prediction | metrics.Values) -> Tensor:
    given = values.novelty if isinstance(values, Prediction) else values
    scores = torch.as_tensor(given).detach().cpu().double()
    if scores.ndim != 1 or not len(scores) or scores.isnan().any():
        raise ValueError(
            f"novelty() takes a prediction, or one score per row without NaN, not a shape of "
            f"{tuple(scores.shape)}."
        )
    return scores.sort().values


def _percent(value: float, _: object) -> str:
    return f"{100 * value:.4g} %"


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(4.4, 3.4), layout="constrained")[1] if ax is None else ax
