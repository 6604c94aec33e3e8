"""Time and memory of reading a table of about 100 MB: `python benchmarks/table_reader.py`."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

# In a process of its own, whose peak memory is that of the reading alone.
READ = """
import os, sys, threading, time, psutil
from rgpr_lab.data.table.dataset import OwnTable
process, start, size = psutil.Process(), time.monotonic(), os.path.getsize(sys.argv[1])
before = peak = process.memory_info().rss
(job := threading.Thread(target=OwnTable, args=sys.argv[1:])).start()
while job.is_alive():
    peak = max(peak, process.memory_info().rss)
    time.sleep(0.02)
seconds, memory = time.monotonic() - start, (peak - before) / size
print(f"{size / 1e6:.0f} MB in {seconds:.0f} s, with {memory:.1f} times that much memory")
"""


def numbers(random: np.random.Generator) -> pd.DataFrame:
    """Twenty columns with five decimals."""
    return pd.DataFrame(random.normal(size=(590_000, 20)).round(5)).add_prefix("x")


def mixed(random: np.random.Generator) -> pd.DataFrame:
    """An id, a date, a text with 20 values, and eight numbers, one of them with gaps."""
    rows = 1_100_000
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(2000, size=rows), "D")
    frame = pd.DataFrame(random.normal(size=(rows, 8)).round(4)).add_prefix("x")
    frame.insert(0, "id", [f"A{row:07}" for row in range(rows)])
    frame.insert(1, "day", days)
    frame.insert(2, "town", random.choice([f"town {n}" for n in range(20)], rows))
    return frame.assign(x0=frame.x0.mask(frame.x1 > 1))


def digits(random: np.random.Generator) -> pd.DataFrame:
    """Fifty columns of one digit, the most numbers that a file can hold."""
    return pd.DataFrame(random.integers(10, size=(1_000_000, 50))).add_prefix("x")


if __name__ == "__main__":
    for make in (numbers, mixed, digits):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "table.csv"
            make(np.random.default_rng(0)).to_csv(path, index=False)
            print(f"{make.__name__}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", READ, path], check=True)
