"""The notebooks' figures: one colour per method, and one line style per variant, everywhere."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
import torch
from IPython.display import display
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from torch import Tensor
from torchvision.utils import make_grid

from rgpr_lab.data.datasets import Pair
from rgpr_lab.methods.bases import NAMES
from rgpr_lab.results import LABELS, is_share, over_seeds
from rgpr_lab.results import source as source

PALETTE = sns.color_palette("colorblind")
COLOURS = dict(zip(NAMES, (PALETTE[i] for i in (7, 5, 6, 8, 0, 2, 9, 1, 4, 3)), strict=True))
COLOURS |= {"CNN": COLOURS["MAP"], "GPDNN": PALETTE[3], "ConvGP": PALETTE[2]}
COLOURS |= {"CNN+GP (RF)": PALETTE[0], "CNN+GP (SORF)": PALETTE[9]}  # never beside Laplace
COLOURS |= {"rgpr.fit": PALETTE[3], "RGPR-LL": PALETTE[2], "RGPR-OOD": PALETTE[4]}
DASHES = {"alone": (3, 2), "RGPR": "", "RGPR, tuned": "", "RGPR, whitened and tuned": (1, 1)}

sns.set_theme("notebook", "ticks", PALETTE, font_scale=0.85, rc={"figure.dpi": 90})


def panels(
    columns: int, rows: int = 1, *, height: float = 3.0, **options: Any
) -> tuple[Figure, Any]:
    """A figure and its axes in one flat array."""
    size = (min(11.0, 4.4 * columns), height * rows)
    figure, axes = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    return figure, axes.ravel()


def label(method: str, variant: str) -> str:
    """Such as "LLL alone" or "LLL with RGPR"."""
    return f"{method} {variant.replace('RGPR', 'with RGPR')}"


def finish(figure: Figure, title: str, rows: pd.DataFrame | None = None) -> None:
    """Show a figure under `title`, with the run, data and network of `rows`, and an alt text."""
    origin, _, what = ("" if rows is None else source(rows)).partition(": ")
    title, width = f"{origin}: {title}" if origin else title, figure.get_figwidth()
    figure.suptitle(textwrap.fill(title, int(12 * width)), fontsize="medium", parse_math=False)
    if what:
        small = {"fontsize": "x-small", "color": "0.35", "parse_math": False}
        figure.supxlabel(textwrap.fill(what, int(17 * width)), **small)
    sns.despine(figure)
    parts = filter(None, (ax.get_title() or ax.get_ylabel() for ax in figure.axes))
    alt = " ".join(f"{title}. {'; '.join(dict.fromkeys(parts))}".split())
    display(figure, metadata={"image/png": {"alt": alt}})
    plt.close(figure)


def percent(axis: Axis) -> None:
    """Show fractions in percent, as the tables do."""
    axis.set_major_formatter(lambda value, _: f"{100 * value:.4g} %")


def plain_log(axis: Axis) -> None:
    """Make an axis logarithmic, with plain numbers."""
    assert axis.axes is not None
    axis.axes.set(**{f"{getattr(axis, 'axis_name')}scale": "log"})  # noqa: B009
    low, high = sorted(axis.get_view_interval())
    steps = ticker.LogLocator(subs=(1,) if high > 200 * low else (1, 2, 5))
    axis.set_major_locator(steps if high > 3 * low else ticker.AutoLocator())
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(ticker.NullFormatter())


def name_axis(axis: Axis, metric: str) -> None:
    """Label an axis with a metric, in the unit that the tables use."""
    axis.set_label_text(LABELS.get(metric, metric))
    if is_share(metric):
        percent(axis)


def thumbnails(axes: Axes, images: Tensor, title: str, *, stretch: bool = False) -> None:
    """The first four images, two by two; with `stretch`, each from its darkest to its brightest."""
    images = images[:4]
    if stretch:
        low, high = (end.view(-1, 1, 1, 1) for end in images.flatten(1).aminmax(dim=1))
        images = (images - low) / (high - low)
    axes.imshow(make_grid(images, nrow=2, pad_value=1).permute(1, 2, 0))
    axes.set_title(title, fontsize="small", parse_math=False)
    axes.set_axis_off()


def uniform(axes: Axes, classes: int) -> None:
    """Mark the confidence 1/C."""
    axes.axhline(1 / classes, color="black", linewidth=0.8, zorder=0)
    offset = (3, -11 if classes <= 10 else 3)  # in points: below the line, if there is room
    place = axes.get_yaxis_transform()
    axes.annotate(f"1/{classes}", (0, 1 / classes), offset, place, textcoords="offset points")


def curves(axes: Axes, results: pd.DataFrame, metric: str, *, legend: bool = False) -> None:
    """One metric against `x`: a line per method and variant, with the seeds' standard error."""
    rows = results[results["metric"] == metric]
    rows = rows.assign(line=list(map(label, rows["method"], rows["variant"])))
    looks = {
        "errorbar": "se",
        "palette": dict(zip(rows["line"], rows["method"].map(COLOURS), strict=True)),
        "dashes": {line: DASHES[v] for line, v in zip(rows["line"], rows["variant"], strict=True)},
    }
    sns.lineplot(rows, x="x", y="value", hue="line", style="line", legend=legend, ax=axes, **looks)
    name_axis(axes.yaxis, metric)
    if legend:
        sns.move_legend(axes, "upper left", bbox_to_anchor=(1, 1), frameon=False, title=None)


