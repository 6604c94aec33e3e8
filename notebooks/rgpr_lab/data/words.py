"""Sentences with a tag for each word: WNUT-17 (Derczynski et al., 2017), or made-up ones."""

from __future__ import annotations

import random

from rgpr_lab.data import sources

Sentence = list[tuple[str, str]]  # each word, with its tag
TAGS = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]
_ADDRESS = "leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603/"
_KINDS = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}
_NAMES = {
    "PER": "Ada Alan Grace Emmy Carl Paris Jordan Ford",
    "LOC": "Ulm Lima Oslo Cairo Paris Jordan Quito",
    "ORG": "Acme Globex Initech Ford Umbrella",
    "product": "Zune Walkman Tetris Lego Kindle",
}
_FORMS = (
    "PER went to LOC",
    "we met PER at ORG today",
    "ORG opened an office in LOC",
    "have you heard of ANY",
    "my friend PER likes ANY a lot",
    "yesterday we talked about ANY",
)
VOCABULARY = sorted({word for text in (*_NAMES.values(), *_FORMS) for word in text.split()})


def wnut(file: str) -> list[Sentence]:
    """One of its files, with CoNLL's tags. Products and creative works keep their own."""

    def tagged(line: str) -> tuple[str, str]:
        word, tag = line.split("\t")
        return word, tag[:2] + _KINDS.get(tag[2:], tag[2:])

    text = sources.download(f"wnut17-{file}", _ADDRESS + file).decode()
    blocks = ([line for line in block.splitlines() if line.strip()] for block in text.split("\n\n"))
    return [list(map(tagged, lines)) for lines in blocks if lines]


def made_up(count: int, seed: int, *, products: bool) -> list[Sentence]:
    """Some names are of two kinds, so that not every tag can be told."""
    choose, kinds = random.Random(seed).choice, list(_NAMES)[: 3 + products]

    def filled(word: str) -> tuple[str, str]:
        kind = choose(kinds) if word == "ANY" else word
        return (choose(_NAMES[kind].split()), f"B-{kind}") if kind in _NAMES else (word, "O")

    return [list(map(filled, choose(_FORMS).split())) for _ in range(count)]
