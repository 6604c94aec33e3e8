"""Writing a model's module to an ONNX file, and trying that file before it is kept."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rgpr.checks import require_extra
from rgpr.files.atomic import write_atomically
from rgpr.intake.data.batches import Data
from rgpr.intake.data.inputs import FIRST, Inputs, named, plain_name, repeated, replaced
from rgpr.intake.network.frozen import place_of
from rgpr.module import ModelModule
from rgpr.predictor import Predictor
from rgpr.records import mapped
from rgpr.version import VERSION

_FORMAT = "rgpr-export"
_LARGEST = 2**31 - 2**24  # So many bytes of weights fit into one file.
_STEPWISE = ("labels", "sets", "p_value")  # Rounding can move a few of these by a whole step.


class _Flat(nn.Module):
    """Takes and returns tensors by position, as an ONNX graph does."""

    def __init__(self, module: ModelModule, x: Inputs) -> None:
        super().__init__()
        self.module, self._x = module, x

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(named(self._x), tensors, strict=True))
        return list(self.module.answer(replaced(self._x, lambda name, _: given[name])).values())


def write(path: str | os.PathLike[str], model: Predictor, data: Data, level: float | None) -> None:
    """Export for inputs like the first of `data`."""
    require_extra("onnx", "export()", "onnx", "onnxscript", "onnxruntime")
    _require_replaceable(Path(path))
    dtypes = [place_of(network).dtype for network in model.networks]
    if torch.bfloat16 in dtypes:
        raise TypeError("ONNX Runtime cannot run a bfloat16 network: fit on network.float().")
    x, *_ = next(model.reader.to_predict(data, 3))
    if not len(x):
        raise ValueError("export() needs at least one row of inputs in x.")
    calibration = model.about().calibration
    if isinstance(calibration, str) or calibration.coverage is None:
        level = None
    module, x = ModelModule(model, level).cpu(), mapped(repeated(x, 3), lambda t: t.detach().cpu())
    if sum(each.nbytes for each in module.state_dict().values()) > _LARGEST:
        raise ValueError(
            "One ONNX file holds at most 2 GB. For a larger network, call torch.onnx.export on "
            "model.module(), which writes the weights beside it."
        )
    first = next(iter(model.reader.signature.positional), "x")
    names = [first if name == FIRST else plain_name(name) for name in named(x)]
    about = {"likelihood": model.likelihood.NAME, "classes": model.about().classes, "level": level}
    content = _exported(module, x, names, about)
    try:
        _require_same(content, module, x, names)
    except RuntimeError as error:
        if torch.float32 in dtypes or not dtypes:
            raise
        raise TypeError(
            f"This {dtypes[0]} network cannot be exported: fit on network.float(). {error}"
        ) from error
    write_atomically(path, content)


def _exported(module: ModelModule, x: Inputs, names: list[str], about: dict[str, Any]) -> bytes:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    free, tensors = torch.export.Dim.AUTO, list(named(x).values())
    axes = [{0: free, 1: free} if _has_any_length(t, x) else {0: free} for t in tensors]
    with _quietly():
        program: Any = torch.onnx.export(
            _Flat(module, x).eval(),
            (tensors,),
            input_names=names,
            output_names=list(module.answer(x)),
            dynamic_shapes=(axes,),
            verbose=False,
        )
    ClearMetadataAndDocStringPass()(program.model)  # Those have the paths of your source files.
    NameFixPass()(program.model)  # A step inside may be called "mean" too.
    program.model.metadata_props.update({name: json.dumps(value) for name, value in about.items()})
    program.model.metadata_props.update(format=_FORMAT, rgpr_version=VERSION)
    content: bytes = program.model_proto.SerializeToString()
    return content


def _has_any_length(tensor: Tensor, x: Inputs) -> bool:
    """Texts come in any length, and so do the masks beside them."""
    texts = (each for each in named(x).values() if each.ndim == 2 and not each.is_floating_point())
    return any(text.shape[1:] == tensor.shape[1:2] for text in texts)


def _trials(x: Inputs) -> Iterator[tuple[str, Inputs]]:
    """An exporter may silently fix a size, so the file is tried on others."""
    yield "these inputs", x
    yield "another number of rows", x[:1]
    if any(_has_any_length(tensor, x) for tensor in named(x).values()):
        shorter = replaced(x, lambda _, t: t[:, :-1] if _has_any_length(t, x) else t)
        longer = replaced(
            x, lambda _, t: torch.cat([t, t[:, -1:]], dim=1) if _has_any_length(t, x) else t
        )
        yield from (("another length", each) for each in (shorter, longer))


def _require_same(content: bytes, module: ModelModule, x: Inputs, names: list[str]) -> None:
    import onnxruntime

    session = None
    for what, rows in _trials(x):
        expected = {}
        with suppress(ValueError):  # The network itself may not take another length.
            expected = module.answer(rows)
        if not expected:
            continue
        problem = (
            f"The exported network does not give the right outputs for {what}. Look in its "
            "forward() for a branch on the input, or for len(x), which should be x.shape[0]."
        )
        given = dict(zip(names, named(rows).values(), strict=True))
        try:
            session = session or onnxruntime.InferenceSession(
                content, providers=["CPUExecutionProvider"]
            )
            feed = {node.name: given[node.name].numpy() for node in session.get_inputs()}
            found = session.run(list(expected), feed)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise RuntimeError(f"{problem} ONNX Runtime says: {error}") from error
        for (name, right), values in zip(expected.items(), found, strict=True):
            if not _agree(name, torch.from_numpy(values).double(), right.double()):
                raise RuntimeError(f"{problem} The output {name!r} differs.")


def _agree(name: str, found: Tensor, right: Tensor) -> bool:
    if found.shape != right.shape:
        return False
    if name in _STEPWISE:
        return int(((found - right).abs() > 0.1).sum()) <= 1 + found.numel() // 50
    slack = 0.02 if name == "novelty" else 1e-4  # That is a sum of terms of about the size 1.
    return bool((found - right).norm() <= 0.01 * right.norm() + slack)


def _require_replaceable(path: Path) -> None:
    import onnx
    from google.protobuf.message import DecodeError

    if not path.is_file() or not path.stat().st_size:
        return
    with suppress(DecodeError):
        entries = onnx.load(path, format="protobuf", load_external_data=False).metadata_props
        if any((entry.key, entry.value) == ("format", _FORMAT) for entry in entries):
            return
    raise FileExistsError(
        f"{path} would be overwritten, but it is not marked as an export of rgpr. It may be "
        "your own network: choose another name, such as uncertainty.onnx, or delete it."
    )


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
