import pytest

from rgpr_lab.experiments import environment
from rgpr_lab.runner.cli import main
from rgpr_lab.runner.sweeps import grid


def jobs(tmp_path, text):
    (tmp_path / "grid.yaml").write_text(text, encoding="utf-8-sig")
    return grid.jobs(grid.from_file(tmp_path / "grid.yaml"), here=True)


def test_yaml_values_mean_what_they_mean_in_a_flag(add, tmp_path):
    add("1_demo", "pass")
    found = jobs(tmp_path, "notebook: demo\ngrid: {rate: 1e-3, name: [no, 007], fast: False}")
    assert [job.given for job in found] == [
        {"rate": 0.001, "name": name, "fast": False} for name in ("no", "007")
    ]


def test_one_setting_is_one_job_however_it_is_written(add, tmp_path):
    add("1_demo", "pass")
    text = """
    - {notebook: demo, grid: {rate: [1, 1.0], seed: 2}}
    - {notebook: notebooks/1_demo.ipynb, grid: {seed: 2, name: a, rate: 1e0}}
    """
    assert [str(job) for job in jobs(tmp_path, text)] == ["demo rate=1.0 seed=2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "each entry needs"),
        ("[]", "each entry needs"),
        ("notebook: [kernel", "line 1"),
        ("notebook: kernel\ngrids: {}", "Did you mean 'grid'"),
        ("notebook: kernel\ngrid: [seed]", "takes lines such as"),
        ("notebook: kernel\ngrid: {seed: []}", "at least one"),
        ("notebook: kernel\ngrid: {seed: [[1]]}", "one value, or a list"),
        ("notebook: kernel\ngrid: {seed: 1, seed: 2}", "given twice"),
        ("!!python/object/apply:os.getcwd []", "each entry needs"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"(?s)grid.yaml is not a grid file.*{message}"):
        jobs(tmp_path, text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernel --grid seed=0,1,x", "kernel seed=x: seed must be a whole number"),
        ("kernel --grid sed=0", "Did you mean 'seed'"),
        ("kernel --grid seed", "NAME=VALUE,VALUE"),
        ("kernel --grid seed=0,,1", "NAME=VALUE,VALUE"),
        ("kernel --grid seed=0 -p seed 1", "given twice"),
        ("kernel --grid out=a,b", "--out"),
        ("kernel --workers 0", "--workers must be"),
        ("far_away --grid profile=cpu,quick --grid dataset=mnist,svhn", "quick profile has only"),
        (f"kernel --grid seed={','.join(map(str, range(1001)))}", "1,001 jobs"),
    ],
    ids=lambda text: text[:30],
)
def test_the_whole_grid_is_checked_before_any_job(arguments, message, tmp_path, capsys):
    assert main(["sweep", *arguments.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_papers_grid_has_a_job_for_every_case_of_every_claim(tmp_path):
    from rgpr_lab.claims import CLAIMS
    from rgpr_lab.claims.verdicts import matches
    from rgpr_lab.profiles import PROFILES

    found = grid.jobs(grid.from_file(environment.NOTEBOOKS / "papers.yaml"), here=True)
    assert {job.given["profile"] for job in found} == {"paper"}
    settings = [(job.notebook.name, job.notebook.defaults | job.given) for job in found]
    for _, values in settings:
        if values.get("architecture") == "auto":  # as the notebook records it
            values["architecture"] = PROFILES["paper"].recipe(values["dataset"]).architecture
    for claim in CLAIMS:
        for case in claim.cases:
            assert any(
                n == claim.notebook and case.keys() <= s.keys() and matches(s, case)
                for n, s in settings
            )
