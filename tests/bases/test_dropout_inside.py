"""MC dropout finds the dropout inside recurrent layers and attention, in any layout."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import rgpr


class Sequence(nn.Module):
    def __init__(self, layer, run, time_first):
        super().__init__()
        self.layer, self.run, self.time_first, self.head = layer, run, time_first, nn.Linear(8, 2)

    def forward(self, x):
        h = self.run(self.layer, x.transpose(0, 1) if self.time_first else x)
        return self.head(h[-1] if self.time_first else h[:, -1])


def recurrent(kind):
    return lambda first: (kind(8, 8, 2, dropout=0.4, batch_first=first), lambda f, x: f(x)[0])


LAYERS = {
    "lstm": recurrent(nn.LSTM),
    "gru": recurrent(nn.GRU),
    "rnn": recurrent(nn.RNN),
    "attention": lambda first: (
        nn.MultiheadAttention(8, 2, dropout=0.4, batch_first=first),
        lambda f, x: f(x, x, x)[0],
    ),
    "encoder": lambda first: (
        nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=first),
        lambda f, x: f(x),
    ),
    "plain": lambda first: (nn.Dropout(0.4), lambda f, x: f(x).cumsum(int(first))),
}


@pytest.mark.parametrize("time_first", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_the_variance_is_that_of_train_mode_and_a_row_ignores_its_batch(name, time_first):
    net, x = Sequence(*LAYERS[name](not time_first), time_first), torch.randn(6, 6, 8)
    with torch.no_grad():
        expected = net(x.repeat(2000, 1, 1)).view(2000, 6, 2).var(dim=0).mean().item()
    model = rgpr.MCDropout(net)
    assert model.predict(x, samples=400).variance.mean() == pytest.approx(expected, rel=0.2)
    torch.testing.assert_close(
        model.predict(x[2:3]).variance, model.predict(x).variance[2:3], rtol=1e-3, atol=1e-7
    )
    assert net.training


def test_fused_attention_that_asks_for_its_mode_is_sampled_too():
    class Fused(nn.Module):
        def forward(self, x):
            h = x[:, None]
            return functional.scaled_dot_product_attention(h, h, h, dropout_p=0.4 * self.training)[
                :, 0
            ]

    net, x = Sequence(Fused(), lambda f, x: f(x), False), torch.randn(6, 6, 8)
    with torch.no_grad():
        expected = net(x.repeat(2000, 1, 1)).view(2000, 6, 2).var(dim=0).mean().item()
    found = rgpr.MCDropout(net).predict(x, samples=400).variance.mean()
    assert found == pytest.approx(expected, rel=0.2)
