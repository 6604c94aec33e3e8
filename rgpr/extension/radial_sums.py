"""Learning radial taps from the training passes."""

from dataclasses import replace

import torch
from torch import Tensor

from rgpr.extension.cells import CellSums
from rgpr.extension.detector_sums import ClusterSums, DirectionSums, FenceSums
from rgpr.extension.detectors import Clusters, Detectors, Direction, Evidence, length
from rgpr.extension.radial import Radial
from rgpr.extension.views import Views, column_names
from rgpr.intake.passes import Pass
from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Plan, Tap
from rgpr.likelihoods import Numbers
from rgpr.precision import EXACT, Place
from rgpr.predictor import Predictor
from rgpr.records import placed
from rgpr.sums import wild
from rgpr.sums.moments import WIDE
from rgpr.sums.rare import distinct

_LACKING = 0.25  # The data may lack this share of a head's classes.
_FEWEST = 64  # So many held-out rows are needed to stand in for the training rows.
_OFFSET = 1.0  # Held-out rows whose mean lies so many deviations off are unlike the training rows,
_BY_CHANCE = 4.0  # unless chance explains that. It is allowed so many times its usual square.


class RadialSums:
    """Learns the detectors. Each hidden tap and each table gets a distance.

    Each input and the last tap get a fence, since a direction forgets the size of the activations.
    """

    def __init__(self, base: Predictor, plan: Plan) -> None:
        self.plan, self.last = plan, plan.last()
        self._classes, self._schema = base.exclusive_classes(), base.reader.schema
        self._sizes: dict[str, int] = {}
        self._directions: dict[str, DirectionSums] = {}
        self._fences: dict[str, FenceSums] = {}
        self._views, self._cells = Views({}), CellSums()
        self._predicted = torch.zeros(self._classes, dtype=torch.bool)
        self._rows = 0
        # A regression's features have no clusters to find.
        wanted = bool(plan.hooks()) and not isinstance(base.likelihood, Numbers)
        self._clusters = ClusterSums() if wanted else None

    def keep(self, tap: Tap, h: Activations) -> Tensor:
        """The tap's summary. The first batch also shows what kind of tap it is."""
        summary = h.summary()
        if tap.name not in self._sizes:
            self._start(tap, summary.shape[-1], h.has_positions)
        tap.require_size(summary.shape[-1], self._sizes[tap.name])
        return summary

    def _start(self, tap: Tap, size: int, pooled: bool) -> None:
        self._sizes[tap.name] = size
        is_input, is_last = tap.site is None, tap.name == self.last
        if is_input and not pooled:
            names = column_names(tap.name, self._schema.columns.get(tap.name), size)
            self._views = Views(self._views.columns | {tap.name: names})
        is_table = is_input and size < WIDE and (is_last or not pooled)
        if is_input or is_last:
            self._fences[tap.name] = FenceSums(pooled=pooled, is_input=is_input)
        only_clusters = is_last and self._clusters is not None and not self._classes
        if (is_table or is_last or not is_input) and not only_clusters:
            self._directions[tap.name] = DirectionSums(self._classes, is_table=is_table)

    def add(self, seen: Pass) -> None:
        self._rows += len(seen.outputs)
        for name, directions in self._directions.items():
            directions.add(seen.taps[name], seen.predicted)
        for name, fence in self._fences.items():
            fence.add(seen.taps[name])
        for table in self._views.tables(seen):
            self._cells.add(table)
        if self._clusters is not None:
            self._clusters.add(seen.taps[self.last])
        if seen.predicted is not None:
            self._predicted[seen.predicted.cpu()] = True

    def finished(self) -> Radial:
        """Class means and class evidence mislead if the data have only some of a head's classes.

        The head is just as sure of the others. Clusters serve then, as they do without classes.
        """
        names = [tap.name for tap in self.plan.taps]
        lacking = not self._classes or (~self._predicted).float().mean() > _LACKING
        # Weak logits of two classes only say that a row lies between them, as at an object's edge.
        has_evidence = self._classes > 2 and self._schema.class_axis is None
        distances: dict[str, Direction | Clusters] = {}
        evidence = None
        for name in names:
            if name == self.last and self._clusters is not None and lacking:
                distances[name] = self._clusters.finished()
            elif name in self._directions:
                wanted = name == self.last and has_evidence
                distances[name], overall = self._directions.pop(name).finished(overall=wanted)
                if wanted:
                    evidence = Evidence(overall[0], self._fences[name].columns.mean)
        fences = {name: self._fences[name].finished() for name in names if name in self._fences}
        sizes = {name: self._sizes[name] for name in names}
        views = replace(self._views, cells=self._cells.finished() if self._views.columns else None)
        return Radial(
            self.plan, None, sizes, Detectors(distances, fences, evidence, self.last), views
        )

    def adapted(self, taps: Radial, held_out: Pass) -> Radial:
        """With the held-out rows' statistics at each early tap where the training rows are unlike.

        A loader that adds noise to its images would make noise look ordinary. The last tap stays,
        since a network has learnt to treat its own training rows otherwise there.
        """
        distances = dict(taps.detectors.distances)
        for tap in self.plan.taps:
            if tap.site is not None and tap.name != self.last:
                distances[tap.name] = self._adapted(tap.name, distances[tap.name], held_out)
        return replace(taps, detectors=replace(taps.detectors, distances=distances))

    def _adapted(self, name: str, fitted: Direction | Clusters, seen: Pass) -> Direction | Clusters:
        seen = Pass(seen.taps[name], predicted=seen.predicted)
        detector = placed(fitted, Place(seen.outputs.dtype, seen.outputs.device))
        offsets = EXACT(detector.whitening(detector.unit(seen.outputs), seen.predicted))
        lengths = length(offsets)
        counts = distinct(lengths) & (lengths <= wild.ceiling(lengths))[:, 0]
        offsets = offsets[counts]
        if len(offsets) < _FEWEST:
            return fitted
        chance = offsets.var(dim=0).sum() * (1 / len(offsets) + 1 / self._rows)
        if offsets.mean(dim=0).square().sum() < _OFFSET + _BY_CHANCE * chance:
            return fitted
        sums, seen = DirectionSums(self._classes, is_table=False), seen[counts.nonzero()[:, 0]]
        sums.add(seen.outputs, seen.predicted)
        return sums.finished(overall=False)[0]
