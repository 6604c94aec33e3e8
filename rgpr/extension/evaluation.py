"""`rgpr.evaluate`: whether a model helps on your own data, beside the usual simple rivals."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rgpr import metrics
from rgpr.decisions.calibration import Predicted
from rgpr.extension.score_table import Evaluation
from rgpr.intake.data.batches import Data
from rgpr.intake.data.inputs import Inputs, Rows
from rgpr.intake.network.hooks import Site
from rgpr.intake.network.masks import Masking
from rgpr.intake.network.recording import record
from rgpr.intake.passes import Batch, Pass
from rgpr.likelihoods import Classes, Likelihood, Numbers
from rgpr.model import Model
from rgpr.outputs import Gaussian
from rgpr.precision import EXACT
from rgpr.prediction import Prediction
from rgpr.predictor import Predictor
from rgpr.records import joined
from rgpr.torch_settings import shielded

Scores: TypeAlias = dict[str, dict[str, float]]
_NEIGHBOUR = 10  # kNN's k
_SEARCHED = 5000  # Of more rows, kNN searches a sample.
_JUDGED = 20  # A class needs so many test rows to be named as the worst.
_OF_PROBS = {
    "accuracy": metrics.accuracy,
    "NLL": metrics.nll,
    "ECE": metrics.ece,
    "Brier": metrics.brier,
}


def evaluate(
    model: Model,
    test: Data,
    outliers: Mapping[str, Data] | None = None,
    *,
    train: Data | None = None,
    level: float = 0.9,
) -> Evaluation:
    """Score a model on test data, and its `novelty` on outliers, beside the plain network.

    Args:
        model: Any fitted model.
        test: Inliers which it was not fitted, tuned or calibrated on. Without targets, only the
            detection of outliers is scored. Of outputs at many positions, a sample counts.
        outliers: Sets of inputs that it should find novel, by name.
        train: The rows among which kNN looks for neighbours. By default the other test rows.
            Of more than 5,000 it takes a sample.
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
    if outliers is not None and (not isinstance(outliers, Mapping) or "input_ids" in outliers):
        raise TypeError('outliers must name each set, as in outliers={"noise": data}.')
    predictor = model.ready("evaluate()")
    with shielded():
        runner = _Runner(predictor)
        inliers = runner.both(runner.rows(test, "optional"))
        table = _on_inliers(predictor, inliers, level)
        if outliers:
            detection = _on_outliers(runner, inliers, outliers, train)
            table = Evaluation(table.scores | detection.scores, table.notes + detection.notes)
    return table


class _Both(NamedTuple):
    """The model's prediction for some rows, and the plain network's pass if there is a network."""

    prediction: Prediction
    found: Predicted
    plain: Pass | None  # Its features have length 1.


class _Runner:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor, self._reader = predictor, predictor.reader
        self._heads: list[Site | None] = []

    def rows(self, data: Data, targets: str) -> Iterable[Rows]:
        return self._reader.rows(data, "Evaluating", targets, self.predictor.usual_batch())

    def both(self, examples: Iterable[Rows]) -> _Both:
        found, plain = [], []
        for x, rows, part in self.predictor.sampled(examples):
            found.append(part)
            if self._reader.networks:
                plain.append(self.plain(x)[rows])
        whole = joined(found)
        prediction = Prediction(whole.columns, self.predictor.about())
        return _Both(prediction, whole, joined(plain) if plain else None)

    def plain(self, x: Inputs) -> Pass:
        reader, is_encoder = self._reader, self._reader.likelihood.NAME is None
        with Masking() if reader.allow_dropout else nullcontext():
            if not self._heads:
                traced = record(reader.networks[0], x)
                lacks = is_encoder or traced.scores_choices or reader.schema.class_axis is not None
                self._heads = [None if lacks else traced.features]
            seen = Batch(x, reader.networks, reader, reader.place()).run(head=self._heads[0])
        features = seen.outputs if is_encoder else seen.features
        if features is not None:
            features = functional.normalize(EXACT(features)).float().nan_to_num(0)
        return Pass(EXACT(seen.outputs), features)


def _on_inliers(predictor: Predictor, both: _Both, level: float) -> Evaluation:
    likelihood, y = predictor.likelihood, both.found.targets
    if y is None:
        return Evaluation({}, [])
    if isinstance(likelihood, Numbers):
        return Evaluation(_of_numbers(likelihood, both, y, level), [])
    scores, notes = _of_logits(likelihood, both, y, level), []
    names = predictor.reader.schema.classes
    for name, (number, share) in _worst_classes(both.prediction, y, level).items():
        scores[f"{name}, worst class"] = {"model": share}
        notes.append(
            f"The worst class under {name!r} is {repr(names[number]) if names else number}, among "
            f"those with {_JUDGED} rows or more."
        )
    return Evaluation(scores, notes)


def _of_numbers(likelihood: Numbers, both: _Both, y: Tensor, level: float) -> Scores:
    found, means = both.prediction, {"model": both.prediction.mean}
    if both.plain is not None:
        means["network"] = both.plain.outputs
    nll = Numbers(found.noise_std).nll(found.mean[None], found.variance, y)
    scores = {
        "RMSE": {method: _mean((mean - y).square()) ** 0.5 for method, mean in means.items()},
        "NLL": {"model": nll.item()},
    }
    if found.calibrated:
        lower, upper = found.interval(level)
        scores[f"coverage at {100 * level:g}%"] = {"model": _mean((lower <= y) & (y <= upper))}
        scores[f"width at {100 * level:g}%"] = {"model": _mean(upper - lower)}
    return scores