def plane(
    panes: Mapping[str, tuple[Callable[[Tensor], Tensor], float]],
    train: Pair,
    label: str,
    title: str,
    rows: pd.DataFrame | None = None,
    **shading: Any,
) -> None:
    """For each (function, half-width), shade the plane by the function, under the training data."""
    figure, axes = panels(len(panes), height=3.0)
    figure.set_figwidth(1 + 2.5 * len(panes))
    for ax, (name, (function, extent)) in zip(axes, panes.items(), strict=True):
        line = torch.linspace(-extent, extent, 150)
        values = function(torch.cartesian_prod(line, line)).view(150, 150).T
        image = ax.imshow(values, extent=[-extent, extent] * 2, origin="lower", **shading)
        ax.scatter(*train[0].T, c=np.array(PALETTE)[[1, 2, 3, 4]][train[1]], s=3)
        ax.set(xticks=[-extent, 0, extent], yticks=[-extent, 0, extent])
        for axis in (ax.xaxis, ax.yaxis):  # or a factor such as 1e6 would sit in the title
            axis.set_major_formatter("{x:,.4g}")
        ax.set(title=name, xlabel="$x_1$", ylabel="$x_2$" if ax is axes[0] else None)
    bar = figure.colorbar(image, ax=axes, label=label, shrink=0.7)
    if label.startswith("confidence"):
        percent(bar.ax.yaxis)
    finish(figure, title, rows)


def scaled_confidence(results: pd.DataFrame, classes: int) -> None:
    """Fig. 5: mean confidence ± one standard deviation over test images, against their scale."""
    figure, axes = panels(2, sharey=True)
    results = over_seeds(results)
    for ax, (link, rows) in zip(axes, results.groupby("inputs", sort=False), strict=True):
        curves(ax, rows, "MMC", legend=ax is axes[-1])
        for (method, _), line in rows.groupby(["method", "variant"]):
            wide = line.pivot(index="x", columns="metric", values="value")
            band = (wide["MMC"] + sign * wide["confidence std"] for sign in (-1, 1))
            ax.fill_between(wide.index, *band, color=COLOURS[method], alpha=0.15, linewidth=0)
        ax.set(xscale="log", xlabel="scale α", ylim=(0, 1.03), title=link)
        uniform(ax, classes)
    finish(figure, "confidence on test images that are multiplied by α", results)


def detection(results: pd.DataFrame) -> None:
    """Each detector's AUROC on each outlier set, as dots on one line per set."""
    rows = over_seeds(results[results["metric"] == "AUROC"])
    names = [
        label(*pair).removesuffix(" alone").strip()
        for pair in zip(rows["method"], rows["variant"], strict=True)
    ]
    rows = rows.assign(detector=names)
    figure, axes = panels(rows["inputs"].nunique(), height=3.4, sharey=True)
    palette = dict(zip(names, (COLOURS.get(m, "black") for m in rows["method"]), strict=True))
    for ax, (inputs, part) in zip(axes, rows.groupby("inputs", sort=False), strict=True):
        sns.scatterplot(
            part, x="value", y="detector", hue="detector", palette=palette, legend=False, ax=ax
        )
        ax.set(ylabel=None)
        name_axis(ax.xaxis, "AUROC")
        ax.locator_params(axis="x", nbins=3)
        ax.set_title(inputs, parse_math=False)  # it may be the name of a user's folder
        ax.margins(x=0.1)
        ax.grid(axis="y", linewidth=0.4)
    finish(figure, "how well each detector finds each set of outliers; right is better", results)


def rotation(results: pd.DataFrame, metrics: Sequence[str]) -> None:
    """Fig. 4: each metric against the angle, with the legend in the last cell of the grid."""
    figure, axes = panels(3, 2, height=2.6)
    for ax, metric in zip(axes, metrics, strict=False):
        curves(ax, results, metric, legend=metric == metrics[0])
        ax.set(xlabel="rotation in degrees", xticks=range(0, 181, 45))
    axes[0].get_legend().remove()
    axes[-1].legend(*axes[0].get_legend_handles_labels(), loc="center", frameon=False)
    axes[-1].set_axis_off()
    finish(figure, f"scores on {results['inputs'].iloc[0]} as they are rotated", results)
