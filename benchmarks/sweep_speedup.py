"""How much faster a sweep is on two single-threaded workers than on one, from empty caches."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SWEEP = "sweep toy_classification --grid variance=1,2,3,4,5,6,7,8,9,10,11,12 --threads 1"


def seconds(workers: int) -> float:
    """The time of the whole command, from its start to its exit."""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("rgpr"), *SWEEP.split(), f"--workers={workers}"]
        environment = os.environ | {"RGPR_CACHE": f"{folder}/cache"}
        start = time.monotonic()
        subprocess.run([*command, "--out", f"{folder}/sweep"], env=environment, check=True)
        return time.monotonic() - start


if __name__ == "__main__":
    one, two = seconds(1), seconds(2)
    print(f"One worker: {one:.0f} s. Two workers: {two:.0f} s, or {one / two:.2f} times as fast.")
