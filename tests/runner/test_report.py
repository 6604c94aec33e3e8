import re
from pathlib import Path

from rgpr_lab.runner.cli import main


def pages(folder):
    return {path.stem: path.read_text(encoding="utf-8") for path in Path(folder).glob("*.html")}


def test_the_report_is_linked_offline_and_goes_on_after_a_failure(add, capsys):
    text = "See [it](2_last.ipynb), [not this](3_absent.ipynb), $a_1 * b_1$ and `$HOME/$x`."
    add("0_index", "import os; print(profile * 2, '<b>', os.environ['MKL_NUM_THREADS'])", text)
    add("1_broken", "raise ValueError('planted')")
    add("2_last", "pass")
    assert main(["report", "--profile", "cpu"]) == 1
    printed = capsys.readouterr()
    assert "Unfinished: broken" in printed.err
    assert all(part in printed.out for part in ("[3/3]", "broken: failed", "last: done"))
    site = pages("report")
    assert set(site) == {"index", "guide", "broken", "last", "all-claims", "api-reference"}
    link = '<a href="last.html">it</a>, not this,'
    for expected in ("cpucpu &lt;b&gt; 1", link, "<msub>", "$HOME/$x", "<details", "profile=cpu"):
        assert expected in site["guide"]
    assert "planted" in site["broken"]
    assert re.search(r'class="problem"><a href="broken.html"', site["index"])
    assert not re.search(r"<script|(src|href)=\"(https?:)?//", "".join(site.values()))

    assert main(["report", "--from", "report", "--out", "again"]) == 1
    assert pages("again").keys() == site.keys()
