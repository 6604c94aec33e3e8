"""Saved models on images, sequences and integers, in the subfolder "shapes" of each version."""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torchvision.transforms import v2

import rgpr
from rgpr_lab.networks.training import seeded


def _tokens():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3), nn.Flatten(), nn.Linear(15, 3))


def _sequence():
    return nn.Sequential(
        nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2), nn.Flatten(), nn.Linear(10, 3)
    )


def _cnn():
    block = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(block, nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 3))


def _scaling():
    return nn.Sequential(v2.ToDtype(torch.float32, scale=True), nn.Flatten(), nn.Linear(36, 3))


def _table():
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))


def _pictures():
    return torch.rand(40, 1, 6, 6)


def _regression(kind, **options):
    return lambda net: kind(net, "regression", **options)


CASES = {  # name: (network, inputs, base, taps)
    "convgp": (None, _pictures, lambda _: rgpr.gp.ConvGP(inducing_points=6, patch=3), "whitened"),
    "tokens": (_tokens, lambda: torch.randint(9, (40, 5)), rgpr.LastLayerLaplace, "standardized"),
    "sequence": (_sequence, lambda: torch.randn(40, 5, 4), rgpr.LastLayerLaplace, "whitened"),
    "cnn": (_cnn, _pictures, rgpr.MCDropout, "whitened"),
    "bytes": (_scaling, lambda: (255 * _pictures()).byte(), rgpr.PointEstimate, "standardized"),
    "parallel": (lambda: nn.DataParallel(_cnn()), _pictures, rgpr.LastLayerLaplace, "raw"),
    "kron-regression": (
        _table,
        lambda: torch.randn(40, 4),
        _regression(rgpr.LastLayerLaplace),
        "raw",
    ),
    "kfl-regression": (
        _table,
        lambda: torch.randn(40, 4),
        _regression(rgpr.KroneckerLaplace),
        "raw",
    ),
}


def write(folder):
    expected = {}
    for name, (build, inputs, construct, taps) in CASES.items():
        with seeded(0):
            network, x = build and build().eval(), inputs()
            targets = torch.randn(40, 3) * torch.tensor([1, 5, 0.2])
        base = construct(network)
        y = targets if base.likelihood == "regression" else torch.arange(40) % 3
        base.fit((x, y), **({} if network else {"epochs": 3}))
        model = rgpr.RGPR(base, taps=taps).fit(x)
        model.save(folder / f"{name}.safetensors")
        prediction = model.predict(x[:4])
        results = {"x": x[:4].clone(), "mean": prediction.mean, "variance": prediction.variance}
        weights = {f"network/{k}": v for k, v in network.state_dict().items()} if network else {}
        expected |= {f"{name}/{key}": value for key, value in (results | weights).items()}
    safetensors.torch.save_file(expected, folder / "expected")


def read(folder, name):
    """The saved model of that name, and its inputs and predictions."""
    stored = safetensors.torch.load_file(Path(folder) / "expected")
    own = {key.partition("/")[2]: v for key, v in stored.items() if key.startswith(f"{name}/")}
    network = CASES[name][0] and CASES[name][0]()
    if network:
        network.load_state_dict({key: own[f"network/{key}"] for key in network.state_dict()})
    return rgpr.load(Path(folder) / f"{name}.safetensors", network), own
