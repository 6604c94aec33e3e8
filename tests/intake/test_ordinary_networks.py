"""Networks that mask classes, fill gaps in, score choices, or put learnt tokens before a text."""

import pytest
import torch
from torch import nn

import rgpr
from rgpr import metrics
from tests import cases, zoo


class Masking(nn.Sequential):
    def forward(self, x):
        return super().forward(x).masked_fill((x[:, 3:] > 1) & (torch.arange(3) == 2), self.fill)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_a_masked_class_gets_nothing_and_the_others_keep_their_probabilities(fill):
    net, parts = Masking(*cases.network()), [cases.data(rows=600, seed=seed) for seed in range(3)]
    net.fill = fill
    train, validation, (x, _) = ((x, y.masked_fill((x[:, 3] > 1) & (y == 2), 0)) for x, y in parts)
    model = rgpr.fit(net, train, validation)
    found = model.predict(x)
    masked = found[x[:, 3] > 1]  # a large variance takes every class towards 1/C, this one too
    assert masked.probs[masked.residual_variance < 10, 2].max() < 1e-4
    assert masked.probs[:, 2].mean() < 1e-4
    tempered = (net(x).detach().double() / model.base.temperature).softmax(1)
    torch.testing.assert_close(model.base.predict(x).probs, tempered, rtol=0, atol=1e-5)
    divergence = (tempered.xlogy(tempered) - tempered.xlogy(found.probs)).sum(dim=1).mean()
    assert divergence < 0.01  # what the residual may cost
    assert 0.01 < (found.p_value <= 0.05).double().mean() < 0.1


class Filling(nn.Module):
    def forward(self, x):
        return x.nan_to_num(0.5)


def test_gaps_are_taken_if_the_network_fills_them_in_even_if_the_first_rows_have_none():
    (x, y), net = cases.data(rows=900), cases.network().insert(0, Filling())
    x[200::7, 3] = torch.nan
    model = rgpr.fit(net, (x[:500], y[:500]), (x[500:], y[500:]))
    assert model.predict(x).labels.equal(net(x).argmax(1))
    assert (model.predict(x[200::7]).p_value <= 0.05).double().mean() < 0.12
    assert (model.predict(1e3 * x).p_value <= 0.05).all()
    x[3, 0] = torch.inf
    with pytest.raises(ValueError, match="inf in row 3 "):
        model.predict(x)


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.score = nn.EmbeddingBag(60, 8), nn.Linear(8, 1)

    def forward(self, ids):
        return self.score(self.embedding(ids.flatten(0, 1))).view(len(ids), -1)


def test_a_network_that_folds_its_choices_into_the_rows_is_tapped_for_each_question():
    net, ids = Choosing(), torch.randint(6, (900, 4, 5))
    model = rgpr.fit(net, validation=(ids[:600], net(ids[:600]).argmax(1)))
    found, strange = model.predict(ids[600:]), model.predict(torch.randint(6, 60, (99, 4, 5)))
    torch.testing.assert_close(
        model.predict(ids[600:], batch_size=1).novelty, found.novelty, atol=1e-2, rtol=1e-3
    )
    assert metrics.auroc(-found.novelty, -strange.novelty) > 0.9


class Prompted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.prompt = nn.Embedding(30, 8), nn.Parameter(torch.randn(20, 8))
        self.block, self.head = (
            nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True),
            nn.Linear(8, 3),
        )

    def forward(self, input_ids, attention_mask):
        h = torch.cat([self.prompt.expand(len(input_ids), -1, -1), self.embedding(input_ids)], 1)
        padding = nn.functional.pad(attention_mask == 0, (20, 0))
        return self.head(self.block(h, src_key_padding_mask=padding)[:, 0])


def test_blocks_are_tapped_without_the_padding_behind_many_learnt_tokens():
    model = rgpr.fit(Prompted(), zoo.labelled("bert"), zoo.labelled("bert", seed=1))
    assert model.layers == ["block", "features"]
    short, long = (model.predict(zoo.inputs("bert", n, seed=2)).by_tap["block"] for n in (9, 14))
    torch.testing.assert_close(long, short, atol=1e-2, rtol=0)
