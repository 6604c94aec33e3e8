"""Memory and files grow no faster than the job. Times are left to the speed notebook."""

import pickle

import torch

import rgpr
from rgpr_lab.experiments.benchmarks import peak_megabytes
from rgpr_lab.networks.architectures import mlp


def fitted(*widths, rows=(500, 200)):
    network, x = mlp(*widths).requires_grad_(False), torch.randn(sum(rows), widths[0])
    y = torch.multinomial(network(x).softmax(dim=1), 1)[:, 0]
    return rgpr.fit(network, *zip(x.split(rows), y.split(rows), strict=True))


def test_a_prediction_keeps_what_it_offers_and_a_row_only_its_own():
    model, x = fitted(8, 16, 200), torch.randn(3000, 8)
    found = model.predict(x)
    assert len(pickle.dumps(found)) < 1.1 * 3 * found.probs.nbytes
    assert len(pickle.dumps(found[:1])) < 1.1 * len(pickle.dumps(model.predict(x[:1])))
    torch.testing.assert_close(found[7].mutual_information, found[:9].mutual_information[7:8])


def test_the_modules_memory_does_not_grow_with_the_held_out_rows():
    x, modules = (
        torch.randn(5000, 8),
        [fitted(8, 16, 3, rows=(200, n)).module() for n in (200, 4000)],
    )
    few, many = (peak_megabytes(lambda module=module: module(x)) for module in modules)
    assert many < 1.5 * few
