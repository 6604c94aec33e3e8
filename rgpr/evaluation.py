"""`rgpr.evaluate`: whether a model helps on your own data, beside the usual simple rivals."""

from __future__ import annotations

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rgpr import metrics
from rgpr._core.context import evaluating
from rgpr._core.precision import result
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.hooks import Site
from rgpr._passes.network.masks import Masking
from rgpr._passes.network.running import call_for_any_shape, features_and_outputs, forward, prepare
from rgpr._passes.network.tracing import trace
from rgpr.likelihoods.classes import doubt
from rgpr.likelihoods.numbers import gaussian_nll
from rgpr.likelihoods.outputs import Gaussian
from rgpr.model import Model
from rgpr.prediction import Prediction

_NEIGHBOUR = 10  # kNN's k
_JUDGED = 20  # test rows, from which a class may be named as the worst
_PLAIN_NUMBERS = ("NLL", "Brier", "RMSE", "set size", "width")


@dataclass(frozen=True)
class Evaluation:
    """Scores that print as a table. `pandas.DataFrame(evaluation.scores).T` is that table too.

    Attributes:
        scores: {score: {method: value}}, with shares as fractions. The methods are "model", and
            for the plain network "softmax" (in a regression "network"), "energy" and "kNN".
        notes: Sentences on how to read them.
    """

    scores: dict[str, dict[str, float]]
    notes: list[str]

    def __repr__(self) -> str:
        """The table, as text."""
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        )
        return "\n".join([*map(str.rstrip, lines), *self.notes])

    def _repr_html_(self) -> str:
        (_, *methods), *rows = ([html.escape(cell) for cell in row] for row in self._cells())
        head = "".join(f"<th>{name}</th>" for name in ["", *methods])
        start = '<th style="text-align: left">'
        body = "".join(
            f"<tr>{start}{name}</th><td>{'</td><td>'.join(cells)}</td></tr>"
            for name, *cells in rows
        )
        notes = html.escape(" ".join(self.notes))
        parts = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
        return f'<table class="dataframe">{parts}</table><p>{notes}</p>'

    def _cells(self) -> list[list[str]]:
        methods = list(dict.fromkeys(name for row in self.scores.values() for name in row))
        rows = [["", *methods]]
        for score, values in self.scores.items():
            form = "{:#.3g}" if score.startswith(_PLAIN_NUMBERS) else "{:.1%}"
            rows.append([score, *(form.format(values[m]) if m in values else "" for m in methods)])
        return rows


class _Seen(NamedTuple):
    prediction: Prediction
    outputs: Tensor | None  # the plain network's
    features: Tensor | None  # at unit length
    targets: Tensor | None
    owners: Tensor  # the input of each row


