import pytest
import torch

import rgpr
from rgpr_lab.experiments import benchmarks
from tests import cases


def test_ratios_are_relative_to_the_reference(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(benchmarks.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        return lambda: clock.__setitem__(0, clock[0] + seconds)

    found = benchmarks.ratios(taking(0.02), {"slow": taking(0.3), "fast": taking(0.01)}, rounds=3)
    assert found == pytest.approx({"slow": 15, "fast": 0.5})


def test_peak_memory_counts_what_is_alive_at_once():
    def job():
        for _ in range(3):
            torch.ones(1_000_000) + 1

    assert benchmarks.peak_megabytes(job) == pytest.approx(8, abs=0.01)


@pytest.mark.parametrize("name", ["kron", "linearized"])
@pytest.mark.slow
def test_fitting_needs_no_more_memory_for_more_data(name):
    net = cases.network()

    def peak(rows):
        train = cases.data(rows=rows)
        return benchmarks.peak_megabytes(
            lambda: rgpr.RGPR(cases.fitted(name, net, train=train)).fit(train)
        )

    assert peak(12_288) < 1.1 * peak(2048)  # passes are joined into blocks of 1,024 rows
