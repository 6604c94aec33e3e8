import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import rgpr
from tests import cases


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def pieces(x, y):
    return zip(x.split(40), y.split(40), strict=True)


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


FORMS = {
    "list pair": lambda x, y: [x, y],
    "arrays": lambda x, y: (x.double().numpy(), y.int().numpy()),
    "awkward arrays": lambda x, y: (np.flipud(np.flipud(x.numpy()).copy()), read_only(y)),
    "labels as a list": lambda x, y: (x, y.tolist()),
    "labels as a float column": lambda x, y: (x, y.float()[:, None]),
    "dataset": TensorDataset,
    "iterable dataset": Stream,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 7),
    "extra items": lambda x, y: [(a, b, ["name"] * len(a)) for a, b in pieces(x, y)],
    "dicts": lambda x, y: [{"id": b, "pixel_values": a, "labels": b} for a, b in pieces(x, y)],
    "dict with its own key": lambda x, y: {"signal": x, "label": y},
    "with an empty batch": lambda x, y: [(x[:0], y[:0]), (x, y)],
    "generator": lambda x, y: (pair for pair in pieces(x, y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_model(form):
    x, y = cases.data()
    expected = cases.extended("kron").tune((x, y)).predict(x)
    base = cases.fitted("kron", train=FORMS[form](x, y))
    model = cases.rgpr.RGPR(base).fit(FORMS[form](x, y)).tune(FORMS[form](x, y))
    cases.assert_same(model.predict(FORMS[form](x, y)), expected, 2e-3)


@pytest.mark.parametrize(("name", "likelihood"), cases.EVERY)
def test_a_generator_is_read_in_full_and_refused_once_used_up(name, likelihood):
    x, y = cases.data(likelihood)
    once = iter([(x, y)])
    model = cases.fitted(name, None, likelihood, once)
    cases.assert_same(model.predict(x), cases.fitted(name, None, likelihood, [(x, y)]).predict(x))
    for call in (model.fit, model.predict):
        with pytest.raises(ValueError, match="already used up"):
            call(once)


def test_two_batches_of_inputs_are_never_silently_taken_for_a_pair():
    x, images = torch.randn(6, 4), torch.randn(6, 1, 2, 2)
    for whole, parts in [
        (x, x.split(3)),
        (x, [x[:4] + 0, x[4:] + 0]),
        (images, [*images.split(3)]),
    ]:
        assert (
            rgpr.PointEstimate(torch.nn.Flatten())
            .predict(parts)
            .mean.equal(whole.flatten(1).double())
        )
    model = rgpr.PointEstimate(torch.nn.Linear(4, 4), "regression").fit((x, 2 * x))
    assert len(model.predict((x, 2 * x))) == 6
    assert len(model.predict(iter([x, 2 * x]))) == 12
    with pytest.raises(ValueError, match="could be one batch.*or several.*tuple.*iter"):
        model.predict([x, 2 * x])


def test_two_inputs_mean_the_same_whether_or_not_they_share_their_memory():
    class Pair(torch.nn.Linear):
        def forward(self, first, second=None):
            return super().forward(first - second)

    net, (a, b) = Pair(4, 3), torch.randn(16, 4).split(8)
    for pair in ((a, b), (a.clone(), b.clone())):
        found = cases.rgpr.PointEstimate(net).predict(pair)
        torch.testing.assert_close(found.mean, net(a, b).double())


def test_bad_rows_are_numbered_across_batches():
    x, y = cases.data()
    x[[45, 47], 1] = torch.tensor([torch.nan, torch.inf])
    with pytest.raises(ValueError, match="inputs contain NaN or inf in rows 45, 47 "):
        cases.fitted("point", train=list(pieces(x, y)))


def test_large_finite_values_are_not_taken_for_infinite_ones():
    assert len(cases.fitted("point").predict(torch.full((3, 4), 3e38))) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.ones(3, 2), "no targets"),
        ((torch.ones(3, 2), torch.ones(2)), "one target per row"),
        ([(torch.ones(3), torch.tensor(1))], "single examples in a Dataset"),
        (dict.fromkeys(["a", "b", "labels"], torch.ones(3)), "which of the keys"),
        ([(torch.ones(3, 2), torch.ones(3), torch.ones(3))], "several arrays that could be its"),
        ("train.csv", "must be a DataLoader"),
        (None, "must be a DataLoader"),
        ([], "empty"),
    ],
)
def test_unreadable_data_say_why(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rgpr.PointEstimate(torch.nn.Linear(2, 2)).fit(data)
