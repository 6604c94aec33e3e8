"""The figures of the CNN+GP poster."""

from __future__ import annotations

import math

import pandas as pd
import seaborn as sns

from rgpr_lab.display import plots, tables

_SCORES = ("ERR", "MNLL", "ECE", "Brier")


def scores(results: pd.DataFrame, xlabel: str, title: str) -> None:
    """Figs. 1 and 3: the four scores against `x`, with a line for each method."""
    figure, axes = plots.panels(len(_SCORES), height=3.2)
    for ax, metric in zip(axes, _SCORES, strict=True):
        rows, last = results[results["metric"] == metric], ax is axes[-1]
        looks = {"hue": "method", "style": "method", "markers": True, "dashes": False}
        sns.lineplot(rows, x="x", y="value", palette=plots.COLOURS, legend=last, ax=ax, **looks)
        ax.set(xlabel=xlabel, xticks=rows["x"].unique())
        if rows["value"].max() > 3 * rows["value"].min():  # or one weak method hides the others
            plots.plain_log(ax.yaxis)
        else:
            ax.set_ylim(0, 1.1 * rows["value"].max())
        plots.name_axis(ax.yaxis, metric)
        ax.margins(x=0.1)
    sns.move_legend(axes[-1], "upper left", bbox_to_anchor=(1, 1), frameon=False, title=None)
    plots.finish(figure, title, results)


def learning(results: pd.DataFrame) -> None:
    """The validation NLL after each epoch, in a panel for each keep probability."""
    keeps = [variant for variant in results["variant"].unique() if variant != "alone"]
    figure, axes = plots.panels(1 + len(keeps), height=3.2, sharey=True)
    titles = {"alone": "without dropout"} | {keep: keep for keep in keeps}
    looks = {"hue": "method", "hue_order": results["method"].unique(), "palette": plots.COLOURS}
    for ax, (variant, title) in zip(axes, titles.items(), strict=True):
        rows = results[results["variant"] == variant]
        sns.lineplot(rows, x="x", y="value", legend=ax is axes[-1], ax=ax, **looks)
        ax.set(title=title, xlabel="epoch")
        ax.locator_params(axis="x", integer=True, nbins=5)
    plots.plain_log(axes[0].yaxis)
    axes[0].set_ylabel("validation NLL")
    sns.move_legend(axes[-1], "upper left", bbox_to_anchor=(1, 1), frameon=False, title=None)
    plots.finish(figure, f"learning curves, on {results['inputs'].iloc[0]}", results)


def final_scores(results: pd.DataFrame) -> None:
    """A table of one run's scores at its largest training size, with their bootstrap intervals."""
    rows = results[results["experiment"] == "Fig. 1"]
    rows = rows[(rows["x"] == rows["x"].max()) & rows["metric"].isin(_SCORES)]
    keys = ["method", "variant", "x", "metric", "parameters"]
    margins = results[results["experiment"] == "bootstrap"].set_index(keys)["value"]
    rows = rows.join(margins.rename("error"), on=keys)
    names = rows["method"] + (", " + rows["variant"]).where(rows["variant"] != "alone", "")
    tables.show(
        rows.assign(method=names),
        ["method"],
        ["metric"],
        caption=f"On {rows['inputs'].iloc[0]}, at the largest training size.",
        plus_minus="A value with ± has its 95 % bootstrap interval.",
    )


def reliability(results: pd.DataFrame, methods: list[str]) -> None:
    """Accuracy against confidence. A dot's area shows how many test images its bin holds."""
    results = results[results["method"].isin(methods)]
    methods = [method for method in methods if method in set(results["method"])]
    figure, axes = plots.panels(len(methods), height=3.2, sharey=True)
    for ax, method in zip(axes, methods, strict=True):
        bins = results[results["method"] == method].pivot(index="x", columns="metric")["value"]
        dots = bins["confidence"], bins["accuracy"]
        ece = (bins["share"] * (dots[1] - dots[0]).abs()).sum()
        ax.plot([0, 1], [0, 1], color="black", linewidth=0.8)
        size, colour = 4 + 300 * bins["share"], plots.COLOURS[method]
        ax.scatter(*dots, size, color=colour, alpha=0.8, clip_on=False)
        ax.set_title(f"{method}\nECE {100 * ece:.1f} %", pad=10)
        ax.set(xlabel="confidence", xlim=(0, 1), ylim=(0, 1), xticks=[0, 0.5, 1])
        plots.percent(ax.xaxis)
    plots.name_axis(axes[0].yaxis, "accuracy")
    plots.finish(figure, "how often each model is right, against how sure it is", results)


def entropies(results: pd.DataFrame) -> None:
    """Fig. 4: the share of inputs whose predictive entropy is at most `x`."""
    figure, axes = plots.panels(2, sharey=True)
    for ax, (inputs, rows) in zip(axes, results.groupby("inputs", sort=False), strict=True):
        looks = {"hue": "method", "palette": plots.COLOURS, "legend": ax is axes[-1]}
        sns.lineplot(rows, x="x", y="value", ax=ax, **looks)
        ax.set(title=inputs, xlabel="entropy in nats", ylabel="share of images at or below")
        ax.set(xlim=(0, math.log(10)), ylim=(0, 1.02))
        plots.percent(ax.yaxis)
    sns.move_legend(axes[-1], "upper left", bbox_to_anchor=(1, 1), frameon=False, title=None)
    plots.finish(figure, "how unsure each model is of digits, and of other things", results)


def far_away(results: pd.DataFrame, classes: int) -> None:
    """Mean confidence on noise against its scale."""
    figure, (ax,) = plots.panels(1)
    figure.set_figwidth(7.5)
    plots.curves(ax, results, "MMC", legend=True)
    ax.set(xscale="log", xlabel="scale of the noise", ylabel="mean confidence", ylim=(0, 1.03))
    plots.uniform(ax, classes)
    plots.finish(figure, "confidence on ever larger noise, with and without RGPR", results)


def kernel_error(results: pd.DataFrame) -> None:
    """The error of ΦΦᵀ against the number of features, for each input width."""
    figure, axes = plots.panels(results["inputs"].nunique(), sharey=True)
    palette = {"RF": plots.COLOURS["CNN+GP (RF)"], "SORF": plots.COLOURS["CNN+GP (SORF)"]}
    for ax, (inputs, rows) in zip(axes, results.groupby("inputs", sort=False), strict=True):
        sns.lineplot(rows, x="x", y="value", hue="method", palette=palette, marker="o", ax=ax)
        ax.set(title=inputs, xscale="log", yscale="log", xlabel="features N")
        ax.set(ylabel="relative error of ΦΦᵀ")
        ax.legend(frameon=False)
    plots.finish(figure, "the error of the random features' kernel, by their number", results)
