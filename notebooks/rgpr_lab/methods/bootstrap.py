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
_STEPS = 1000  # of the ROC curve, at positions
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


def auroc_leads_by_input(
    novelty: Mapping[str, Tensor], strange: Tensor, owners: Tensor, seed: int
) -> Intervals:
    """The lead in AUROC at positions. Those of one input are not independent, so inputs are drawn.

    Args:
        novelty: Each method's, (positions,).
        strange: True at the outliers.
        owners: The number of each position's input.
        seed: Of the draws.
    """
    inputs, aurocs = int(owners.max()) + 1, {}
    weights = _weights(inputs, torch.Generator().manual_seed(seed))
    for name, scores in novelty.items():
        # There may be millions of positions, so each input counts how many it has in each bin.
        edges = scores.sort().values[:: -(-len(scores) // _STEPS)].contiguous()
        where = strange.long(), owners, torch.searchsorted(edges, scores)
        counts = torch.zeros(2, inputs, _STEPS + 1).index_put_(where, torch.ones(()), True)
        usual, unusual = functional.normalize(weights @ counts, p=1, dim=2)
        aurocs[name] = (unusual * (usual.cumsum(dim=1) - usual / 2)).sum(dim=1)
    return _leads(aurocs)


def mean_leads(scores: Mapping[str, Tensor], seed: int) -> Intervals:
    """The lead in the mean of any score, (rows,), of which more is better."""
    rows = len(next(iter(scores.values())))
    weights = _weights(rows, torch.Generator().manual_seed(seed))
    return _leads({name: weights @ each.float() for name, each in scores.items()})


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
