"""Sums of wide rows at a low rank."""

import pytest
import torch

import rgpr
from rgpr import metrics
from rgpr.sums import gram
from tests.decisions.simulation import trained


@pytest.mark.parametrize("rows", [100, 1500])
def test_the_low_rank_sum_gives_nearly_the_exact_distances(rows):
    def draw(rows):
        return (torch.randn(rows, 1200) / torch.arange(1, 1201) ** 0.7).double() @ mixing

    mixing = torch.linalg.qr(torch.randn(1200, 1200).double()).Q
    x, new, found = draw(rows), draw(50), []
    for exact in (True, False):
        sums = gram.Gram(exact=exact)
        for block in x.split(1024):
            sums.add(block)
        values, vectors, left_out = sums.decomposed(None, None, 0.1 * x[:3])
        assert len(values) + len(left_out) == 1200
        found.append(((new @ vectors).square() / (values + 1e-3)).sum(dim=1))
    torch.testing.assert_close(*found, rtol=0.2, atol=0)


def test_beyond_the_rank_the_file_grows_with_the_width_and_detection_stays(tmp_path, monkeypatch):
    def fit(width, exact):
        monkeypatch.setattr(gram, "WIDEST", exact)
        monkeypatch.setattr(gram, "_LEADING", exact * 3 // 4)
        model = rgpr.fit(networks[width], (x[:600], y[:600]), (x[600:900], y[600:900]))
        model.save(tmp_path / "model")
        loaded = rgpr.load(tmp_path / "model", networks[width])
        assert loaded.predict(x).novelty.equal(model.predict(x).novelty)
        scores = (-model.predict(each).novelty for each in (x[900:], 0.6 * x[900:] + 1))
        return metrics.auroc(*scores), (tmp_path / "model").stat().st_size

    y = torch.arange(1500) % 3
    x = 3 * torch.eye(3, 8)[y] + torch.randn(1500, 8)
    networks = {width: trained(x[:600], y[:600], 3, 30, width=width) for width in (200, 600)}
    (_, narrow), (found, wide), (exact, whole) = fit(200, 128), fit(600, 128), fit(600, 1024)
    assert wide < 3.1 * narrow < whole
    assert found == pytest.approx(exact, abs=0.01)
    assert exact > 0.7
