import matplotlib.pyplot as plt
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from rgpr import metrics
from tests import cases


@pytest.mark.parametrize("with_train", [False, True])
def test_the_scores_are_those_worked_out_one_by_one_though_the_loader_shuffles(with_train):
    net, (train, validation, (x, y)) = (
        cases.network(),
        (cases.data(rows=300, seed=s) for s in range(3)),
    )
    model, wide = rgpr.fit(net, train, validation), 2 * torch.randn(200, 4)
    loader = DataLoader(TensorDataset(x, y), 64, shuffle=True)
    found = rgpr.evaluate(model, loader, {"<wide>": wide}, train=train if with_train else None)
    both, is_outlier = torch.cat([x, wide]), torch.arange(500) >= 300
    with torch.no_grad():
        logits, features = net(both), functional.normalize(net[:-1](both))
        bank = functional.normalize(net[:-1](train[0] if with_train else x))
    distances = NearestNeighbors(n_neighbors=11).fit(bank).kneighbors(features)[0]
    scores = {
        "model": model.predict(both).novelty,
        "softmax": -logits.double().softmax(dim=1).amax(dim=1),
        "energy": -logits.logsumexp(dim=1),
        "kNN": [*distances[:300, 9 if with_train else 10], *distances[300:, 9]],
    }
    expected = {name: roc_auc_score(is_outlier, values) for name, values in scores.items()}
    assert found.scores["AUROC, <wide>"] == pytest.approx(expected, abs=2e-3)
    assert found.scores["NLL"]["model"] == pytest.approx(metrics.nll(model.predict(x).probs, y))
    assert f"{expected['model']:.1%}" in str(found)
    assert "AUROC, &lt;wide&gt;" in found._repr_html_()


@pytest.mark.parametrize(("name", "kind"), cases.EVERY)
def test_every_model_can_be_evaluated(name, kind):
    model, test = cases.extended(name, None, kind), cases.data(kind, seed=1)
    found = rgpr.evaluate(model.calibrate(cases.data(kind, seed=2)), test, {"far": 1e9 * test[0]})
    assert found.scores["AUROC, far"]["model"] > 0.99
    assert 0.75 < found.scores["coverage at 90%"]["model"] <= 1


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="fitted model"):
        rgpr.evaluate(cases.network(), cases.data())
    with pytest.raises(TypeError, match="name each set"):
        rgpr.evaluate(cases.fitted("point"), cases.data(), cases.data()[0])


def test_the_plots_draw_the_numbers_on_the_axes_given():
    figure, (left, right) = plt.subplots(1, 2)
    probs, labels = torch.tensor([[0.9, 0.1]] * 4 + [[0.3, 0.7]] * 2), [0, 0, 0, 1, 1, 0]
    assert rgpr.plots.reliability(probs, labels, ax=left) is left
    assert left.collections[0].get_offsets().ravel().tolist() == pytest.approx(
        [0.7, 0.5, 0.9, 0.75]
    )
    far = cases.extended("kron", taps="radial").predict(1e38 * torch.eye(4))
    assert rgpr.plots.novelty([0.0, 1, 2, 3], {"a": [2.5, 4], "b": far}, ax=right) is right
    texts = [text.get_text() for text in right.get_legend().get_texts()]
    assert texts == ["inliers", "a: AUROC 87.5 %", "b: AUROC 100.0 %"]
    figure.canvas.draw()
    plt.close(figure)
