"""Wherever names are at hand, a label means the logit of that name."""

from types import SimpleNamespace
from unicodedata import normalize

import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import rgpr
from tests.safety.examples import NAMES, blob_network, blobs, folder


def named_network(names=NAMES):
    network = blob_network()
    network.config = SimpleNamespace(id2label=dict(enumerate(names)))
    return network


def assert_same(model, expected):
    x = 1.5 * blobs(50)[0]
    torch.testing.assert_close(model.predict(x).probs, expected.predict(x).probs)


CALLS = {
    "fit": lambda network, a, b: rgpr.fit(network, a, b),
    "fit on one set": lambda network, a, b: rgpr.fit(network, validation=b),
    "temperature": lambda network, a, b: rgpr.TemperatureScaling(network).fit(b),
    "Laplace": lambda network, a, b: rgpr.LastLayerLaplace(network).fit(a).tune(b),
    "RGPR": lambda network, a, b: rgpr.RGPR(rgpr.PointEstimate(network)).fit(a).tune(b),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_folders_alphabetical_order_gives_way_to_the_networks(call):
    train, validation = blobs(300), blobs(300)
    model = CALLS[call](named_network(), folder(*train), DataLoader(folder(*validation), 50))
    assert model.classes == NAMES
    assert_same(model, CALLS[call](blob_network(), train, validation))


def test_calibrate_and_evaluate_match_names_too_after_loading(tmp_path):
    rgpr.fit(blob_network(), blobs(200), blobs(200), classes=NAMES).save(tmp_path / "model")
    model, held_out, test = rgpr.load(tmp_path / "model", blob_network()), blobs(300), blobs(300)
    expected = rgpr.evaluate(model.calibrate(held_out), test).scores
    found = rgpr.evaluate(model.calibrate(folder(*held_out)), folder(*test)).scores
    assert found["accuracy"]["model"] > 0.95
    assert found == expected


def test_validation_data_that_lack_a_class_keep_their_other_labels():
    train, (x, y) = blobs(300), blobs(400)
    lacking = folder(x, y, [name for name in NAMES if name != "bee"])
    model = rgpr.fit(blob_network(), folder(*train), lacking, classes=NAMES)
    assert_same(model, rgpr.fit(blob_network(), train, (x[y != 1], y[y != 1])))


def test_a_name_is_refused_if_the_logits_have_none():
    with pytest.raises(ValueError, match="'cat' is neither a number nor a known class.*classes="):
        rgpr.LastLayerLaplace(blob_network()).fit((blobs(2)[0], ["cat", "dog"]))


def test_too_few_names_for_a_network_without_any_are_refused():
    with pytest.raises(ValueError, match="names 5 classes.*has 6.*classes="):
        rgpr.fit(blob_network(), validation=folder(*blobs(300), NAMES[:5]))


def test_a_class_that_the_network_lacks_is_refused_by_name_if_it_occurs():
    data, network = folder(*blobs(400)), named_network([*NAMES[:5], "wolf"])
    with pytest.raises(ValueError, match="'dog' is neither a number nor a known class"):
        rgpr.fit(network, validation=data)
    others = (data.tensors[1] != data.classes.index("dog")).nonzero()[:, 0].tolist()
    assert rgpr.fit(network, validation=Subset(data, others)).classes[-1] == "wolf"


def test_case_spacing_and_the_form_of_accents_do_not_matter():
    own = ["Ant", "BEE", "Cat", "Red Fox", "Élan", "Dog"]
    x, y = blobs(300)
    data = folder(x, y)
    spellings = {"fox": "red_fox", "elk": normalize("NFD", "élan")}
    data.classes = [spellings.get(name, name) for name in data.classes]
    model = rgpr.fit(named_network(own), validation=data)
    assert_same(model, rgpr.fit(blob_network(), validation=(x, y)))


def test_a_data_sets_names_replace_placeholders():
    data = TensorDataset(*blobs(200))
    data.classes = NAMES
    network = named_network([f"LABEL_{number}" for number in range(6)])
    assert rgpr.fit(network, validation=data).classes == NAMES


def test_labels_that_a_target_transform_has_renumbered_stay_as_they_are():
    x, y = blobs(300)
    data = TensorDataset(x, y)
    data.classes, data.target_transform = sorted(NAMES), lambda label: label
    model = rgpr.fit(named_network(), validation=data)
    assert_same(model, rgpr.fit(blob_network(), validation=(x, y)))


def test_joined_data_sets_are_matched_or_refused():
    x, y = blobs(300)
    joined = ConcatDataset([folder(x[:100], y[:100]), folder(x[100:], y[100:])])
    model = rgpr.fit(named_network(), validation=joined)
    assert_same(model, rgpr.fit(blob_network(), validation=(x, y)))
    with pytest.raises(ValueError, match="different classes"):
        rgpr.fit(named_network(), validation=joined + folder(x, y, NAMES[1:]))


def test_a_hugging_face_data_set_has_its_names_in_its_column():
    import datasets

    x, y = blobs(200)
    rows = datasets.Dataset.from_dict({"x": x.tolist(), "label": folder(x, y).tensors[1].tolist()})
    rows = rows.cast_column("label", datasets.ClassLabel(names=sorted(NAMES))).with_format("torch")
    model = rgpr.fit(named_network(), validation=rows)
    assert_same(model, rgpr.fit(blob_network(), validation=(x, y)))


def test_the_columns_of_several_labels_are_matched_by_name():
    x, _ = blobs(300)
    frame = pd.DataFrame((x > 2).numpy(), columns=NAMES)
    model = rgpr.fit(named_network(), None, (x, frame[sorted(NAMES)]), "multilabel")
    assert_same(model, rgpr.fit(blob_network(), None, (x, x > 2), "multilabel"))


@pytest.mark.parametrize("call", [*CALLS, "calibrate"])
def test_labels_that_are_far_worse_than_chance_are_refused(call):
    def calibrate(network, train, held_out):
        return rgpr.PointEstimate(network).calibrate(held_out)

    fit, (x, y) = CALLS.get(call, calibrate), blobs(200)
    with pytest.raises(ValueError, match="far worse than.*chance.*labels"):
        fit(blob_network(), blobs(200), (x, (y + 1) % 6))
    guessing = fit(blob_network(), blobs(200), (x, torch.randint(6, (200,))))
    assert guessing.predict(x).probs.isfinite().all()
