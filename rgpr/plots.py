"""Two figures for your own data. They need matplotlib, from the extra `plots`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rgpr import metrics
from rgpr.checks import require_extra
from rgpr.prediction import Prediction

require_extra("plots", "rgpr.plots", "matplotlib")

import matplotlib.pyplot as plt  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402

__all__ = ["novelty", "reliability"]

_COLOURS = ("#0173b2", "#d55e00", "#029e73", "#cc78bc", "#de8f05", "#56b4e9")  # colour-blind safe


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
    low, edge, high = (usual[round(share * (len(usual) - 1))].item() for share in (0, 0.95, 0.99))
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


def _scores(values: Prediction | metrics.Values) -> Tensor:
    given = values.novelty if isinstance(values, Prediction) else values
    scores = torch.as_tensor(given).detach().cpu().double()
    if scores.ndim != 1 or not len(scores) or scores.isnan().any():
        raise ValueError(
            f"novelty() takes a prediction, or one score per row without NaN, not a shape of "
            f"{tuple(scores.shape)}."
        )
    return scores.sort().values


def _percent(share: float, _: object) -> str:
    return f"{100 * share:.4g} %"


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(4.4, 3.4), layout="constrained")[1] if ax is None else ax
