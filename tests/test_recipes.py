"""Each recipe of the manual, pasted into an empty namespace."""

import re

import pytest
import tokenizers
import transformers

import rgpr
from tests.test_examples import ROOT

PAGE = (ROOT / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## ([^\n]*)\n(?:(?!^## ).)*?```python\n(.*?)```", PAGE, re.S | re.M))


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _small_downloads(monkeypatch):
    """Tiny models take the place of the pretrained ones, which tests/slow downloads."""
    words = ["[PAD]", "[UNK]", *dict.fromkeys(re.findall(r"[A-Za-z]+", "".join(RECIPES.values())))]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="[PAD]", model_max_length=12
    )
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
    )
    for task in ("Sequence", "Token"):
        kind = getattr(transformers, f"AutoModelFor{task}Classification")
        monkeypatch.setattr(kind, "from_pretrained", lambda _, k=kind: k.from_config(config).eval())


def follow(heading):
    assert RECIPES[heading].startswith("import ")
    exec(RECIPES[heading], names := {})
    return names


def test_each_recipe_has_a_test():
    tested = re.findall(
        r'follow\("(.*?)"\)', (ROOT / "tests" / "test_recipes.py").read_text("utf-8")
    )
    assert RECIPES
    assert set(RECIPES) <= set(tested)


def test_an_imbalanced_table():
    names = follow("An imbalanced table")
    found, truth = names["found"], names["y"][5000:].numpy()
    assert found["prob_failed"].mean() == pytest.approx(truth.mean(), abs=0.015)
    assert names["flagged"]["reason"][5003] == "column: age"

    def cost(refused):
        return (refused & (truth == 0)).sum() + 10 * (~refused & (truth == 1)).sum()

    assert cost(found["refuse"]) < cost(found["label"] == "failed")


def test_a_weekly_check(capsys):
    follow("A weekly check for drift")
    calm, stuck = capsys.readouterr().out.splitlines()
    assert calm == "week 1 []"
    assert "'column: income'" in stuck
    assert "'column: age'" not in stuck


def test_retraining():
    names = follow("After retraining, or with new labels")
    x, y = names["validation"]
    sets = rgpr.load("uncertainty.safetensors", names["network"]).predict(x).sets(0.9)
    assert 0.86 < sets[range(len(y)), y].double().mean() < 0.94


def test_a_regression(capsys):
    follow("A regression on a table")
    assert capsys.readouterr().out.split()[:3] == ["mean", "lower", "upper"]


@pytest.mark.usefixtures("_small_downloads")
def test_a_classifier_of_texts():
    names = follow("A Hugging Face classifier")
    assert names["model"].predict(names["new"]).to_frame()["label"].str.startswith("LABEL_").all()


@pytest.mark.usefixtures("_small_downloads")
def test_a_tagger():
    doubtful = follow("A tagger")["doubtful"]
    assert doubtful.shape == (2, 4)
    assert not doubtful[1, 3]


def test_an_encoder():
    assert follow("An encoder, and data without labels")["unusual"].all()


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module():
    names = follow("A Lightning module")
    x, y = names["sets"][1].tensors
    labels = rgpr.load("uncertainty.safetensors", names["module"]).predict(x).labels
    assert (labels == y).double().mean() > 0.9


def test_serving():
    names = follow("Serving with ONNX")
    assert (names["sets"] == names["model"].predict(names["x"][:5]).sets(0.9).numpy()).all()
