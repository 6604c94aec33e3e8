"""By how much one method leads the others, with a 95 % interval.

Each is a paired bootstrap: the test rows are drawn again with repeats, and all methods are scored
on the same draw. The method that is compared with the others comes first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

Intervals = dict[str, list[float]]  # by the rival's name: the lower end and the upper
_RESAMPLES = 400
_BINS = 15  # as in `rgpr.metrics.ece`


def auroc_leads(
    inliers: Mapping[str, Tensor], outliers: Sequence[Mapping[str, Tensor]], seed: int
) -> Intervals:
    """The lead in mean AUROC over several sets of outliers.

    Args:
        inliers: Each method's novelty, (rows,), or (fits, rows) if it was fitted several times.
        outliers: The same for each set.
        seed: Of the draws.
    """
    generator, first = torch.Generator().manual_seed(seed), next(iter(inliers))
    own, *theirs = (_weights(each[first].shape[-1], generator) for each in (inliers, *outliers))
    aurocs = {}
    for name, fits in inliers.items():
        each = []
        for fit, scores in enumerate(torch.atleast_2d(fits)):
            usual, order = scores.sort()
            below = functional.pad(own[:, order].cumsum(dim=1), (1, 0))
            for found, weights in zip(outliers, theirs, strict=True):
                strange = torch.atleast_2d(found[name])[fit].contiguous()
                for side in ("left", "right"):  # so that a tie counts half
                    ranks = torch.searchsorted(usual, strange, side=side)
                    each.append((below[:, ranks] * weights).sum(dim=1))
        aurocs[name] = torch.stack(each).mean(dim=0)
    return _leads(aurocs)


def calibration_leads(
    probs: Mapping[str, Tensor], labels: Tensor, seed: int
) -> dict[str, Intervals]:
    """By how much the NLL and the ECE are lower.

    Args:
        probs: Each method's, (sets, rows, classes). The sets may be corrupted copies of the same
            images, so a row is always drawn from all sets together.
        labels: (sets, rows).
        seed: Of the draws.
    """
    sets, rows = labels.shape
    weights, nll, ece = _weights(rows, torch.Generator().manual_seed(seed)), {}, {}
    for name, each in probs.items():
        given = each.cpu().float()
        true = given.gather(2, labels[..., None])[..., 0].clamp(min=torch.finfo().tiny)
        confidence, predicted = given.max(dim=2)
        bins = (_BINS * confidence).ceil().long().clamp(1, _BINS) - 1
        gaps = confidence - (predicted == labels).float()
        by_bin = torch.zeros(rows, _BINS).scatter_add_(1, bins.T, gaps.T) / sets
        nll[name] = weights @ true.log().mean(dim=0)
        ece[name] = -(weights @ by_bin).abs().sum(dim=1)
    return {"NLL": _leads(nll), "ECE": _leads(ece)}


def _weights(rows: int, generator: torch.Generator) -> Tensor:
    """For each draw, the share of it that each row makes up."""
    drawn = torch.randint(rows, (_RESAMPLES, rows), generator=generator)
    return torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape)) / rows


def _leads(scores: dict[str, Tensor]) -> Intervals:
    """From each method's score in each draw, where higher is better."""
    ours, shares = scores.pop(next(iter(scores))), torch.tensor([0.025, 0.975])
    return {name: (ours - theirs).quantile(shares).tolist() for name, theirs in scores.items()}
