"""Other post-hoc outlier detectors, as pytorch-ood implements them, each at its best setting."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr import metrics
from rgpr_lab.networks.activations import Seen

Score = Callable[[Seen], Tensor]  # higher is stranger
_TIED = 1e-4  # in AUROC


def fitted(
    train: Seen, labels: Tensor, head: nn.Linear, inliers: Seen, outliers: Seen
) -> dict[str, Score]:
    """Each rival, with the setting that best tells these validation inliers from these outliers.

    The settings on offer are those of pytorch-ood's own grids, which follow OpenOOD's.
    """
    from pytorch_ood import detector
    from sklearn.linear_model import LogisticRegression

    size, features = head.in_features, train.features

    def best(candidates: Iterator[Score]) -> Score:
        """Of settings that tie it takes the first, so that rounding does not choose among them."""
        found = {f: metrics.auroc(-_all(f, inliers), -_all(f, outliers)) for f in candidates}
        return next(f for f, auroc in found.items() if auroc >= max(found.values()) - _TIED)

    def on_features(each: Any, change: Callable[[Tensor], Tensor] = lambda f: f) -> Score:
        each.fit_features(change(features), labels)
        return lambda new: each.predict_features(change(new.features))

    def shaping(kind: Any) -> Iterator[Score]:
        for percentile in kind.hyperparameter_space["percentile"]:
            each = kind(None, lambda maps: head(maps.flatten(1)), percentile=percentile)
            if kind is detector.ReAct:
                each.fit_feature_maps(features[:5000], labels[:5000])
            yield partial(_on_maps, each)

    def gen(gamma: float, top: int) -> Score:
        return lambda new: detector.GEN(None, gamma, top).predict_logits(new.logits)

    with _in_float64():
        found = {
            "Mahalanobis": on_features(detector.Mahalanobis(None), Tensor.double),
            "Mahalanobis++": on_features(
                detector.Mahalanobis(None), lambda f: functional.normalize(f.double())
            ),
            "RMD": on_features(detector.RMD(None), Tensor.double),
        }
        layers = [
            detector.MultiMahalanobis([nn.Identity()]).fit_structured([each.double()], labels)
            for each in train.layers
        ]

    def by_layer(new: Seen) -> Tensor:
        pairs = zip(layers, new.layers, strict=True)
        return torch.stack([each.predict_structured([h.double()]) for each, h in pairs], 1).double()

    # The layers' weights come from a logistic regression, as in that method's own paper.
    usual, strange = _all(by_layer, inliers), _all(by_layer, outliers)
    both, spread = torch.cat([usual, strange]), usual.std(dim=0)
    regression = LogisticRegression(max_iter=1000)
    regression.fit((both - usual.mean(dim=0)) / spread, torch.arange(len(both)) >= len(usual))
    weights = torch.tensor(regression.coef_[0]).to(spread) / spread
    gammas, alphas = (
        detector.GEN.hyperparameter_space["gamma"],
        detector.NCI.hyperparameter_space["alpha"],
    )
    tops = sorted({min(top, head.out_features) for top in detector.GEN.hyperparameter_space["M"]})
    neighbours = [k for k in (1, 10, *detector.KNN.hyperparameter_space["k"]) if k < len(labels)]
    dimensions = sorted({size // 4, size // 2, 3 * size // 4})
    return found | {
        "MultiMahalanobis": lambda new: by_layer(new) @ weights,
        "Softmax": lambda new: 1 - new.logits.double().softmax(dim=1).amax(dim=1),
        "Energy": lambda new: detector.EnergyBased(None).predict_logits(new.logits),
        "GEN": best(gen(gamma, top) for gamma in gammas for top in tops),
        "KNN": best(on_features(detector.KNN(None, k)) for k in neighbours),
        "NNGuide": best(on_features(detector.NNGuide(None, head, k)) for k in (10, 100)),
        "ViM": best(on_features(detector.ViM(None, d, head.weight, head.bias)) for d in dimensions),
        "fDBD": on_features(detector.fDBD(None, head)),
        "NCI": best(on_features(detector.NCI(None, head, alpha)) for alpha in alphas),
        **{name: best(shaping(getattr(detector, name))) for name in ("ReAct", "ASH", "SCALE")},
    }


def novelty(rivals: dict[str, Score], seen: Seen) -> dict[str, Tensor]:
    """Each rival's scores, (n,)."""
    return {name: _all(score, seen) for name, score in rivals.items()}


def _all(score: Score, seen: Seen) -> Tensor:
    """ASH and SCALE can overflow on features that are not rectified, which counts as ordinary."""
    return torch.cat([*map(score, seen.pieces())]).double().nan_to_num(-1e300, 1e300, -1e300)


def _on_maps(each: Any, new: Seen) -> Tensor:
    return each.predict_feature_maps(new.features[..., None, None].clone())  # type: ignore[no-any-return]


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
