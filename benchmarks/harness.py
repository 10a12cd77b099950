"""A real Jupyter kernel to time cells in, and the table that the benchmarks print."""

import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

HERE = Path(__file__).parent.absolute()
TORCHRUN = [sys.executable, str(HERE / "loopback.py"), "--master-addr=127.0.0.1"]
ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": f"{HERE}{os.pathsep}{HERE.parent}",
}


class Kernel:
    def __init__(self, module="ipykernel_launcher", **env):
        self.manager = KernelManager()
        self.manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", module, "-f", "{connection_file}"])
        self.manager.start_kernel(env={**os.environ, **env}, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    def run(self, code):
        """Returns what the cell printed."""
        printed = []

        def collect(message):
            printed.append(message["content"].get("text", ""))

        reply = self.client.execute_interactive(code, output_hook=collect, timeout=600)["content"]
        assert reply["status"] == "ok", reply
        return "".join(printed)

    def time(self, code):
        return timed(lambda: self.run(code))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel()


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def show(name, values, unit="ms"):
    scale = {"s": 1, "ms": 1e3, "µs": 1e6}.get(unit, 1)
    low, middle, high = (scale * value for value in (min(values), statistics.median(values), max(values)))
    spread = f"({low:.2f} to {high:.2f}, n={len(values)})" if len(values) > 1 else ""
    print(f"  {name:56} {middle:8.2f} {unit:3} {spread}", flush=True)
