"""Writing a model's module to an ONNX file, and checking that file before it is kept."""

from __future__ import annotations

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rgpr._core.extras import require
from rgpr._core.files import write_atomically
from rgpr._core.version import VERSION
from rgpr._passes.data import nested
from rgpr._passes.data.nested import FIRST, Inputs
from rgpr.exported import ExportedModel

_FORMAT = "rgpr-export"
_LARGEST = 2**31 - 2**24  # bytes of weights that fit into one file


class _Flat(nn.Module):
    """Takes and returns tensors by position, as an ONNX graph does."""

    def __init__(self, module: ExportedModel, x: Inputs) -> None:
        super().__init__()
        self.module, self._x = module, x

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(nested.named(self._x), tensors, strict=True))
        return [*self.module.answer(nested.mapped(self._x, lambda name, _: given[name])).values()]


def write(
    path: str | os.PathLike[str],
    module: ExportedModel,
    x: Inputs,
    first: str,
    about: dict[str, Any],
) -> None:
    """Export for inputs like `x`, of which the network calls the first one `first`.

    What is known `about` the model goes into the file's metadata, as JSON.
    """
    require("onnx", "export()", "onnx", "onnxscript", "onnxruntime")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    _require_replaceable(Path(path))
    if sum(each.nbytes for each in module.state_dict().values()) > _LARGEST:
        raise ValueError(
            "One ONNX file holds at most 2 GB. For a larger network, call torch.onnx.export on "
            "model.module(), which writes the weights beside it."
        )
    module, x = module.cpu(), nested.mapped(nested.repeated(x, 3), lambda _, t: t.detach().cpu())
    tensors = nested.named(x)
    names = [first if name == FIRST else nested.plain_name(name) for name in tensors]
    # Texts come in any length, and so do the masks beside them.
    lengths = {t.shape[1] for t in tensors.values() if t.ndim == 2 and not t.is_floating_point()}
    free = torch.export.Dim.AUTO
    axes = [{0: free} | ({1: free} if {*t.shape[1:2]} & lengths else {}) for t in tensors.values()]
    with _quietly():
        program: Any = torch.onnx.export(
            _Flat(module, x).eval(),
            ([*tensors.values()],),
            input_names=names,
            output_names=[*module.answer(x)],
            dynamic_shapes=(axes,),
            verbose=False,
        )
    ClearMetadataAndDocStringPass()(program.model)  # which has the paths of your source files
    NameFixPass()(program.model)  # since a step inside may be called "mean" too
    program.model.metadata_props.update({name: json.dumps(value) for name, value in about.items()})
    program.model.metadata_props.update(format=_FORMAT, rgpr_version=VERSION)
    content = program.model_proto.SerializeToString()
    _require_same(content, module, x[:1], names)
    write_atomically(path, content)


def _require_replaceable(path: Path) -> None:
    if path.is_file() and path.stat().st_size and not _is_export(path):
        raise FileExistsError(
            f"{path} would be overwritten, but it is not marked as an export of rgpr. It may be "
            "your own network: choose another name, such as uncertainty.onnx, or delete it."
        )


def _is_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        return False
    return any((entry.key, entry.value) == ("format", _FORMAT) for entry in model.metadata_props)


def _require_same(content: bytes, module: ExportedModel, x: Inputs, names: list[str]) -> None:
    """An exporter may silently fix the number of rows, so try the file on another number."""
    import onnxruntime

    problem = (
        "The exported network does not give the right outputs for another number of rows. Look in "
        "its forward() for a branch on the input, or for len(x), which should be x.shape[0]."
    )
    given = dict(zip(names, nested.named(x).values(), strict=True))
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        feed = {node.name: given[node.name].numpy() for node in session.get_inputs()}
        found = torch.from_numpy(session.run(["mean"], feed)[0])
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise RuntimeError(f"{problem} ONNX Runtime says: {error}") from error
    expected = module.answer(x)["mean"]
    if found.shape != expected.shape or (found - expected).norm() > 0.01 * expected.norm() + 1e-4:
        raise RuntimeError(problem)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(before)
