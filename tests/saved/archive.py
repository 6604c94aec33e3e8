"""Tiny saved models with their networks and predictions, one folder per format version.

After raising the format's version, raise `VERSION` here too, and add a folder with
`python -m tests.saved.archive`. Never rewrite the folder of a released version.
"""

from pathlib import Path

import safetensors.torch
import torch

import rgpr
from tests import cases
from tests.saved import calibrated, decisions, shapes

VERSION = 4  # of the files that `save` writes today
TAPS = ("standardized", "whitened", "raw")


def write(folder):
    expected = {"x": 3 * cases.data(seed=1, rows=4)[0]}
    for index, name in enumerate(cases.BASES):
        likelihood = "regression" if name in ("full", "ensemble", "svgp") else "classification"
        model = cases.extended(name, None, likelihood, taps=TAPS[index % 3])
        model.save(folder / f"{name}.safetensors")
        prediction = model.predict(expected["x"])
        expected |= {f"{name}/mean": prediction.mean, f"{name}/variance": prediction.variance}
        for number, network in enumerate(cases.networks(name, None, likelihood)):
            expected |= {f"{name}/{number}/{key}": v for key, v in network.state_dict().items()}
    safetensors.torch.save_file(expected, folder / "expected")


def check(folder, tolerance):
    expected = safetensors.torch.load_file(Path(folder) / "expected")
    paths = sorted(Path(folder).glob("*.safetensors"))
    for path in paths:
        networks = []
        while f"{(prefix := f'{path.stem}/{len(networks)}/')}0.weight" in expected:
            networks.append(cases.network())
            weights = {key: expected[prefix + key] for key in networks[-1].state_dict()}
            networks[-1].load_state_dict(weights)
        prediction = rgpr.load(path, networks).predict(expected["x"])
        for field in ("mean", "variance"):
            actual, wanted = getattr(prediction, field), expected[f"{path.stem}/{field}"]
            torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance)
    return len(paths)


if __name__ == "__main__":
    target = Path(__file__).parent / f"v{VERSION}"
    (target / "shapes").mkdir(parents=True)
    (target / "calibrated").mkdir()
    write(target)
    shapes.write(target / "shapes")
    calibrated.write(target / "calibrated")
    decisions.write(target / "decisions")
