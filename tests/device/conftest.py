"""These tests run on a simulated device, or on the real one that RGPR_DEVICE names."""

import os

import pytest
import torch

from rgpr import precision
from rgpr_lab.experiments import devices
from tests.device import simulated

REAL = os.environ.get("RGPR_DEVICE")
DEVICE = devices.choose_device(REAL) if REAL else simulated.install()


@pytest.fixture(params=[REAL] if REAL else ["simulated", "simulated without float64"])
def device(request, monkeypatch, tmp_path):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "cache"))
    if "without" in request.param:  # as on Apple silicon
        monkeypatch.setattr(simulated, "FORBIDDEN", {torch.float64})
        monkeypatch.setattr(precision, "WITHOUT_FLOAT64", {simulated.NAME})
    return DEVICE
