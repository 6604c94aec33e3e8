"""Runs at the start of each notebook's kernel, and notes on which device the notebook computes."""


def _watch_the_device():
    import json
    import os
    from pathlib import Path

    import torch
    from IPython import get_ipython

    from rgpr_lab.experiments import devices

    def work():
        """How many tensors have been made on a GPU, or None if it does not count them."""
        if torch.cuda.is_available():
            return torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        return None

    if os.environ["RGPR_CHECKED_DEVICE"] == "simulated":
        from tests.device import simulated

        device = simulated.install()
        available = devices.available_device
        devices.available_device = lambda name: device if name == "auto" else available(name)

        def work():
            return simulated.COUNTS["kernels"]

    shell = get_ipython()

    def note(result):
        if run := shell.user_ns.get("run"):
            found = {"device": run.device.type, "work": work()}
            Path(os.environ["RGPR_DEVICE_NOTE"]).write_text(json.dumps(found))

    shell.events.register("post_run_cell", note)


_watch_the_device()
