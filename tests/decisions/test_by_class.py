"""Sets and p-values hold their levels for each class."""

import pytest
import torch
from torch import nn

import rgpr
from tests.decisions.simulation import calibrated, classes, identity_tagger, trained, with_novelty

RARE = [0.485, 0.485, 0.03]


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("rows", [12, 100, 1000])
def test_sets_cover_all_rows_and_each_class_that_has_enough(rows, ties):
    covered = []
    for _ in range(150):
        logits, labels = classes(400, RARE, ties=ties)
        sets = calibrated(*classes(rows, RARE, ties=ties)).predict(logits, batch_size=400).sets(0.9)
        covered.append(torch.stack([sets[range(400), labels], labels]))
    right, labels = torch.cat(covered, dim=1)
    assert 0.89 < right.double().mean() < 0.96
    for each in range(3 if rows == 1000 else 0):
        assert 0.88 < right[labels == each].double().mean() < 0.95


@pytest.mark.parametrize("counts", [(40, 17, 3), (30, 9, 10), (25, 18, 17, 1), (19, 19, 8, 2, 1)])
def test_over_all_choices_of_the_new_row_no_group_misses_more_than_its_share(counts):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    logits = torch.randn(len(labels), len(counts)) + 4 * torch.eye(len(counts))[0]
    missed = torch.zeros(len(labels))
    for new in range(len(labels)):
        others = torch.arange(len(labels)) != new
        found = calibrated(logits[others], labels[others]).predict(logits[new, None])
        missed[new] = ~found.sets(0.9)[0, labels[new]]
    assert len(labels) // 10 - 2 <= missed.sum() <= len(labels) // 10
    assert missed[labels == 0].sum() <= counts[0] // 10


@pytest.mark.parametrize(("size", "rows"), [(100, 1000), (100, 5000), (1000, 5000)])
def test_with_few_rows_of_many_classes_the_sets_and_the_p_values_are_the_common_ones(size, rows):
    (logits, labels), new = classes(rows, [1.0] * size, 3), classes(300, [1.0] * size, 3)[0]
    model = calibrated(logits, labels)
    found, novelty, strange = (
        model.predict(new),
        model.predict(logits).novelty,
        model.predict(0.7 * new),
    )
    common = logits.softmax(dim=1)[range(rows), labels].quantile(0.1)
    assert found.sets(0.9).sum() / (found.probs >= common).sum() == pytest.approx(1, abs=0.03)
    caught, beyond = strange.p_value <= 0.05, strange.novelty > novelty.quantile(0.95)
    assert beyond.double().mean() > 0.1
    assert caught.double().mean() == pytest.approx(beyond.double().mean().item(), abs=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [3, 100])
def test_the_sets_are_torchcps(size):
    from torchcp.classification import predictor, score

    shares = RARE if size == 3 else [1.0] * size
    (logits, labels), new = classes(1999, shares), classes(500, shares)[0].double()
    kind = predictor.ClassWisePredictor if size == 3 else predictor.SplitPredictor
    theirs = kind(score.THR())
    theirs.calculate_threshold(logits.double(), labels, 0.1 + 1e-6)
    sets = calibrated(logits, labels).predict(new).sets(0.9)
    assert sets.equal(theirs.predict_with_logits(new).bool())


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("rows", [300, 2000])
def test_a_class_that_looks_strange_is_rejected_no_more_than_the_others(rows, ties):
    def draw(rows):
        labels = torch.multinomial(torch.tensor(RARE), rows, replacement=True)
        novelty = torch.randn(rows) + 3 * (labels == 2)
        return labels, novelty.round() if ties else novelty

    def p_values(shift):
        return model.predict(with_novelty(labels, novelty + shift, 3), batch_size=1000).p_value

    rejected, caught = [], []
    for _ in range(100):
        held, scores = draw(rows)
        model, (labels, novelty) = calibrated(with_novelty(held, scores, 3), held), draw(1000)
        rejected.append(torch.stack([p_values(0) <= 0.05, labels]))
        caught.append(p_values(4)[labels < 2] <= 0.05)
        assert p_values(40).max() == 1 / (rows + 1)
    flags, labels = torch.cat(rejected, dim=1)
    assert flags.double().mean() <= 0.05
    # The common p-value alone rejects three quarters of them. With 9 rows, 1 in 10 is the least.
    assert flags[labels == 2].double().mean() < (0.07 if rows == 2000 else 0.22)
    assert torch.cat(caught).double().mean() > 0.85


