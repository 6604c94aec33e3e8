"""Predictions at many positions: coloured words, and maps."""

from __future__ import annotations

from html import escape

import matplotlib as mpl
import pandas as pd
from matplotlib.colors import ListedColormap, LogNorm, to_hex
from matplotlib.patches import Patch

from rgpr import Prediction
from rgpr_lab.display import page, plots
from rgpr_lab.networks.dense import IGNORED, Part
from rgpr_lab.results import source

_P_VALUES = LogNorm(0.01, 1, clip=True)


def sentences(
    part: Part, found: Prediction, classes: list[str], about: pd.DataFrame, level: float
) -> None:
    """A few sentences of the part's first batch, whose prediction is `found`."""
    assert part.sentences is not None
    (_, labels), unknown, sets = part.batches[0], part.unknown[0], found.sets(level)
    starts, lines = (labels != IGNORED) | unknown, []
    order = sorted(range(len(labels)), key=lambda row: starts[row].sum().item() > 18)
    for row in [r for r in order if unknown[r].any()][:3] + [
        r for r in order if not unknown[r].any()
    ][:2]:
        boxes = []
        for (word, _), place in zip(part.sentences[row], starts[row].nonzero()[:, 0], strict=False):
            p = found.p_value[row, place].item()
            colour = to_hex(mpl.colormaps["Oranges"](0.65 * (1 - _P_VALUES(p))))
            tags = [name for name, keep in zip(classes, sets[row, place], strict=True) if keep]
            kept = " ".join(tags) if len(tags) < 4 else f"{len(tags)} tags"
            text = f"<u><b>{escape(word)}</b></u>" if unknown[row, place] else escape(word)
            looks = f"display: inline-block; margin: 2px; padding: 2px 6px; background: {colour}"
            small = f'<small style="color: inherit">p = {p:.2f}<br>{{{escape(kept)}}}</small>'
            boxes.append(
                f'<span style="{looks}; color: black; text-align: center">{text}<br>{small}</span>'
            )
        lines.append(f"<p>{''.join(boxes)}</p>")
    page.show(f"{''.join(lines)}<p><small>{escape(source(about))}</small></p>", source(about))


def maps(
    part: Part, found: Prediction, classes: list[str], about: pd.DataFrame, level: float
) -> None:
    """The two scenes of the part's first batch with the most unknown pixels."""
    (images, _), unknown = part.batches[0], part.unknown[0]
    rows, sizes = unknown.flatten(1).sum(dim=1).topk(2).indices, found.sets(level).sum(dim=-1)
    figure, axes = plots.panels(4, 2, height=2.5)
    palette, counts = (
        ListedColormap(plots.PALETTE[: len(classes)]),
        mpl.colormaps["cividis"].resampled(5),
    )
    for row, (image, guess, strange, size) in zip(rows, axes.reshape(2, 4), strict=True):
        image.imshow(images[row].permute(1, 2, 0))
        guess.imshow(
            found.labels[row],
            cmap=palette,
            vmin=-0.5,
            vmax=len(classes) - 0.5,
            interpolation="none",
        )
        p_values = strange.imshow(found.p_value[row], cmap="Oranges_r", norm=_P_VALUES)
        set_sizes = size.imshow(sizes[row], cmap=counts, vmin=-0.5, vmax=4.5, interpolation="none")
        for each, colour in ((image, "white"), (strange, "black")):
            each.contour(unknown[row].float(), [0.5], colors=colour, linewidths=1)
    titles = (
        "Image, with cars outlined",
        "Predicted class",
        "Novelty, as a p-value",
        f"Size of the {level:.0%} set",
    )
    for ax, title in zip(axes, titles, strict=False):
        ax.set_title(title)
    for ax in axes:
        ax.set_axis_off()
    figure.colorbar(p_values, ax=axes[6], location="bottom", shrink=0.8)
    bar = figure.colorbar(set_sizes, ax=axes[7], location="bottom", shrink=0.8)
    bar.set_ticks(range(5), labels=["0", "1", "2", "3", "4 or more"])
    patches = [Patch(color=palette(i), label=name) for i, name in enumerate(classes)]
    axes[5].legend(
        handles=patches,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=3,
        fontsize="x-small",
        frameon=False,
    )
    plots.finish(figure, "a segmenter that has no class for cars", about)
