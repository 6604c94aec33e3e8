"""A saved or exported model destroys no other file, and gives no row away."""

import itertools
import json

import onnx
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import rgpr
from tests.safety.examples import NAMES, blob_network, blobs, share


def saved(model, folder):
    model.save(folder / "model.safetensors")
    return [each.double() for each in load_file(folder / "model.safetensors").values()]


def shaped(tensors, *shape):
    return [each for each in tensors if each.shape == shape]


def test_export_replaces_only_its_own_file_which_says_what_it_is(tmp_path):
    model, x = rgpr.fit(blob_network(), blobs(99), blobs(99), classes=NAMES), blobs(3)[0]
    path = tmp_path / "model.onnx"
    for level in (0.9, 0.8):
        model.export(path, x, level)
    exported = onnx.load(path)
    about = {entry.key: entry.value for entry in exported.metadata_props}
    assert (about["format"], about["rgpr_version"]) == ("rgpr-export", rgpr.__version__)
    assert (json.loads(about["classes"]), json.loads(about["level"])) == (NAMES, 0.8)
    del exported.metadata_props[:]
    for content in (exported.SerializeToString(), b"my notes"):
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match="model.onnx would be overwritten"):
            model.export(path, x)
        assert path.read_bytes() == content


def test_a_model_of_four_distinct_rows_is_neither_saved_nor_exported(tmp_path):
    x = blobs(4)[0].repeat(10, 1)
    model = rgpr.RGPR(rgpr.PointEstimate(blob_network())).fit(x)
    for write in (model.save, lambda path: model.export(path, x)):
        with pytest.raises(ValueError, match="fewer than 5 distinct rows"):
            write(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("taps", ["radial", "whitened"])
def test_the_only_row_of_a_class_does_not_follow_by_subtraction(taps, copies, tmp_path):
    y = torch.cat([torch.arange(200) % 2, torch.tensor([2])])
    x = 8 * torch.eye(3, 7)[y] + torch.randn(201, 7)
    x = torch.cat([x, x[200:].repeat(copies - 1, 1)]).double()
    network = nn.Sequential(nn.Linear(7, 16), nn.ReLU(), nn.Linear(16, 3)).double()
    network[0].weight.data[:3], network[2].weight.data = torch.eye(3, 7), torch.eye(3, 16).double()
    tensors = saved(rgpr.RGPR(rgpr.PointEstimate(network), taps=taps).fit(x), tmp_path)
    pairs = itertools.product(shaped(tensors, 3, 7), shaped(tensors, 7, 7))
    centres = [table @ matrix.pinverse() for table, matrix in pairs] + shaped(tensors, 3, 7)
    common = x[1:200:2].mean(dim=0)  # the centre of a large class is among them
    assert min((each[1] - common).norm() for each in centres) < 0.5
    guesses = [(x.sum(dim=0) - 100 * (each[0] + each[1])) / copies for each in centres]
    guesses += [each[2] for each in centres]
    assert min((guess - x[200]).norm() for guess in guesses) > 1


def rare_category(rows=300):
    """Eight numbers, and then a category as three dummies. Row 150 alone has the last."""
    kinds = (torch.arange(rows) % 2).index_fill(0, torch.tensor(150), 2)
    return torch.cat([torch.randn(rows, 8), torch.eye(3)[kinds]], dim=1)


FITS = {
    "fit": lambda network, train, held_out: rgpr.fit(network, train, held_out, "regression"),
    "whitened": lambda network, train, _: rgpr.RGPR(
        rgpr.PointEstimate(network, "regression").fit(train), taps="whitened"
    ).fit(train),
    "last layer": lambda network, train, _: rgpr.LastLayerLaplace(network, "regression").fit(train),
    "all layers": lambda network, train, _: rgpr.KroneckerLaplace(network, "regression").fit(train),
}


@pytest.mark.parametrize("way", FITS)
def test_a_file_does_not_depend_on_the_only_row_of_a_category(way, tmp_path):
    network = nn.Linear(11, 1)
    x, held_out = rare_category(), rare_category()[:100]
    y, targets = (network(each).detach() + torch.randn(len(each), 1) for each in (x, held_out))
    files = []
    for _ in range(2):
        x[150, :8] = torch.randn(8)
        tensors = saved(FITS[way](network, (x, y), (held_out, targets)), tmp_path)
        files.append([each for each in tensors if each.numel() >= 8])
    assert files[0]
    torch.testing.assert_close(*files, rtol=1e-2, atol=1e-3)


def test_sparse_rows_all_count_although_each_has_a_rare_column():
    x = torch.cat([torch.randn(80, 2), torch.eye(80)], dim=1)
    model = rgpr.RGPR(rgpr.PointEstimate(nn.Linear(82, 3)), taps="radial").fit(x)
    assert model.distance(x).max().item() == pytest.approx(1)


@pytest.mark.parametrize("likelihood", ["regression", None])
def test_a_unit_that_one_row_alone_activates_does_not_give_its_features_away(likelihood, tmp_path):
    network = nn.Sequential(nn.Linear(12, 30), nn.ReLU(), nn.Linear(30, 1))
    x = torch.randn(600, 12)
    x[0, 0] = 6
    network[0].weight.data[0], network[0].bias.data[0] = 4 * torch.eye(12)[0], -20
    y, features = network(x).detach() + torch.randn(600, 1), network[:2](x).detach().double()
    network = network if likelihood else network[:2]
    model = rgpr.fit(network, (x[:400], y[:400]), (x[400:], y[400:]), likelihood)
    # Each stored matrix is a basis or a root of a covariance. In that, unit 0 must stand alone.
    matrices = shaped(saved(model, tmp_path), 30, 30)
    assert matrices
    assert features[:, 0].nonzero().tolist() == [[0]]
    for matrix in matrices:
        column = matrix[:, matrix[0].abs().argmax()]
        assert column[1:].norm() < 1e-3 * column[0].abs()


def test_inducing_points_leave_no_row_over(tmp_path):
    x = torch.randn(26, 7).double()
    model = rgpr.gp.BNO(nn.Linear(7, 2).double()).fit((x, torch.arange(26) % 2), epochs=1)
    points = {len(each) for each in saved(model, tmp_path) if each.shape[1:] == (7,)}
    # The probe has three rows. Each point has five, and a fifth point would leave just one row.
    assert points == {3, 4}


@pytest.mark.parametrize("scale", [1, 1000], ids=["distinct scores", "tied scores"])
def test_nothing_in_a_file_follows_the_order_of_the_held_out_rows(scale, tmp_path):
    network, (x, y) = blob_network().double(), blobs(300)
    network[2].weight.data *= scale
    model = rgpr.RGPR(rgpr.PointEstimate(network), variance=1e-9).fit(blobs(100)[0].double())
    files = []
    for order in (torch.arange(300), torch.randperm(300)):
        files.append(saved(model.calibrate((x[order].double(), y[order])), tmp_path))
    torch.testing.assert_close(*files)
    sets = rgpr.load(tmp_path / "model.safetensors", network).predict(x).sets(0.9)
    assert sets.equal(model.predict(x).sets(0.9))
    assert share(sets[range(300), y]) >= 0.9
