"""What every detector promises, and that a new one is one small class."""

import pytest
import torch

import rgpr
from rgpr._passes.network.hooks import Site
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Tap
from rgpr._passes.taps.views import View
from rgpr.novelty.detector import EVIDENCE, Detector, Place
from rgpr.novelty.radial import Radial
from tests import cases

TAP = Tap("features", Site("head", 1, "input"), View())


def learnt(kind, passes):
    places = (Place(TAP, 5, False, True, classes) for classes in (True, False))
    detector = next(each for each in map(kind.at, places) if each is not None)
    for seen in passes:
        detector.update(seen)
    detector.finalize()
    return detector


@pytest.mark.parametrize("kind", Radial.KINDS)
def test_a_detector_ignores_the_batches_and_its_buffers_are_its_whole_state(kind):
    logits = torch.randn(300, 3).double()
    seen = Pass(logits, taps={"features": torch.randn(300, 5).double()}, predicted=logits.argmax(1))
    whole, parts = (
        learnt(kind, [seen[rows] for rows in torch.arange(300).split(n)]) for n in (300, 7)
    )
    assert [column.shape for column in whole(seen)] == [(300, 1)] * len(kind.ROLES)
    torch.testing.assert_close(parts(seen), whole(seen))
    torch.testing.assert_close(kind(TAP).replaced(**whole.state_dict())(seen), whole(seen))


class Energy(Detector):
    ROLES = (EVIDENCE,)

    def forward(self, seen):
        return [-seen.outputs.to(seen.taps[self.tap.name]).logsumexp(dim=1, keepdim=True)]


def test_a_new_detector_is_tuned_saved_and_exported_with_the_others(monkeypatch, tmp_path):
    net, (train, validation, (x, _)) = cases.network(), (cases.data(seed=s) for s in range(3))
    before = rgpr.fit(net, train, validation).predict(x).novelty
    monkeypatch.setattr(Radial, "KINDS", (*Radial.KINDS, Energy))
    (model := rgpr.fit(net, train, validation)).save(tmp_path / "model")
    novelty = model.predict(x).novelty
    assert not torch.allclose(novelty, before, atol=0.01)
    assert rgpr.load(tmp_path / "model", net).predict(x).novelty.equal(novelty)
    torch.testing.assert_close(model.module()(x)["novelty"].double(), novelty, atol=1e-3, rtol=0)
