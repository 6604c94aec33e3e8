"""Times every public call, for every kind of network, on some rows and on ten times as many.

Run it as `OMP_NUM_THREADS=1 python benchmarks/every_call.py`, perhaps with the names of some kinds.
Each cell has the time for the larger input in forward passes over it, and then how many times as
long that took as the smaller one.
"""

import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import rgpr
from rgpr_lab.methods.cheapest import Function, exported
from rgpr_lab.networks.architectures import mlp

Shape = tuple[int, ...]
Data = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Call = Callable[[], object]


def convolutions(outputs: int) -> nn.Sequential:
    """A network with outputs at each position of a sequence."""
    layers = [nn.Conv1d(16, 64, 3, padding=1), nn.ReLU(), nn.Conv1d(64, 64, 3, padding=1)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv1d(64, outputs, 1))


KINDS = {  # name: the network, the shape of an input, the smaller number of rows, the likelihood
    "classes": (mlp(40, 128, 128, 5), (40,), 5000, "classification"),
    "300 classes": (mlp(200, 256, 300), (200,), 1000, "classification"),
    "labels": (mlp(40, 128, 128, 12), (40,), 5000, "multilabel"),
    "regression": (mlp(40, 128, 128, 1), (40,), 5000, "regression"),
    "forecast": (mlp(96, 256, 256, 336), (96,), 1000, "regression"),
    "encoder": (mlp(200, 256, 128), (200,), 1000, None),
    "tagger": (convolutions(9), (16, 50), 200, "classification"),
}


def examples(network: nn.Module, shape: Shape, rows: int, likelihood: str | None) -> Data:
    """Random inputs, with the network's own outputs plus noise as their targets."""
    x = torch.randn(rows, *shape)
    outputs = network(x)
    noisy = outputs + 0.3 * outputs.std() * torch.randn_like(outputs)
    if likelihood == "classification":
        return x, noisy.argmax(dim=1)
    return {"multilabel": (x, noisy > 0), "regression": (x, noisy), None: x}[likelihood]


def sharpen(network: nn.Sequential, shape: Shape) -> None:
    """Make an untrained network use all of its outputs, and be about as sure as a trained one."""
    outputs, head = network(torch.randn(500, *shape)).movedim(1, -1).flatten(0, -2), network[-1]
    head.bias -= outputs.mean(dim=0)
    for parameter in head.parameters():
        parameter *= 3 / outputs.std(dim=0).mean()


def seconds(call: Call) -> float:
    """The processor time of the faster of two runs."""
    return min(timeit.repeat(call, timer=time.process_time, number=1, repeat=2))


def calls(
    network: nn.Module, model: rgpr.RGPR, data: Data, validation: Data, session: Function
) -> dict[str, Call]:
    """Those whose time depends on the rows. A prediction caches its drift, so that gets a copy."""
    x = data[0] if isinstance(data, tuple) else data
    prediction, module = model.predict(x), model.module()
    found = {
        "fit": lambda: rgpr.fit(network, data, validation, model.likelihood),
        "predict": lambda: model.predict(x),
        "module": lambda: [module(batch) for batch in x.split(1024)],
        "ONNX": lambda: [session(batch) for batch in x.split(1024)],
        "p_value": lambda: prediction.p_value,
        "reason": lambda: prediction.reason,
        "drift": lambda: prediction[:].drift,
        "to_frame": prediction.to_frame,
    }
    if model.likelihood is not None:
        numbers = model.likelihood == "regression"
        found["sets or interval"] = prediction.interval if numbers else prediction.sets
    if hasattr(prediction, "probs"):
        found["accept"] = lambda: prediction.accept(0.2)
    return found | {"calibrate": lambda: model.calibrate(data)}


def measure(
    network: nn.Sequential, shape: Shape, rows: int, likelihood: str | None
) -> dict[str, str]:
    """One column of the table."""
    sharpen(network.requires_grad_(False), shape)
    train, validation, *sizes = (
        examples(network, shape, count, likelihood) for count in (rows, 1000, rows, 10 * rows)
    )
    model = rgpr.fit(network, train, validation, likelihood)
    x = torch.randn(10 * rows, *shape)
    start = time.process_time()
    session = exported(model, x)
    once = {"export": time.process_time() - start}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        once["save"] = seconds(lambda: model.save(path))
        once["load"] = seconds(lambda: rgpr.load(path, network))

    batches = [x.split(size) for size in (128, 1024, 8192)]
    one_pass = min(seconds(lambda each=each: [*map(network, each)]) for each in batches)
    small, large = (
        {
            name: seconds(call)
            for name, call in calls(network, model, d, validation, session).items()
        }
        for d in sizes
    )
    cells = {name: f"{t / one_pass:.1f} ×{t / small[name]:.0f}" for name, t in large.items()}
    return cells | {name: f"{t:.2f} s" for name, t in once.items()}


def importing(name: str) -> float:
    """The seconds that a new process takes to import a package."""
    command = [sys.executable, "-c", f"import {name}"]
    return min(timeit.repeat(lambda: subprocess.run(command, check=True), number=1, repeat=3))


if __name__ == "__main__":
    torch.manual_seed(0)
    table = pd.DataFrame({name: measure(*KINDS[name]) for name in sys.argv[1:] or KINDS})
    print(table.fillna("").to_string())
    print(f"import rgpr takes {importing('rgpr') / importing('torch'):.2f} times as long as torch")
