"""`rgpr.fit` against its rivals. One pass of the network over each set serves them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import rgpr
from rgpr import metrics
from rgpr._core.context import evaluating
from rgpr._passes.data import batches
from rgpr._passes.record import Pass
from rgpr.evaluation import classifier_scores
from rgpr.paper.data.outliers import is_near
from rgpr.paper.methods import bootstrap, rivals
from rgpr.paper.results import Run
from rgpr.prediction import joined


def judge(
    run: Run,
    model: rgpr.RGPR,
    train: batches.Data,
    validation: tuple[batches.Data, batches.Data],
    test: batches.Data,
    outliers: Mapping[str, batches.Data],
) -> dict[str, rgpr.Prediction]:
    """Record how the model and each rival detect, and its test scores beside a temperature's.

    Args:
        run: The notebook's.
        model: What `rgpr.fit` returned.
        train: What it was fitted on. The rivals learn from the same.
        validation: Inliers, and outliers that only the rivals see, to choose their settings.
        test: Inliers.
        outliers: The evaluated sets, by name.

    Returns:
        The model's prediction for each set of outliers, and for "test set".
    """
    record: Callable[..., None] = partial(run.record, "rivals")
    layer: Any = model.base.network.get_submodule(model._term.plan.head or "")
    head = nn.Linear(layer.in_features, layer.out_features).requires_grad_(False)
    head.load_state_dict(layer.state_dict())
    see = partial(_see, model, head)
    (_, usual, targets), strange = see(validation[0]), see(validation[1])[1]
    others = rivals.fitted(*see(train)[1:], head, usual, strange)

    prediction, seen, labels = see(test)
    tempered = rgpr.TemperatureScaling(head).fit((usual.features, targets))
    for name, each in {
        "Temperature": tempered.predict(seen.features),
        "rgpr.fit": prediction,
    }.items():
        scores = classifier_scores(each.probs, labels)
        scores["accuracy"] = (each.labels == labels).double().mean().item()
        record(name, inputs="test set", **scores)
    predictions = {"test set": prediction}
    inliers, found = {"rgpr.fit": prediction.novelty} | rivals.novelty(others, seen), {}
    for title, data in outliers.items():
        predictions[title], seen, _ = see(data)
        found[title] = {"rgpr.fit": predictions[title].novelty} | rivals.novelty(others, seen)
        for name, novelty in found[title].items():
            auroc, fpr = (f(-inliers[name], -novelty) for f in (metrics.auroc, metrics.fpr95))
            record(name, inputs=title, AUROC=auroc, **{"FPR@95": fpr})
    for kind in ("near", "far"):
        near = {title: is_near(run.results["data"].iloc[-1], title) for title in found}
        sets = [each for title, each in found.items() if near[title] == (kind == "near")]
        leads = bootstrap.auroc_leads(inliers, sets, run.seed) if sets else {}
        for name, (lower, upper) in leads.items():
            run.record("lead", name, inputs=kind, lower=lower, upper=upper)
    return predictions


def _see(
    model: rgpr.RGPR, head: nn.Linear, data: batches.Data
) -> tuple[rgpr.Prediction, rivals.Seen, Tensor]:
    predictions, passes, targets = [], [], []
    with evaluating("Predicting"):
        for x, y in batches.examples(data, schema=model._reader.schema, optional=True):
            outputs, seen = model._read(model._term, x, None, 0)
            answer = partial(model._answer_for, outputs, seen)
            predictions.append(model._prediction(answer, model._decisions())[0])
            passes.append(seen.copied())
            targets.append(y)
    return joined(predictions), _for_rivals(model, head, Pass.joined(passes)), torch.cat(targets)


def _for_rivals(model: rgpr.RGPR, head: nn.Linear, seen: Pass) -> rivals.Seen:
    places: Any = model._term._places
    hidden = {name: tap.cpu().float() for name, tap in seen.taps.items() if places[name].tap.site}
    means = [tap.chunk(2, dim=1)[0] if places[name].pooled else tap for name, tap in hidden.items()]
    return rivals.Seen(means, hidden["features"], head(hidden["features"]))
