"""Facts about a network are measured, and not guessed from names or values."""

import pytest
import torch
import transformers
from torch import nn

import rgpr
from tests import cases, zoo


class Pooled(nn.Module):
    """Its second argument has a name that says nothing, and `real` tells what it means."""

    def __init__(self, real):
        super().__init__()
        self.embedding, self.head, self.real = nn.Embedding(30, 8), nn.Linear(8, 3), real

    def forward(self, ids, other):
        real = self.real(other)[..., None]
        return self.head((self.embedding(ids).relu() * real).sum(1) / real.sum(1))


MARKS = {  # what the user makes of the real positions, and what the network makes of that
    "ones are real": (lambda real: real.long(), lambda marks: marks),
    "ones are padding": (lambda real: ~real, lambda marks: ~marks),
    "floats": (lambda real: real.float(), lambda marks: marks),
    "added to scores": (lambda real: real.float().log(), torch.exp),
}


def novelty(net, marks, real, junk):
    ids = torch.full(real.shape, junk).masked_scatter(real, 2 + torch.arange(real.sum()) % 23)
    model = rgpr.RGPR(rgpr.PointEstimate(net), ["embedding"], taps="whitened")
    data = {"ids": ids, "other": marks(real)}
    return model.fit(data).predict(data).residual_variance


@pytest.mark.parametrize("kind", MARKS)
def test_a_mask_is_understood_whatever_its_name_its_polarity_and_its_side(kind):
    (marks, meaning), right = MARKS[kind], zoo.real(12)  # every row has some padding
    net = Pooled(meaning)
    expected = novelty(net, marks, right, 0)
    torch.testing.assert_close(novelty(net, marks, right.flip(1), 29), expected, rtol=1e-3, atol=0)


def test_lengths_are_understood_whatever_their_name():
    net, real = Pooled(lambda sizes: torch.arange(12) < sizes[:, None]), zoo.real(12)
    first, second = (novelty(net, lambda real: real.sum(1), real, junk) for junk in (0, 29))
    torch.testing.assert_close(first, second)


def test_flags_that_hide_nothing_are_not_taken_for_a_mask():
    net, real = Pooled(lambda flags: 1 + flags), zoo.real(12)
    first, second = (novelty(net, lambda real: real.long(), real, junk) for junk in (0, 29))
    assert not torch.allclose(first, second, rtol=0.05)


def test_an_input_with_mask_in_its_name_has_a_fence():
    class Views(zoo.TwoInputs):
        def forward(self, image, masked_view):
            return super().forward(image, masked_view.tanh())

    def rows():
        return (torch.randn(60, 3, 8, 8), torch.randn(60, 5)), torch.arange(60) % 3

    model, ((image, view), _) = rgpr.fit(Views(), rows(), rows()), rows()
    assert model.distance((image, 1e4 * view)).min() > 1e3


class ByBatch(nn.Module):
    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, x):
        return x - self.share * x.mean(dim=0)


def test_rows_that_depend_on_their_batch_are_refused_unless_that_is_tiny():
    (x, y), strong = cases.data(), cases.network().insert(0, ByBatch(1.0))
    with pytest.raises(ValueError, match="depend on the other rows"):
        cases.fitted("kron", strong)
    model = cases.fitted("kron", strong, train=list(zip(x.split(1), y.split(1), strict=True)))
    with pytest.raises(ValueError, match="depend on the other rows"):
        model.predict(x)
    assert len(cases.fitted("kron", cases.network().insert(0, ByBatch(1e-3))).predict(x)) == 96


@pytest.mark.parametrize("name", ["kron", "linearized", "dropout", "rgpr.fit"])
def test_a_network_that_takes_one_row_at_a_time_is_given_that(name):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=30, initializer_range=0.3, **sizes)  # no pad token
    net, ids = transformers.GPT2ForSequenceClassification(config).eval(), torch.randint(30, (60, 6))
    train, validation = ((part, torch.arange(30) % 2) for part in ids.split(30))
    model = (
        rgpr.fit(net, train, validation) if "." in name else cases.extended(name, net, train=train)
    )
    found, logits = model.predict(ids), torch.cat([net(row).logits for row in ids.split(1)])
    assert torch.corrcoef(torch.stack([found.mean.flatten(), logits.flatten()]))[0, 1] > 0.9
    assert name == "dropout" or found.labels.equal(logits.argmax(dim=1))


def test_a_batch_of_graphs_is_refused_as_one():
    class Graphs(nn.Linear):
        def forward(self, x, edge_index): ...

    batch = {"x": torch.randn(9, 4), "edge_index": torch.randint(9, (2, 14))}
    with pytest.raises(ValueError, match="batch of graphs.*pad the graphs"):
        rgpr.PointEstimate(Graphs(4, 3)).predict(batch)
