"""The public calls whose outputs are recorded. Each returns a model, and inputs to predict.

To record the outputs of some calls anew: python -m tests.recorded.calls "fit on table" ...
Do so only for a call that is meant to change, and say why in the commit.
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from tests.recorded.problems import PROBLEMS

FILE = Path(__file__).with_name("outputs.json")
BRIEF = {"epochs": 2, "batch_size": 64, "lr": 0.002}
COLUMNS = """mean variance residual_variance probs labels confidence entropy noise_std novelty
p_value valid""".split()


def ensemble(network, likelihood):
    other = copy.deepcopy(network)
    next(other.parameters()).data *= 1.1
    return rgpr.Ensemble([network, other], likelihood)


EXACT = {  # these draw no random numbers
    "point": rgpr.PointEstimate,
    "temperature": rgpr.TemperatureScaling,
    "last layer": rgpr.LastLayerLaplace,
    "last layer, full": partial(rgpr.LastLayerLaplace, structure="full"),
    "last layer, diag": partial(rgpr.LastLayerLaplace, structure="diag"),
    "last layer, evidence": partial(rgpr.LastLayerLaplace, prior_precision="evidence"),
    "all layers, ggn": partial(rgpr.KroneckerLaplace, curvature="ggn"),
    "ensemble": ensemble,
}
# The sampled Kronecker predictive is absent, since its draws follow the signs of eigenvectors.
SAMPLED = {
    "all layers, fisher": rgpr.KroneckerLaplace,
    "dropout": rgpr.MCDropout,
}
TRAINED = {
    "swag": partial(rgpr.SWAG, samples=4),
    "svdkl": partial(rgpr.gp.SVDKL, grid_size=8),
    "gpdnn": partial(rgpr.gp.GPDNN, inducing_points=12),
    "bno": partial(rgpr.gp.BNO, inducing_points=6),
    "svgp": lambda _, likelihood: rgpr.gp.SVGP(likelihood, inducing_points=6),
    "convgp": lambda _, likelihood: rgpr.gp.ConvGP(likelihood, inducing_points=6, patch=7),
}
BASES = EXACT | SAMPLED | TRAINED


def fit(name, **options):
    network, train, validation, test, likelihood = PROBLEMS[name]()
    return rgpr.fit(network, train, validation, likelihood, **options), test


def fit_on_one_set(name):
    network, _, validation, test, likelihood = PROBLEMS[name]()
    return rgpr.fit(network, None, validation, likelihood), test


def fit_without_targets(name):
    network, train, validation, test, likelihood = PROBLEMS[name]()
    return rgpr.fit(network, train[0], validation[0], likelihood), test


def paper(base, name, taps="standardized", tuning=None, **options):
    network, train, validation, test, likelihood = PROBLEMS[name]()
    fitted = BASES[base](network, likelihood).fit(train, **(BRIEF if base in TRAINED else {}))
    model = rgpr.RGPR(fitted, taps=taps, **options).fit(train)
    if tuning is not None:
        far = (
            {} if taps == "radial" or likelihood != "classification" else {"outliers": 3 * train[0]}
        )
        model.tune(validation, **far | tuning)
    return model.calibrate(validation), test


def tuned_base(base, name):
    network, train, validation, test, likelihood = PROBLEMS[name]()
    return BASES[base](network, likelihood).fit(train).tune(validation), test


def frame(x):
    return pd.DataFrame(x.numpy(), columns=[*"abcde"])


FORMS = {  # each of these must give what "fit on table" gives
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "frame": lambda x, y: (frame(x), pd.Series(y.numpy())),
    "names": lambda x, y: (x, [["ant", "bee", "cat"][label] for label in y]),
    "dict": lambda x, y: {"x": x, "label": y},
    "data set": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 50, shuffle=True),
    "batches": lambda x, y: list(zip(x.split(50), y.split(50), strict=True)),
    "generator": lambda x, y: iter([(x, y)]),
}

KINDS = ("table", "one logit", "regression", "several labels")
CALLS = {f"fit on {name}": partial(fit, name) for name in PROBLEMS}
CALLS["fit on chosen layers"] = partial(fit, "table", layers=["input", "4", "features"], seed=1)
for name in (*KINDS, "no head", "bert", "tagger"):
    CALLS[f"fit on one set of {name}"] = partial(fit_on_one_set, name)
for name in ("table", "regression", "segmenter"):
    CALLS[f"fit without targets on {name}"] = partial(fit_without_targets, name)
for base in BASES.keys() - {"convgp"}:
    for name in KINDS:
        no_temperature = (base, name) == ("temperature", "regression")
        no_gp = name == "several labels" and base in TRAINED and base != "swag"
        if not (no_temperature or no_gp):
            CALLS[f"{base} on {name}"] = partial(paper, base, name)
for base in ("all layers, ggn", "convgp"):
    CALLS[f"{base} on images"] = partial(paper, base, "images")
for name in ("images", "bert", "vit", "gru", "two inputs"):
    for taps in ("standardized", "whitened"):
        CALLS[f"{taps} taps on {name}"] = partial(paper, "last layer", name, taps)
for taps in ("raw", "standardized", "whitened", "radial"):
    CALLS[f"{taps} taps at a given variance"] = partial(paper, "point", "table", taps, variance=0.5)
    # On the other classifier the optimum is so flat that rounding moves it.
    for name in ("one logit" if taps == "whitened" else "table", "regression"):
        CALLS[f"{taps} taps tuned on {name}"] = partial(paper, "last layer", name, taps, {})
for objective in ("nll", "ood"):
    tuning = {"objective": objective} | ({"outliers": None} if objective == "nll" else {})
    CALLS[f"tuned by {objective}"] = partial(paper, "last layer", "one logit", tuning=tuning)
for base in ("last layer", "all layers, ggn"):
    for name in ("table", "regression"):
        CALLS[f"{base} tuned on {name}"] = partial(tuned_base, base, name)


def observed(model, x):
    """All that the manual lets a user read off the model and its prediction, as tensors."""
    prediction = model.predict(x)
    found = {name: getattr(prediction, name) for name in COLUMNS if hasattr(prediction, name)}
    found |= {f"by_tap {name}": values for name, values in prediction.by_tap.items()}
    base = getattr(model, "base", model)
    found |= {name: getattr(base, name, None) for name in ("temperature", "bias")}
    found["σ²"] = getattr(model, "variance", None)
    if prediction.calibrated and model.likelihood == "regression":
        found["lower"], found["upper"] = prediction.interval(0.9)
    elif prediction.calibrated:
        found["sets"] = prediction.sets(0.9)
    if hasattr(prediction, "p_value"):
        found["drift"] = prediction.drift
    if hasattr(prediction, "p_value") and "sets" in found:
        found["accept"] = prediction.accept(0.4)
    if model.likelihood == "regression" and "noise_std" in found:
        found["mutual_information"] = prediction.mutual_information
    if getattr(model, "taps", None) == "radial" and "input" in model.layers:
        found["distance"] = model.distance(x)
    given = {name: value for name, value in found.items() if value is not None}
    tensors = {name: torch.as_tensor(value, dtype=torch.float64) for name, value in given.items()}
    if not prediction.valid.all():  # what stands at padding means nothing
        valid = prediction.valid
        tensors = {n: t[valid] if t.shape[:2] == valid.shape else t for n, t in tensors.items()}
    return tensors


def run(name):
    torch.manual_seed(0)
    return observed(*CALLS[name]())


def read(path=FILE):
    """For each call and each of its outputs, the shape and then the first values."""
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def rounded(outputs):
    return {
        name: [[*values.shape], [float(f"{value:.5g}") for value in values.flatten()[:60]]]
        for name, values in outputs.items()
    }


def write(recorded, path=FILE):
    """With a line for each call, so that a change shows which calls it touches."""
    compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
    lines = [f"{compact(name)}:{compact(recorded[name])}" for name in sorted(recorded)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    earlier = {name: outputs for name, outputs in read().items() if name in CALLS}
    wanted = sys.argv[1:] or CALLS.keys() - earlier.keys()
    write(earlier | {name: rounded(run(name)) for name in wanted})
