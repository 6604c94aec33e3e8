"""How much code there is, and how much of it one call runs: `python benchmarks/size.py`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch
from torch import nn

import rgpr

PACKAGE = Path(rgpr.__file__).parent


def reached(call: Callable[[], object]) -> str:
    """The named functions of rgpr that a call runs, and their files."""
    found = set()

    def note(frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        named = code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<")
        if event == "call" and named and code.co_filename.startswith(str(PACKAGE)):
            found.add((code.co_filename, code.co_firstlineno))

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return f"{len(found)} functions in {len({file for file, _ in found})} files"


if __name__ == "__main__":
    print("Lines:", sum(len(path.read_bytes().splitlines()) for path in PACKAGE.rglob("*.py")))
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))
    train, validation = ((x := torch.randn(300, 4), network(x).argmax(dim=1)) for _ in range(2))
    print("rgpr.fit:", reached(lambda: rgpr.fit(network, train, validation)))
    model = rgpr.fit(network, train, validation)
    print("predict:", reached(lambda: model.predict(x)))
