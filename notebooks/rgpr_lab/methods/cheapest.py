"""What a user would run in place of `rgpr.fit`'s model, as functions for the speed notebook."""

from __future__ import annotations

import copy
import tempfile
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from rgpr_lab.data.datasets import Pair

Function = Callable[[Tensor], object]


@torch.no_grad()
def rivals(mlp: nn.Sequential, train: Pair, validation: Pair) -> dict[tuple[str, str], Function]:
    """For each library that is installed, and for all of them one after another."""
    from pytorch_ood.detector import RMD

    device = next(mlp.parameters()).device
    train, validation = ((x.to(device), y.to(device)) for x, y in (train, validation))
    score = RMD(mlp[:-1]).fit_features(mlp[:-1](train[0]), train[1])
    found: dict[tuple[str, str], Function] = {("pytorch-ood", "RMD's score"): score}
    if find_spec("torchcp"):
        with warnings.catch_warnings(action="ignore"):  # about its dependencies' use of torch
            from torchcp.classification.predictor import ClassWisePredictor
            from torchcp.classification.score import THR
        sets = ClassWisePredictor(THR(), mlp)
        sets.calculate_threshold(mlp(validation[0]), validation[1], 0.1)
        found["TorchCP", "sets"] = lambda x: sets.predict_with_logits(mlp(x))
    if find_spec("laplace"):
        from laplace import Laplace

        with torch.enable_grad():
            laplace: Any = Laplace(
                copy.deepcopy(mlp).requires_grad_(), "classification", "last_layer", "diag"
            )
            laplace.fit(DataLoader(TensorDataset(*train), 128))
        found["laplace-torch", "diagonal variance"] = laplace.functional_variance_fast
    each = [*found.values()]
    return found | {("all of them", "in turn"): lambda x: [function(x) for function in each]}


def exported(model: rgpr.RGPR, x: Tensor) -> Function:
    """The model's ONNX file in ONNX Runtime, with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        model.export(path := Path(folder) / "model.onnx", x)
        session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return lambda rows: session.run(None, {name: rows.numpy()})
