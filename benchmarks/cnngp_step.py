"""What a training step of CNN+GP costs, in steps of the plain CNN with the same backbone."""

import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from rgpr_lab.experiments import devices
from rgpr_lab.methods import poster

IMAGES = {"shallow": (1, 28, 28), "deep": (3, 32, 32)}
METHODS = ("CNN", "CNN+GP (RF)", "CNN+GP (SORF)")
ROUNDS = 25


def stepper(backbone: str, method: str, mixed: bool) -> Callable[[], float]:
    """A function that takes one step on a random batch, and returns its time."""
    recipe = poster.recipe("cpu", backbone, seed=0).for_method(method)
    x, y = torch.rand(recipe.batch_size, *IMAGES[backbone]), torch.arange(recipe.batch_size) % 10
    data: Any = SimpleNamespace(train=(x, y), outputs=10)
    network = recipe.build(data).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), foreach=True)

    def step() -> float:
        start = time.process_time()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            loss = recipe.loss(network, x, y, rows=50_000)
        loss.backward()
        optimizer.step()
        return time.process_time() - start

    return step


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for mixed in [False, *[True] * devices.has_fast_bfloat16(torch.device("cpu"))]:
        for backbone in IMAGES:
            steps = [stepper(backbone, method, mixed) for method in METHODS]
            rounds = [[step() for step in steps] for _ in range(ROUNDS + 2)][2:]
            plain, *others = map(statistics.median, zip(*rounds, strict=True))
            pairs = zip(METHODS[1:], others, strict=True)
            ratios = ", ".join(f"{name} {seconds / plain:.2f}" for name, seconds in pairs)
            precision = "bfloat16" if mixed else "float32"
            print(f"{backbone}, {precision}: {ratios} (CNN: {1000 * plain:.0f} ms)")
