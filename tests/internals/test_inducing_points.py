"""Inducing points, in the units in which they are stored."""

import torch

import rgpr
from rgpr_lab.networks.architectures import mlp
from tests.files.test_files import nearest_stored


def test_a_file_holds_no_patch_and_no_rows_features(tmp_path):
    images, labels = torch.randn(40, 1, 6, 6), torch.arange(40) % 2
    model = rgpr.gp.ConvGP(inducing_points=20, patch=3).fit((images, labels), epochs=1)
    model.save(tmp_path / "model")
    patches = (
        torch.nn.functional.unfold(images, 3).mT.flatten(0, 1) / model.predictor.posterior.scale
    )
    assert nearest_stored(patches, tmp_path / "model") > 0.3
    net = mlp(36, 30, 2)
    model = rgpr.gp.GPDNN(net).fit((images.flatten(1), labels), epochs=1, lr=0.02)
    model.save(tmp_path / "model")
    features = net[:-1](images.flatten(1)).detach() / model.predictor.posterior.scale
    assert nearest_stored(features, tmp_path / "model") > 0.3
