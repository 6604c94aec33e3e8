"""Earlier releases' module names, which programs and copies of the notebooks still import."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FILES = {  # (old package, new package): the modules that went there
    ("rgpr", "rgpr._core"): "arguments extras files likelihoods precision",
    ("rgpr", "rgpr._data"): "batches",
    ("rgpr", "rgpr._network"): "tracing training",
    ("rgpr", "rgpr.posteriors"): "model scoring",
    ("rgpr.posteriors", "rgpr.posteriors.laplace"): (
        "factors interop kronecker last_layer layers structures"
    ),
    ("rgpr.paper", "rgpr.experiments"): "benchmarks environment",
    ("rgpr.paper", "rgpr.paper.data"): "datasets folders outliers sources spreadsheet",
    ("rgpr.paper", "rgpr.paper.display"): "plots poster_plots sliders tables",
    ("rgpr.paper", "rgpr.paper.methods"): "bases poster",
    ("rgpr.paper", "rgpr.paper.networks"): "backbones noise pretrained recipes",
    ("rgpr.runner", "rgpr.runner.notebooks"): "catalogue execution kernel",
    ("rgpr.runner", "rgpr.runner.report"): "site",
    ("rgpr.runner", "rgpr.runner.sweeps"): "cluster grid sweep sweep_folder worker",
}
MOVED = {
    f"{old}.{name}": f"{new}.{name}"
    for (old, new), names in _FILES.items()
    for name in names.split()
} | {"rgpr.network": "rgpr._network.running", "rgpr.storage": "rgpr.loading"}


class Forwarder(MetaPathFinder, Loader):
    """Answers the import of an old name with the very module that now has its job."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        """Claim the old names, and no others."""
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        """Put the new module in the old one's place."""
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
