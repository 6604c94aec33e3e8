"""Real models, loaded by name from the Hugging Face Hub."""

import pytest
import timm
import torch
import transformers
from sklearn.datasets import load_digits, load_sample_images
from torch import nn
from torch.nn import functional

import rgpr
from rgpr import metrics
from tests.test_module import assert_agrees, through_onnx
from tests.test_recipes import follow

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def reviews():
    things = ["The film", "This book, which a friend lent me last week,", "Dinner", "Her new album"]
    verdicts = ["dull", "awful from start to end", "a waste of time", "not good", "clumsy", "bad"]
    verdicts += ["great", "a joy from start to end", "well worth it", "not bad", "moving", "fun"]
    texts = [f"{thing} was {verdict}." for thing in things for verdict in verdicts]
    return texts, torch.tensor([0] * 6 + [1] * 6).repeat(len(things))


def test_distilbert_needs_no_wrapper(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    texts, labels = reviews()

    def tokenized(rows, **options):
        return tokenizer(texts[rows], return_tensors="pt", **{"padding": True} | options)

    train = [(tokenized(slice(i, i + 6)), labels[i : i + 6]) for i in range(0, len(texts), 6)]
    assert len({x.input_ids.shape[1] for x, _ in train}) > 1
    base = rgpr.LastLayerLaplace(net, prior_precision=100.0).fit(train)
    model = rgpr.RGPR(base, taps="whitened").fit(train).tune(train)
    blocks = [f"distilbert.transformer.layer.{index}" for index in (1, 2, 4, 5)]
    assert model.layers == [*blocks, "features"]

    x = tokenized(slice(None))
    prediction = model.predict(x)
    with torch.no_grad():
        assert prediction.mean.equal(net(**x).logits.double())
    assert metrics.accuracy(prediction.probs, labels) > 0.9
    longer = model.predict(tokenized(slice(None), padding="max_length", max_length=60))
    torch.testing.assert_close(longer.variance, prediction.variance, rtol=1e-3, atol=0)
    assert_agrees(model.module()(**x), prediction, 1e-3)
    model.save(tmp_path / "model")
    assert rgpr.load(tmp_path / "model", net).predict(x).probs.equal(prediction.probs)


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = nn.Linear(384, 10)

    def forward(self, pixel_values):
        return self.head(self.encoder(pixel_values).pooler_output)


def test_dinov2_with_a_linear_head_is_tapped_in_its_blocks():
    digits, net = load_digits(), Probe().eval()
    x = torch.tensor(digits.images[:600, None]).float().expand(-1, 3, -1, -1) / 4 - 2
    x, y = functional.interpolate(x, 56, mode="bilinear"), torch.tensor(digits.target[:600])
    with torch.no_grad():
        features = net.encoder(x).pooler_output
    optimizer = torch.optim.Adam(net.head.parameters(), 0.003)
    for _ in range(300):
        optimizer.zero_grad()
        functional.cross_entropy(net.head(features[:400]), y[:400]).backward()
        optimizer.step()
    train, validation, test = (x[:400], y[:400]), (x[400:500], y[400:500]), x[500:]
    base = rgpr.LastLayerLaplace(net, prior_precision=1e4).fit(train)
    model = rgpr.RGPR(base, taps="whitened").fit(train).tune(validation)
    assert model.layers == [
        "input",
        *(f"encoder.encoder.layer.{i}" for i in (2, 5, 8, 11)),
        "features",
    ]
    prediction = model.predict(test)
    with torch.no_grad():
        assert prediction.mean.equal(net(test).double())
    assert metrics.accuracy(prediction.probs, y[500:]) > 0.7
    noise = model.predict(4 * torch.rand_like(test) - 2)
    assert metrics.auroc(-prediction.residual_variance, -noise.residual_variance) > 0.99
    assert model.predict(1e6 * test[:8]).confidence.max() < 0.1 + 1e-3


@pytest.mark.parametrize("taps", ["standardized", "whitened"])
def test_onnx_runtime_agrees_with_predict_on_a_resnet_near_and_far(taps, tmp_path):
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    photographs = torch.tensor(load_sample_images().images[0]).permute(2, 0, 1) / 64 - 2
    x = photographs.unfold(1, 112, 35).unfold(2, 112, 35).flatten(1, 2).transpose(0, 1)
    x = x[torch.randperm(len(x))]
    with torch.no_grad():
        train = x[16:], net(x[16:]).argmax(dim=1)
    base = rgpr.LastLayerLaplace(net, prior_precision=1e3).fit(train)
    model = rgpr.RGPR(base, taps=taps).fit(train)
    run = through_onnx(model.module(), {"x": x[:3]}, tmp_path / "model.onnx")
    for rows in (x[:16], x[:1], 1e6 * x[:16]):
        assert_agrees(run(x=rows.contiguous()), model.predict(rows), 1e-4)


def test_a_stock_encoder_and_a_few_unlabelled_texts_are_enough():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", reviews()[0]
    tokenizer, net = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    given = [f"{start}{text}" for start in ("", "Honestly? ", "In short: ") for text in texts]
    others = ["Set an alarm for six.", "What is the integral of a sine?", "Bus 12 leaves at noon."]
    model = rgpr.fit(net, validation=tokenizer(given, padding=True), likelihood=None)
    rejected = model.predict(tokenizer([*others, *given], padding=True)).p_value <= 0.05
    assert rejected[:3].all()
    assert rejected[3:].double().mean() < 0.1


def test_the_recipes_run_on_the_models_that_they_name():
    names = follow("A Hugging Face classifier")
    ordinary, strange = names["model"].predict(names["new"])
    assert ordinary.to_frame()["label"].item() == "POSITIVE"
    assert strange.novelty > ordinary.novelty
    assert follow("A tagger")["doubtful"].shape[0] == 2
