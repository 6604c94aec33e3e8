"""The Jupyter kernel of one run, and a way to end it from outside."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from rgpr_lab.experiments.environment import cache_folder, data_folder


@contextmanager
def supervised(
    environment: Mapping[str, str] | None, working_folder: Path, stop: Callable[[], object]
) -> Iterator[type[AsyncKernelManager]]:
    """A manager class whose kernel is killed once `stop()` is true, or when the block ends.

    If this process is killed instead, the kernel notices that its parent has gone, and exits.
    """
    kernels: list[psutil.Process] = []
    done = threading.Event()
    variables = dict(environment or os.environ)
    # These must mean the same folders there as here.
    variables["RGPR_CACHE"] = str(cache_folder().absolute())
    variables["RGPR_DATA"] = str(data_folder().absolute())

    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            # This interpreter, whatever the user has registered under the name python3.
            self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
            self.connection_file = str(Path(folder) / "kernel.json")
            if os.name == "posix" and len(folder) < 80:  # a socket's path has at most 103 bytes
                self.transport, self.ip = "ipc", str(Path(folder) / "s")  # no race for ports
            await super().start_kernel(**options | {"env": variables, "cwd": str(working_folder)})
            with suppress(psutil.NoSuchProcess):
                kernels.append(psutil.Process(getattr(self.provisioner, "pid")))  # noqa: B009

    def watch() -> None:
        while not done.wait(0.2):
            if stop():
                _kill(kernels)

    with tempfile.TemporaryDirectory(prefix="rgpr-") as folder:
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield Manager
        finally:
            done.set()
            _kill(kernels)


def _kill(kernels: list[psutil.Process]) -> None:
    for kernel in kernels:
        with suppress(psutil.NoSuchProcess):
            for process in [kernel, *kernel.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
