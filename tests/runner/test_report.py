import re
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest

from rgpr_lab import claims, results
from rgpr_lab.claims.verdicts import OURS
from rgpr_lab.runner.cli import main
from rgpr_lab.runner.notebooks.catalogue import notebooks
from rgpr_lab.runner.report import paper_items, reference, site
from rgpr_lab.runner.report.notebook_page import Page


def pages(folder):
    return {path.stem: path.read_text(encoding="utf-8") for path in Path(folder).glob("*.html")}


def test_the_report_is_linked_offline_and_goes_on_after_a_failure(add, capsys):
    text = "See [it](2_search.ipynb), [not this](3_absent.ipynb), $a_1 * b_1$ and `$HOME/$x`."
    code = "# <i> {0}\nimport os; print(profile * 2, '<b>', os.environ['MKL_NUM_THREADS'])"
    add("0_index", code, text)
    add("1_broken", "raise ValueError('planted')")
    add("2_search", "pass")  # which is the name of one of the site's own pages too
    assert main(["report", "--profile", "cpu"]) == 1
    printed = capsys.readouterr()
    assert "Unfinished: broken" in printed.err
    assert all(part in printed.out for part in ("[3/3]", "broken: failed", "search: done"))
    found = pages("report")
    assert set(found) == {*site.OWN_PAGES, "guide", "broken", "search-notebook"}
    assert re.search(r'href="search-notebook.html">.*it.*</a>, not this,', found["guide"])
    for expected in ("cpucpu &lt;b&gt; 1", "<msub>", "$HOME/$x", "profile=cpu", "A &lt;title&gt;"):
        assert expected in found["guide"]
    assert "<i>" not in found["guide"]
    assert "planted" in found["broken"]
    assert 'class="problem">The run of <a href="broken.html"' in found["index"]
    assert not re.search(r"<(script|link|img)[^>]*=\"(https?:)?//", "".join(found.values()))

    assert main(["report", "--from", "report", "--out", "again"]) == 1
    assert pages("again").keys() == found.keys()


def test_the_whole_site_has_no_dead_link_and_finds_every_item_of_the_papers(tmp_path, capsys):
    """It is made of the notebooks as they are committed."""
    own = [Page(n.replace("index", "guide"), n, "", b.path) for n, b in notebooks().items()]
    site.write(
        own, [run for name in notebooks() for run in results.recorded(name)], "", {}, tmp_path
    )
    assert not capsys.readouterr().err  # Sphinx warns of a dead anchor, or of a broken docstring.
    texts = {path: path.read_text(encoding="utf-8") for path in tmp_path.rglob("*.html")}
    downloads = set()
    for path, text in texts.items():
        for link in set(re.findall(r'<(?:a|img|script|link) [^>]*?(?:href|src)="([^":]*)"', text)):
            file, _, anchor = unquote(link).partition("#")
            target = (path.parent / file.partition("?")[0]).resolve() if file else path
            assert target.is_file(), (path.name, link)
            assert not anchor or f'id="{anchor}"' in texts[target], (path.name, link)
        downloads |= set(re.findall(r'href="([^"]*)" download', text))
    assert len({Path(file).name for file in downloads}) == len(downloads) > len(own)

    items = pages(tmp_path)["paper-items"]
    assert items.count('class="thumbnail"') == sum(map(len, paper_items.ITEMS.values()))
    for name in (name for module in reference.MODULES for name in reference.public(module)):
        assert f'id="{name}"' in texts[tmp_path / "reference" / f"{name}.html"]
    assert "Your notebooks" not in pages(tmp_path)["index"]  # Each page has its place in the menu.


def test_every_numbered_claim_is_listed_under_its_figure_or_table():
    board = claims.scoreboard([])
    listed = {
        (source, judged.claim.item)
        for source in paper_items.ITEMS
        for item in paper_items.items(source, board, [])
        for judged in item.claims or [None]
    }
    numbered = [claim for claim in claims.CLAIMS if claim.item.startswith(("Fig", "Table"))]
    assert listed == {(claim.source, claim.item) for claim in numbered if claim.source != OURS}


def test_an_edited_file_of_an_earlier_site_is_not_overwritten(tmp_path):
    nbformat.write(nbformat.v4.new_notebook(), tmp_path / "own.ipynb")
    own, out = [Page("own", "own", "", tmp_path / "own.ipynb")], tmp_path / "site"
    site.write(own, [], "", {}, out)
    (out / "_static" / "site.css").write_text("mine")
    with pytest.raises(FileExistsError, match="site.css would be overwritten"):
        site.write(own, [], "", {}, out)
    assert (out / "_static" / "site.css").read_text() == "mine"
