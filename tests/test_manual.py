"""The words of all pages: the notebooks, the manual, the README and the site's own."""

import re
from pathlib import Path

import nbformat

from rgpr_lab import claims, results
from rgpr_lab.claims.causes import CAUSES
from rgpr_lab.runner.notebooks.catalogue import notebooks

ROOT = Path(__file__).parents[1]
TEMPLATES = ROOT / "notebooks" / "rgpr_lab" / "runner" / "report" / "templates"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
FOR_DEVELOPERS = ("contributing.md", "formats.md", "sweeps.md", "data.md", "command.md")
NOT_PROSE = re.compile(
    r"```.*?```|`[^`]*`|\$\$.*?\$\$|\$[^$]*\$|\]\([^)]*\)|{[{%].*?[%}]}", re.DOTALL
)
SHORT_NAME = re.compile(r"\b\w*[A-Z]\w*[A-Z]\w*")
# A page puts a term in italics where it first explains it, as in "a *tap* is a layer".
EXPLAINED = re.compile(r"\b(?:[Aa]n?|[Tt]he|[Ii]ts|[Tt]heir|called) \*([a-z][\w -]*)\*")


def text_of(path):
    if path.suffix != ".ipynb":
        return path.read_text(encoding="utf-8")
    cells = nbformat.read(path, 4).cells
    return "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def title_of(path):
    return text_of(path).partition("\n")[0].removeprefix("# ")


PAGES = [*(notebook.path for notebook in notebooks().values()), *MANUAL]


def test_a_page_has_one_name_in_its_title_and_in_the_links_to_it():
    assert len(set(map(title_of, PAGES))) == len(PAGES)
    links = [
        (words, (path.parent / file).resolve())
        for path in [*PAGES, ROOT / "README.md"]
        for words, file in re.findall(r"\[([^\[\]]*)\]\(([^():#]+)\)", text_of(path))
    ]
    assert all(target.is_file() for _, target in links)
    named = [(words, title_of(target)) for words, target in links if target in PAGES]
    assert len(named) > len(PAGES)
    assert not [(words, title) for words, title in named if words.lower() != title.lower()]


def test_the_glossary_has_every_term_that_a_page_uses():
    glossary = text_of(notebooks()["index"].path).partition("## Glossary")[2]
    pages = [path for path in [*PAGES, *TEMPLATES.glob("*.md")] if path.name not in FOR_DEVELOPERS]
    texts = [NOT_PROSE.sub("", text_of(path)) for path in pages]
    texts += [*CAUSES.values(), *(f"{claim.statement} {claim.rule}" for claim in claims.CLAIMS)]
    for rows in (rows for name in notebooks() for rows in results.recorded(name)):
        texts += {*rows.method, *rows.metric}  # These head the rows and columns of the tables.
    words = " ".join(texts)
    short = {word.removesuffix("s") for word in SHORT_NAME.findall(words)}
    terms = {re.sub("(e?s|ies)$", "", term) for term in EXPLAINED.findall(words)}
    assert {"RGPR", "AUROC"} <= short
    assert {"tap", "confidence"} <= terms
    lacking = {word for word in short if not re.search(rf"\b{word}", glossary)}
    lacking |= {term for term in terms if term.lower() not in glossary.lower()}
    assert not lacking, ", ".join(sorted(lacking))
