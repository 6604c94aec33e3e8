"""The measures behind radial taps. Each gives a number for each row, and higher is stranger."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.intake.passes import Pass
from rgpr.outputs import class_logits
from rgpr.records import Record
from rgpr.sums.whitening import Whitening

EDGE = 2.0  # A fence starts at this distance.
_WIDEST = 4096  # So many numbers of a summary are read.


def length(rows: Tensor) -> Tensor:
    """Of each row, (n, 1)."""
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)  # type: ignore[no-any-return]


def thinned(rows: Tensor, most: int = _WIDEST) -> Tensor:
    """Of more than `most` columns, every second or third."""
    return rows if rows.shape[1] <= most else rows[:, :: math.ceil(rows.shape[1] / most)]


def direction(summary: Tensor, shortest: float) -> Tensor:
    """At length 1. Shorter rows than `shortest` fade out, or they would jump at zero.

    A table's columns have units of their own, and so no joint length. Its `shortest` is 0.
    """
    summary = thinned(summary)
    return summary / length(summary).clamp(shortest, 3e38) if shortest else summary


class Direction(Record):
    """How strange a summary's direction is for the predicted class, as in Mahalanobis++.

    A ReLU network answers strange inputs with small activations, which would look central. So the
    summary is scaled to length 1 before it is whitened.
    """

    whitening: Whitening
    shortest: float

    def unit(self, summary: Tensor) -> Tensor:
        return direction(summary, self.shortest)

    def distance(self, unit: Tensor, classes: Tensor | None) -> Tensor:
        return length(self.whitening(unit, classes))


class Clusters(Record):
    """The distance to the nearest of many small clusters of the training rows' features.

    It needs no classes, and nearly matches a search for the nearest row. Unlike that search it
    stores no row, since each centre is the mean of several.
    """

    whitening: Tensor  # Of the rows' scatter about their centres.
    centres: Tensor  # They are whitened already, (clusters, k).

    def unit(self, summary: Tensor) -> Tensor:
        return functional.normalize(thinned(summary))

    def distance(self, unit: Tensor, classes: Tensor | None) -> Tensor:
        # Squared lengths lose their digits far from the origin, so we move it among the centres.
        middle = self.centres.mean(dim=0)
        z, centres = unit @ self.whitening - middle, self.centres - middle
        nearest = torch.addmm(centres.square().sum(dim=1), z, centres.T, alpha=-2).argmin(dim=1)
        return length(z - centres.index_select(0, nearest))


class Fence(Record):
    """How far a tensor lies from the data's centre, where 1 is the farthest training example.

    It is the root mean square of the standardized values. An image or a sequence is standardized by
    channel, so the distance follows from its summary, at any size.
    """

    scale: Tensor
    shift: Tensor

    def __call__(self, summary: Tensor) -> Tensor:
        return length(torch.addcmul(self.shift, summary, self.scale))


class Evidence(Record):
    """Four signs that no class fits."""

    overall: Whitening  # Of the features' directions, as if there were one class.
    mean: Tensor  # Of the features.

    def __call__(self, logits: Tensor, features: Tensor, unit: Tensor, own: Tensor) -> list[Tensor]:
        """`unit` is the features' direction, and `own` its distance from the predicted class."""
        overall = length(self.overall(unit, None))
        relative = torch.addcmul(own * own, overall, overall, value=-1)  # Ren et al., 2021
        largest, predicted = logits.max(dim=1, keepdim=True)
        weak = logits.mean(dim=1, keepdim=True) - largest  # Hendrycks et al., 2022
        for_its_size = weak / length(features - self.mean).clamp(min=1e-30)  # Liu and Qin, 2024
        # The others' logsumexp is their largest less its log-probability, in fewer operations.
        others = logits.scatter(1, predicted, -1e30)
        rest = others.amax(dim=1, keepdim=True) - others.log_softmax(1).amax(dim=1, keepdim=True)
        return [relative, weak, for_its_size, rest - largest]


class Detectors(Record):
    """All measures of a model, by their taps."""

    distances: dict[str, Direction | Clusters]
    fences: dict[str, Fence]
    evidence: Evidence | None
    last: str  # The features, or else the tap that is nearest to the outputs.

    def __call__(self, seen: Pass) -> Tensor:
        """The distances, the fences and the evidence, side by side."""
        distances, evidence = [], []
        for name, detector in self.distances.items():
            unit = detector.unit(seen.taps[name])
            distances.append(detector.distance(unit, seen.predicted))
            if name == self.last and self.evidence is not None:
                logits = class_logits(seen.outputs)
                evidence = self.evidence(logits, seen.taps[name], unit, distances[-1])
        fences = [fence(seen.taps[name]) for name, fence in self.fences.items()]
        return torch.cat([*distances, *fences, *evidence], dim=1)

    def width(self) -> int:
        """How many measures those are."""
        return len(self.distances) + len(self.fences) + (0 if self.evidence is None else 4)

    def by_kind(self, columns: Tensor) -> tuple[Tensor, ...]:
        """Those three parts of the measures."""
        taps = len(self.distances)
        return columns.tensor_split([taps, taps + len(self.fences)], dim=1)