def _of_logits(likelihood: Likelihood, both: _Both, y: Tensor, level: float) -> Scores:
    found, probs = both.prediction, {"model": both.prediction.probs}
    if both.plain is not None:
        own = likelihood.answers(Gaussian(both.plain.outputs), None, None)["probs"]
        probs["softmax" if y.ndim == 1 else "sigmoid"] = own
    if y.ndim == 2:  # Each of several labels is scored as a choice between two classes.
        probs = {name: torch.stack([1 - p, p], dim=2).flatten(0, 1) for name, p in probs.items()}
    scores = {
        name: {method: score(p, y.flatten().long()) for method, p in probs.items()}
        for name, score in _OF_PROBS.items()
    }
    scores["accuracy"]["model"] = _mean(found.labels == y)
    if found.calibrated:
        sets, inputs = found.sets(level), both.found.inputs
        true = functional.one_hot(y, sets.shape[1]) if y.ndim == 1 else y
        wanted, missed = (
            inputs.bincount(each.sum(dim=1).double()) for each in (true, true * ~sets)
        )
        shares = (missed / wanted.clamp(min=1))[inputs.unique()]  # A level is about their mean.
        scores[f"coverage at {100 * level:g}%"] = {"model": 1 - _mean(shares)}
        scores[f"set size at {100 * level:g}%"] = {"model": _mean(sets.sum(dim=1))}
    return scores


def _worst_classes(found: Prediction, y: Tensor, level: float) -> dict[str, tuple[int, float]]:
    """For each promise, the class that fares worst, and how well the promise is kept for it."""
    rows, classes = (torch.arange(len(y)), y) if y.ndim == 1 else y.nonzero().T
    counts, worst = classes.bincount(), {}
    if not (counts >= _JUDGED).any():
        return {}
    if found.calibrated:
        shares = classes.bincount(found.sets(level)[rows, classes].double()) / counts
        share, number = shares.where(counts >= _JUDGED, 2).min(dim=0)
        worst[f"coverage at {100 * level:g}%"] = int(number), share.item()
    if hasattr(found, "p_value"):
        shares = classes.bincount((found.p_value[rows] <= 0.05).double()) / counts
        share, number = shares.where(counts >= _JUDGED, -1).max(dim=0)
        worst["rejected at 5%"] = int(number), share.item()
    return worst


def _on_outliers(
    runner: _Runner, inliers: _Both, outliers: Mapping[str, Data], train: Data
) -> Evaluation:
    likelihood = runner.predictor.likelihood
    bank = None if inliers.plain is None else inliers.plain.features
    if bank is not None and train is not None:
        bank = torch.cat([runner.plain(x).features for x, _ in runner.rows(train, "ignored")])  # type: ignore[misc]
    in_bank = torch.tensor(False)
    if bank is not None:
        order = torch.randperm(len(bank), generator=torch.Generator().manual_seed(0))
        bank = bank[order < _SEARCHED]
        in_bank = order < _SEARCHED if train is None else in_bank
    usual, scores = _novelties(likelihood, inliers, bank, in_bank), {}
    for name, data in outliers.items():
        seen = runner.both(runner.rows(data, "ignored"))
        found = _novelties(likelihood, seen, bank, torch.tensor(False))
        for title, score in {"AUROC": metrics.auroc, "FPR@95": metrics.fpr95}.items():
            scores[f"{title}, {name}"] = {m: score(-usual[m], -found[m]) for m in found}
    notes = [
        "AUROC: how often an outlier looks more novel than an inlier; 50% is chance.",
        "FPR@95: the outliers let through when 95% of inliers are; lower is better.",
    ]
    if "kNN" in usual and train is None:
        notes.append("kNN looks among the other test rows. Pass train= to use the training rows.")
    return Evaluation(scores, notes)


def _novelties(
    likelihood: Likelihood, both: _Both, bank: Tensor | None, in_bank: Tensor
) -> dict[str, Tensor]:
    """Each method's score. A row that is `in_bank` is not its own neighbour."""
    found, plain = {"model": both.prediction.novelty}, both.plain
    if plain is not None and isinstance(likelihood, Classes):
        logits = plain.outputs.nan_to_num(0)
        if logits.shape[1] == 1:  # It is split evenly, so that neither class is the reference.
            logits = torch.cat([-logits, logits], dim=1) / 2
        found["softmax"] = likelihood.doubt({"probs": logits.softmax(dim=1)})
        found["energy"] = -logits.logsumexp(dim=1)
    if plain is not None and plain.features is not None and bank is not None and len(bank) > 1:
        k = min(_NEIGHBOUR, len(bank) - 1)
        nearest = torch.cat(
            [(rows @ bank.T).topk(k + 1).values for rows in plain.features.split(256)]
        )
        found["kNN"] = -nearest[:, k].where(in_bank, nearest[:, k - 1])
    return found


def _mean(values: Tensor) -> float:
    return values.double().mean().item()
