"""Uncertainty for trained ReLU networks that holds far from the training data.

Examples:
    >>> import torch
    >>> from torch import nn
    >>> import rgpr
    >>> _ = torch.manual_seed(0)
    >>> def blobs(rows):  # three classes, around (5, 0), (0, 5) and (0, 0)
    ...     y = torch.arange(rows) % 3
    ...     return 1.2 * torch.randn(rows, 2) + 5 * torch.eye(3)[y, :2], y
    >>> train, validation, test = blobs(600), blobs(300), blobs(300)
    >>> network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
    >>> optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    >>> for step in range(100):
    ...     optimizer.zero_grad()
    ...     nn.functional.cross_entropy(network(train[0]), train[1]).backward()
    ...     optimizer.step()
    >>> model = rgpr.fit(network, train, validation)
    >>> x, y = test
    >>> rgpr.metrics.accuracy(model.predict(x).probs, y) > 0.9
    True
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rgpr import cnngp, kernels, metrics
from rgpr.bases.dropout import MCDropout
from rgpr.bases.ensemble import Ensemble
from rgpr.bases.laplace.interop import from_laplace
from rgpr.bases.laplace.kronecker import KroneckerLaplace
from rgpr.bases.laplace.last_layer import LastLayerLaplace
from rgpr.bases.method import BaseMethod
from rgpr.bases.point import PointEstimate
from rgpr.bases.swag import SWAG
from rgpr.bases.temperature import TemperatureScaling
from rgpr.extension.evaluation import evaluate
from rgpr.extension.fitting import fit
from rgpr.loading.load import load
from rgpr.outputs import Gaussian, Samples
from rgpr.prediction import Prediction
from rgpr.progress import show_progress
from rgpr.residual.model import RGPR
from rgpr.version import VERSION

__version__ = VERSION
__all__ = [
    "RGPR",
    "SWAG",
    "BaseMethod",
    "Ensemble",
    "Gaussian",
    "KroneckerLaplace",
    "LastLayerLaplace",
    "MCDropout",
    "PointEstimate",
    "Prediction",
    "Samples",
    "TemperatureScaling",
    "cnngp",
    "evaluate",
    "fit",
    "from_laplace",
    "kernels",
    "load",
    "metrics",
    "show_progress",
]

if TYPE_CHECKING:
    from rgpr import gp as gp
    from rgpr import plots as plots
else:

    def __getattr__(name: str) -> Any:
        """Import `rgpr.gp` and `rgpr.plots`, which need extras, on first use."""
        if name in ("gp", "plots"):
            return import_module(f"rgpr.{name}")
        raise AttributeError(f"module 'rgpr' has no attribute {name!r}")
