"""Other post-hoc outlier detectors, as pytorch-ood implements them, at its default settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import rgpr
from rgpr import metrics
from rgpr._core.context import evaluating
from rgpr._passes.data import batches
from rgpr._passes.network.frozen import following
from rgpr._passes.network.running import features_and_outputs
from rgpr._passes.network.tracing import trace
from rgpr._passes.taps.plan import choose_taps
from rgpr._passes.taps.reading import TapReader
from rgpr._passes.taps.views import Activations
from rgpr.evaluation import classifier_scores
from rgpr.paper.results import Run

NAMES = ("Energy", "GEN", "KNN", "NNGuide", "Mahalanobis", "RMD", "MultiMahalanobis", "ViM", "fDBD")


def compare(
    run: Run,
    model: rgpr.RGPR,
    rivals: Rivals,
    validation: batches.Data,
    test: batches.Data,
    outliers: Mapping[str, batches.Data],
) -> dict[str, rgpr.Prediction]:
    """Record how the model and each rival detect, and its test scores beside a temperature's.

    Returns:
        The model's prediction for each set of outliers, and for "test set".
    """
    record: Callable[..., None] = partial(run.record, "rivals")
    tempered = rgpr.TemperatureScaling(model.base.network).fit(validation)
    for name, each in {"Temperature": tempered, "rgpr.fit": model}.items():
        prediction, labels, _ = each._predict_examples(each._reader.examples(test))
        assert labels is not None
        record(name, inputs="test set", **classifier_scores(prediction.probs, labels))
    predictions = {"test set": prediction}
    usual = {"rgpr.fit": prediction.novelty} | rivals.novelty(test)
    for title, data in outliers.items():
        predictions[title] = model.predict(data)
        novelty = {"rgpr.fit": predictions[title].novelty} | rivals.novelty(data)
        for name, scores in novelty.items():
            auroc, fpr = (score(-usual[name], -scores) for score in (metrics.auroc, metrics.fpr95))
            record(name, inputs=title, AUROC=auroc, **{"FPR@95": fpr})
    return predictions


def features_and_logits(network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """What the network's last layer reads, and what it returns."""
    network = following(network)
    with evaluating():
        head = trace(network, images[:2]).head("kNN")
        parts = [features_and_outputs(network, head, batch) for batch in images.split(128)]
    features, logits = map(torch.cat, zip(*parts, strict=True))
    return features, logits


class _Seen(NamedTuple):
    layers: list[Tensor]  # each channel's mean, where RGPR taps the network
    features: Tensor
    logits: Tensor


@contextmanager
def _in_float64() -> Iterator[None]:
    """For the rivals that invert a covariance, which they allocate in torch's default type.

    After a LayerNorm it is singular, and its inverse in float32 can be rounding noise.
    """
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Rivals:
    """All of `NAMES`, fitted in one pass of the network. None sees an outlier.

    ViM has no default for the size of its principal space, and gets half of the features.
    """

    def __init__(self, network: nn.Module, train: batches.Data) -> None:
        from pytorch_ood import detector

        self._data = rgpr.PointEstimate(network)._reader
        network = self._network = self._data.networks[0]
        with evaluating():
            first = next(self._data.inputs(train))
            self._head, taps = (
                trace(network, first).head("Rivals"),
                choose_taps(network, first, None, self._data.schema),
            )
        self._reader = TapReader(taps._replace(taps=[tap for tap in taps.taps if tap.site]))
        layer = network.get_submodule(self._head.module)
        head = nn.Linear(layer.in_features, layer.out_features).requires_grad_(False)  # type: ignore[arg-type]
        head.load_state_dict(layer.state_dict())
        seen, labels = self._see(train), torch.cat([y for _, y in self._data.examples(train)])
        on_features = {
            "KNN": detector.KNN(None),
            "NNGuide": detector.NNGuide(None, head),
            "ViM": detector.ViM(None, head.in_features // 2, head.weight, head.bias),
            "fDBD": detector.fDBD(None, head),
        }
        multi = detector.MultiMahalanobis([nn.Identity()] * len(seen.layers))
        plain, relative = detector.Mahalanobis(None), detector.RMD(None)
        with _in_float64():
            multi.fit_structured([layer.double() for layer in seen.layers], labels)
            plain.fit_features(seen.features.double(), labels)
            relative.fit_features(seen.features.double(), labels)
        self._scores: dict[str, Callable[[_Seen], Tensor]] = {
            "Energy": lambda new: detector.EnergyBased(None).predict_logits(new.logits),
            "GEN": lambda new: detector.GEN(None).predict_logits(new.logits),
            "Mahalanobis": lambda new: plain.predict_features(new.features.double()),
            "RMD": lambda new: relative.predict_features(new.features.double()),
            "MultiMahalanobis": lambda new: multi.predict_structured(
                [layer.double() for layer in new.layers]
            ),
        }
        for name, each in on_features.items():
            each.fit_features(seen.features, labels)
            self._scores[name] = lambda new, each=each: each.predict_features(new.features)  # type: ignore[misc]

    def novelty(self, data: batches.Data) -> dict[str, Tensor]:
        """Each rival's scores, (n,); higher is stranger. "Softmax" is 1 − the confidence."""
        seen = self._see(data)
        pieces = [
            _Seen([layer[rows] for layer in seen.layers], seen.features[rows], seen.logits[rows])
            for rows in torch.arange(len(seen.logits)).split(256)  # one rival is quadratic in them
        ]
        found = {name: torch.cat([*map(self._scores[name], pieces)]) for name in NAMES}
        return {"Softmax": 1 - seen.logits.double().softmax(dim=1).amax(dim=1)} | found

    def _see(self, data: batches.Data) -> _Seen:
        def means(_: int, h: Activations) -> Tensor:
            summary = h.summary()
            return (summary[:, : summary.shape[1] // 2] if h.has_positions else summary).clone()

        run = partial(features_and_outputs, self._network, self._head)
        with evaluating():
            passes = (
                self._reader.during(run, x, self._network, means) for x in self._data.inputs(data)
            )
            rows = [
                [t.cpu().float().clone() for t in (*ends, *taps.values())] for ends, taps in passes
            ]
        features, logits, *layers = map(torch.cat, zip(*rows, strict=True))
        return _Seen(layers, features, logits)