def evaluate(
    model: Model,
    test: batches.Data,
    outliers: Mapping[str, batches.Data] | None = None,
    *,
    train: batches.Data | None = None,
    level: float = 0.9,
) -> Evaluation:
    """Score a model on test data, and its `novelty` on outliers, beside the plain network.

    Args:
        model: Any fitted model.
        test: Inliers which it was not fitted, tuned or calibrated on. Without targets, only the
            detection of outliers is scored. Of outputs at many positions, a sample counts.
        outliers: Sets of inputs that it should find novel, by name.
        train: The rows among which kNN looks for neighbours. By default the other test rows.
        level: Of the sets or intervals of a calibrated model.

    Returns:
        A table that can be printed. Its `scores` has the numbers, by score and by method.

    Raises:
        TypeError: If `outliers` does not name its sets.
        ValueError: If the data are empty, hold NaN, or do not fit the network.

    Examples:
        >>> evaluation = rgpr.evaluate(model, test, {"far": 1000 * x}, train=train)
        >>> evaluation.scores["AUROC, far"]["model"] > 0.99  # print(evaluation) shows all scores
        True
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"evaluate takes a fitted model, as from rgpr.fit, not a {type(model).__name__}."
        )
    if outliers is not None and not (isinstance(outliers, Mapping) and "input_ids" not in outliers):
        raise TypeError('outliers must name each set, as in outliers={"noise": data}.')
    model._require_ready("evaluate()")
    with evaluating("Evaluating"):
        plain = _Plain(model)
        inliers = _see(model, plain, model._reader.examples(test, optional=True))
        scores, notes = _on_inliers(inliers, level), list[str]()
        for name, (share, note) in _worst_classes(inliers, level).items():
            scores[name], notes = {"model": share}, [*notes, note]
        bank = inliers.features
        if outliers and train is not None:
            passes = [plain(x)[1] for x in model._reader.inputs(train)]
            bank = (
                None if bank is None else torch.cat([each for each in passes if each is not None])
            )
        usual = _novelties(inliers, bank, among=train is None) if outliers else {}
        for name, data in (outliers or {}).items():
            seen = _see(
                model, plain, ((x, torch.empty(len(x), 0)) for x in model._reader.inputs(data))
            )
            found = _novelties(seen, bank, among=False)
            for title, score in {"AUROC": metrics.auroc, "FPR@95": metrics.fpr95}.items():
                scores[f"{title}, {name}"] = {m: score(-usual[m], -found[m]) for m in found}
    if outliers:
        notes.append("AUROC: how often an outlier looks more novel than an inlier; 50% is chance.")
        notes.append("FPR@95: the outliers let through when 95% of inliers are; lower is better.")
    if "kNN" in usual and train is None:
        notes.append("kNN looks among the other test rows. Pass train= to use the training rows.")
    return Evaluation(scores, notes)


def classifier_scores(probs: Tensor, labels: Tensor) -> dict[str, float]:
    """The usual scores of class probabilities on labelled data."""
    scores = {
        "accuracy": metrics.accuracy,
        "NLL": metrics.nll,
        "ECE": metrics.ece,
        "Brier": metrics.brier,
    }
    return {name: score(probs, labels) for name, score in scores.items()}


def _see(model: Model, plain: _Plain, examples: Iterator[tuple[Inputs, Tensor]]) -> _Seen:
    passes: list[list[Tensor | None]] = []

    def note(x: Inputs, rows: Tensor | slice) -> None:
        passes.append([None if each is None else each[rows] for each in plain(x)])

    prediction, targets, owners = model._predict_examples(examples, also=note)
    columns = (
        [each for each in column if each is not None] for column in zip(*passes, strict=True)
    )
    outputs, features = (torch.cat(column) if column else None for column in columns)
    return _Seen(prediction, outputs, features, targets, owners)


class _Plain:
    """Gives the user's network's outputs and unit-length features, as far as there are any."""

    def __init__(self, model: Model) -> None:
        self._networks, self._sites = model._reader.networks[:1], list[Site | None]()
        self._schema = model._reader.schema

    def __call__(self, x: Inputs) -> tuple[Tensor | None, Tensor | None]:
        if not self._networks:
            return None, None
        (network,) = self._networks
        if (axis := self._schema.class_axis) is not None:
            logits = call_for_any_shape(network, prepare(network, x))
            return result(logits.movedim(axis, -1).flatten(0, -2)), None
        if not self._schema.family.has_targets:
            return None, functional.normalize(result(forward(network, x))).float().nan_to_num(0)
        with Masking(lambda *_: None):  # a network for MC dropout may keep that on
            if not self._sites:
                traced = trace(network, x)
                self._sites = [None if traced.folded else traced.features]
            if self._sites[0] is None:
                return result(forward(network, x)), None
            features, outputs = features_and_outputs(network, self._sites[0], x)
        return result(outputs), functional.normalize(result(features)).float().nan_to_num(0)


def _on_inliers(seen: _Seen, level: float) -> dict[str, dict[str, float]]:
    found, outputs, _, y, owners = seen
    family, extras = found._family, dict[str, Tensor]()
    if y is None:
        return {}
    if family.HAS_NOISE:
        total = found.variance + found.noise_std.square()
        scores = {"RMSE": {"model": _rms(found.mean - y)}}
        scores["RMSE"] |= {} if outputs is None else {"network": _rms(outputs - y)}
        scores["NLL"] = {"model": gaussian_nll(y, found.mean, total).item()}
    else:
        probs, plain = {"model": found.probs}, "softmax" if family.HAS_CLASSES else "sigmoid"
        own = None if outputs is None else family.probs(Gaussian(outputs), None, None, None)
        probs |= {} if own is None else {plain: own}
        if not family.HAS_CLASSES:  # each label is scored as a choice between two classes
            probs = {
                name: torch.stack([1 - p, p], dim=2).flatten(0, 1) for name, p in probs.items()
            }
        each = {method: classifier_scores(p, y.flatten().long()) for method, p in probs.items()}
        each["model"]["accuracy"] = (found.labels == y).double().mean().item()
        scores = {name: {method: each[method][name] for method in each} for name in each["model"]}
    if found.calibrated and family.HAS_NOISE:
        lower, upper = found.interval(level)
        extras = {"coverage": (lower <= y) & (y <= upper), "width": upper - lower}
    elif found.calibrated:
        sets = found.sets(level)
        true = functional.one_hot(y, sets.shape[1]) if family.HAS_CLASSES else y
        wanted, missed = (owners.bincount(t.sum(dim=1).double()) for t in (true, true * ~sets))
        counted = owners.bincount() > 0  # a level is about each input's share, on average
        extras = {
            "coverage": 1 - (missed / wanted.clamp(min=1))[counted],
            "set size": sets.sum(dim=1),
        }
    for name, values in extras.items():
        scores[f"{name} at {100 * level:g}%"] = {"model": values.double().mean().item()}
    return scores


def _worst_classes(seen: _Seen, level: float) -> dict[str, tuple[float, str]]:
    """For each promise, how well it is kept for the class that fares worst, and a note on that."""
    found, y, events = seen.prediction, seen.targets, {}
    if y is None or not found._family.HAS_LOGITS:
        return {}
    rows, classes = (torch.arange(len(y)), y) if y.ndim == 1 else y.nonzero().T
    if found.calibrated:
        events[f"coverage at {100 * level:g}%"] = found.sets(level)[rows, classes], -1
    if hasattr(found, "p_value"):
        events["rejected at 5%"] = found.p_value[rows] <= 0.05, 1
    counts, worst = classes.bincount(), {}
    for name, (happened, sign) in events.items() if (counts >= _JUDGED).any() else ():
        shares = classes.bincount(happened.double()) / counts
        number = int((sign * shares).where(counts >= _JUDGED, -2).argmax())
        title = repr(found._classes[number]) if found._classes else number
        note = (
            f"The worst class under {name!r} is {title}, among those with {_JUDGED} rows or more."
        )
        worst[f"{name}, worst class"] = shares[number].item(), note
    return worst


def _novelties(seen: _Seen, bank: Tensor | None, *, among: bool) -> dict[str, Tensor]:
    """Each method's score. If the rows are `among` the bank's, each is not its own neighbour."""
    found = {"model": seen.prediction.novelty}
    if seen.outputs is not None and seen.prediction._family.HAS_CLASSES:
        logits = seen.outputs.nan_to_num(0)
        if logits.shape[1] == 1:  # split evenly, so that neither class is the reference
            logits = torch.cat([-logits, logits], dim=1) / 2
        found |= {"softmax": doubt(logits.softmax(dim=1)), "energy": -logits.logsumexp(dim=1)}
    if seen.features is not None and bank is not None and len(bank) > 1:
        k = min(_NEIGHBOUR, len(bank) - 1) + among
        nearest = ((rows @ bank.T).topk(k).values[:, -1] for rows in seen.features.split(256))
        found["kNN"] = -torch.cat([*nearest])
    return found


def _rms(errors: Tensor) -> float:
    return errors.square().mean().sqrt().item()
