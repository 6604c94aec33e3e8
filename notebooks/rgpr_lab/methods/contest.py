"""`rgpr.fit` against its rivals. One pass of the network over each set serves all rivals."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import rgpr
from rgpr import metrics
from rgpr_lab.data.outliers import is_near
from rgpr_lab.methods import bootstrap, rivals
from rgpr_lab.methods.scores import classifier_scores
from rgpr_lab.networks import activations
from rgpr_lab.results import Run

# Images, a pair of images and labels, or a list of batches of keyword inputs and labels.
Data = Tensor | tuple[Tensor, Tensor] | list[tuple[dict[str, Tensor], Tensor]]


def judge(
    run: Run,
    network: nn.Module,
    model: rgpr.RGPR,
    train: Data,
    validation: tuple[Data, Data],
    test: Data,
    outliers: Mapping[str, Data],
) -> dict[str, rgpr.Prediction]:
    """Record how the model and each rival detect, and its test scores beside a temperature's.

    Args:
        run: The notebook's.
        network: In eval mode. Its last module with weights is its linear head.
        model: What `rgpr.fit` returned for it.
        train: What it was fitted on. The rivals learn from the same.
        validation: Inliers, and outliers that only the rivals see, to choose their settings.
        test: Inliers.
        outliers: The evaluated sets, by name.

    Returns:
        The model's prediction for each set of outliers, and for "test set".
    """
    record: Callable[..., None] = partial(run.record, "rivals")
    layer = [each for each in network.modules() if isinstance(each, nn.Linear)][-1]
    head = nn.Linear(layer.in_features, layer.out_features).requires_grad_(False)
    head.load_state_dict(layer.state_dict())

    def see(data: Data) -> activations.Seen:
        return activations.see(network, _inputs(data), model.layers or ())

    usual, strange = see(validation[0]), see(validation[1])
    others = rivals.fitted(see(train), _labels(train), head, usual, strange)

    prediction, seen, labels = model.predict(test), see(test), _labels(test)
    if not torch.allclose(head(seen.features), seen.logits, rtol=1e-2, atol=1e-2):
        raise ValueError("The rivals need the network's head: make it its last nn.Linear module.")
    tempered = rgpr.TemperatureScaling(head).fit((usual.features, _labels(validation[0])))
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
        predictions[title], seen = model.predict(data), see(data)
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


def _inputs(data: Data) -> list[Any]:
    if isinstance(data, list):
        return [inputs for inputs, _ in data]
    images = data[0] if isinstance(data, tuple) else data
    return list(images.split(activations.AT_ONCE))


def _labels(data: Data) -> Tensor:
    return torch.cat([labels for _, labels in data]) if isinstance(data, list) else data[1]
