"""Every value that the notebooks record: the same in a second run, and close in a CPU's.

The first two runs start from empty caches, on the device that RGPR_DEVICE names. Without one,
that is the CPU, and the third run rounds differently by keeping to older instructions.
"""

import shutil

import numpy as np
import pandas as pd
import pytest

from rgpr_lab.experiments import results_file
from rgpr_lab.results import SHARES
from rgpr_lab.runner.notebooks.catalogue import notebooks
from tests.reruns import TIMINGS

pytestmark = pytest.mark.xdist_group("report")
KEYS = ["notebook", "experiment", "method", "variant", "inputs", "x", "metric"]
OTHER_ROUNDING = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "AVX2"}


def values(report):
    rows = results_file.among(report)
    assert set(rows.notebook) == set(notebooks()) - {"index"}
    rows = rows[~rows.metric.isin(TIMINGS)]
    return rows.assign(x=rows.x.map("{:.2g}".format)).set_index(KEYS).value


def test_a_second_run_records_the_same_values(report, new_report, tmp_path):
    pd.testing.assert_series_equal(values(new_report(tmp_path)), values(report), check_exact=True)


def test_the_cpu_records_nearly_the_same_values(report, new_report, tmp_path):
    """It takes the first run's networks: tests/device compares training, step by step."""
    shutil.copytree(report.with_name("cache") / "networks", tmp_path / "cache" / "networks")
    first, second = values(report), values(new_report(tmp_path, "cpu", **OTHER_ROUNDING))
    assert first.index.equals(second.index)
    share = first.index.get_level_values("metric").isin(SHARES)
    allowed = np.where(share, 0.02, 0.02 + 0.05 * first.abs())
    apart = ~((first - second).abs() <= allowed) & (first != second) & first.notna()
    assert not apart.any(), pd.DataFrame({"first": first, "cpu": second})[apart].to_string()
