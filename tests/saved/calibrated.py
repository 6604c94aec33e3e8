"""Models from `rgpr.fit` with their decisions, in the subfolder "calibrated" since version 2."""

from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import rgpr
from rgpr_lab.networks.training import seeded
from tests import cases


def _table(outputs):
    return nn.Sequential(
        nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, outputs)
    )


def _cnn():
    first, second = (nn.Sequential(nn.Conv2d(n, 3, 2), nn.ReLU(), nn.MaxPool2d(2)) for n in (1, 3))
    return nn.Sequential(first, second, nn.Flatten(), nn.Linear(3, 3))


def _tokens():
    return nn.Sequential(nn.EmbeddingBag(9, 6), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3))


def _rows(kind="classification", outputs=3):
    return lambda seed: cases.data(kind, 120, outputs, seed)


def _pictures(seed):
    y = torch.arange(120) % 3
    return torch.rand(120, 1, 8, 8) + 0.1 * y.view(-1, 1, 1, 1), y


def _texts(seed):
    y = torch.arange(120) % 3
    return torch.randint(7, (120, 8)) + y[:, None], y


def _bare(network, train, validation, likelihood):
    return rgpr.LastLayerLaplace(network, likelihood).fit(train).calibrate(validation)


CASES = {  # name: (network, data, what makes the model)
    "classes": (lambda: _table(3), _rows(), rgpr.fit),
    "one-logit": (lambda: _table(1), _rows(outputs=1), rgpr.fit),
    "linear": (lambda: nn.Linear(4, 3), _rows(), rgpr.fit),
    "no-last-layer": (lambda: _table(3).append(nn.LeakyReLU(0.5)), _rows(), rgpr.fit),
    "regression": (lambda: _table(3), _rows("regression"), rgpr.fit),
    "images": (_cnn, _pictures, rgpr.fit),
    "tokens": (_tokens, _texts, rgpr.fit),
    "base-alone": (lambda: _table(3), _rows(), _bare),
}


def _several(network, train, validation, _):
    tagged = ((x, nn.functional.one_hot(y, 3)) for x, y in (train, validation))
    return rgpr.fit(network, *tagged, "multilabel", classes=["ant", "bee", "cow"])


def _encoder(network, train, validation, _):
    return rgpr.fit(network, validation=validation[0], likelihood=None)


def _pixels(seed):
    x = torch.rand(120, 1, 4, 5)
    return x, (3 * x[:, 0]).long()


def _nine_classes():
    """It prefers the three classes that the data have, as a trained network would."""
    network = _table(9)
    network[-1].bias.data[:3] += 2
    return network


def _segmenter():
    return nn.Sequential(nn.Conv2d(1, 6, 1), nn.ReLU(), nn.Conv2d(6, 3, 1))


SINCE_3 = {
    "multilabel": (lambda: _table(3), _rows(), _several),
    "encoder": (lambda: _table(3), _rows(), _encoder),
    "lacking-classes": (_nine_classes, _rows(), rgpr.fit),
    "segmenter": (_segmenter, _pixels, rgpr.fit),
}
CASES |= SINCE_3


def answers(model, x):
    found = model.predict(x)
    names = ["mean", "variance", "novelty"] + ["p_value"] * hasattr(found, "p_value")
    columns = {name: getattr(found, name) for name in names}
    if not found.calibrated:
        return columns
    if model.likelihood == "regression":
        return columns | dict(zip(("lower", "upper"), found.interval(0.9), strict=True))
    return columns | {"probs": found.probs, "sets": found.sets(0.9)}


def write(folder):
    expected = {}
    for name, (build, data, make) in CASES.items():
        with seeded(0):
            network, (train, validation, (x, _)) = build(), map(data, range(3))
        optimizer = torch.optim.Adam(network.parameters(), 0.02, weight_decay=0.01)
        for _ in range(60):
            optimizer.zero_grad()
            cases.loss(network(train[0]), train[1]).backward()
            optimizer.step()
        likelihood = "regression" if train[1].is_floating_point() else "classification"
        model = make(network, train, validation, likelihood)
        model.save(folder / f"{name}.safetensors")
        scales = (1, 2, 4, 30) if x.is_floating_point() else (1,)  # out to beyond the fence
        x = torch.cat([scale * x[:6] for scale in scales])
        stored = {f"answers/{key}": value for key, value in answers(model, x).items()}
        stored = {key: value.contiguous() for key, value in stored.items()}
        stored |= {f"network/{key}": value for key, value in network.state_dict().items()}
        expected |= {f"{name}/{key}": value for key, value in (stored | {"x": x}).items()}
    safetensors.torch.save_file(expected, folder / "expected")


def read(folder, name):
    """The saved model of that name, its network, its inputs, and its answers for them."""
    stored = safetensors.torch.load_file(Path(folder) / "expected")

    def below(prefix):
        return {key.removeprefix(prefix): v for key, v in stored.items() if key.startswith(prefix)}

    network = CASES[name][0]()
    network.load_state_dict(below(f"{name}/network/"))
    model = rgpr.load(Path(folder) / f"{name}.safetensors", network)
    return model, network, stored[f"{name}/x"], below(f"{name}/answers/")