def test_a_class_with_seven_training_rows_is_accepted_by_the_model_its_module_and_its_file(
    tmp_path,
):
    y = torch.multinomial(torch.tensor(RARE), 9000, replacement=True)
    y[:300] = torch.arange(300) % 2
    y[:7] = 2
    x = 5 * torch.eye(3, 8)[y] + torch.randn(9000, 8)
    network = trained(x[:300], y[:300], 3)
    model = rgpr.fit(network, (x[:300], y[:300]), (x[300:5000], y[300:5000]))
    model.save(tmp_path / "model")
    x, y, loaded = x[5000:], y[5000:], rgpr.load(tmp_path / "model", network)
    for found in (model.predict(x).p_value, loaded.module()(x)["p_value"]):
        assert (found[y == 2] <= 0.05).double().mean() < 0.13
    assert (model.predict(20 * x).p_value <= 0.001).all()
    scores = rgpr.evaluate(model, (x, y)).scores
    covered = model.predict(x).sets(0.9)
    worst = min(covered[y == each, each].double().mean() for each in range(3))
    assert scores["coverage at 90%, worst class"]["model"] == pytest.approx(worst)
    assert 0.03 < scores["rejected at 5%, worst class"]["model"] < 0.13


def test_the_commonest_tag_does_not_hide_the_others():
    def sentences(count):
        logits, labels = classes(30 * count, [0.94, 0.03, 0.03], 2)
        return logits.view(count, 30, 3), labels.view(count, 30)

    model, covered = rgpr.fit(identity_tagger(3), sentences(100), sentences(100)), []
    for _ in range(20):
        logits, labels = sentences(100)
        sets = model.calibrate(sentences(100)).predict(logits).sets(0.9)
        covered.append(torch.stack([sets.gather(2, labels[..., None]).flatten(), labels.flatten()]))
    right, labels = torch.cat(covered, dim=1)
    assert all(0.88 < right[labels == each].double().mean() < 0.97 for each in range(3))


@pytest.mark.parametrize("form", ["classes", "no last layer", "one logit", "multilabel"])
def test_a_network_trained_with_class_weights_gets_the_true_shares_and_keeps_its_labels(form):
    shares = torch.tensor([0.9, 0.1] if form == "one logit" else [0.9, 0.07, 0.03])
    y = torch.multinomial(shares, 9000, replacement=True)
    x, likelihood = 1.2 * torch.eye(3, 6)[y] + torch.randn(9000, 6), "classification"
    if form in ("one logit", "multilabel"):
        wanted = nn.functional.one_hot(y)[:, 1:].float()
        loss = nn.functional.binary_cross_entropy_with_logits
        network = trained(
            x[:3000], wanted[:3000], len(shares) - 1, loss=loss, pos_weight=1 / shares[1:]
        )
        y, likelihood = (y, likelihood) if form == "one logit" else (wanted, form)
    else:
        network = trained(x[:3000], y[:3000], 3, weight=1 / shares)
        network = nn.Sequential(network, nn.LeakyReLU(0.9)) if form == "no last layer" else network
    model = rgpr.fit(network, (x[:3000], y[:3000]), (x[3000:5000], y[3000:5000]), likelihood)
    found, logits = model.predict(x[5000:]), network(x[5000:])
    assert (found.probs.mean(dim=0) - shares[-found.probs.shape[1] :]).abs().max() < 0.025
    own = logits.argmax(dim=1) if logits.shape[1] == 3 else (logits > 0).squeeze(1)
    assert found.labels.equal(own.to(found.labels.dtype))
    assert model.module(0.9)(x[5000:])["labels"].equal(found.labels)
    assert found.confidence.min() < 0.3  # which the most probable class never has
    if form in ("classes", "one logit"):
        far = x[:2000] * (1.01 * model.radius(0.55) / model.distance(x[:2000]))[:, None].float()
        far = far[model.distance(far) >= model.radius(0.55)]
        assert model.predict(far).probs.max() <= 0.55


def test_a_network_without_a_bias_gets_none():
    for size, rows in [(3, 100), (3, 2000), (100, 2000)] * 3:
        logits, labels = classes(300 + rows, torch.rand(size) + 0.1)
        train, validation = (logits[:300], labels[:300]), (logits[300:], labels[300:])
        model = rgpr.fit(nn.Identity(), train, validation)
        assert model.predict(logits).mean.allclose(logits.double() / model.base.temperature)
