import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from cluster import RECORD
from helpers import GLOO, PRELUDE

import distdebug


@pytest.fixture
def script():
    """Writes a torchrun script that begins with PRELUDE, and launches it."""

    def launch(body, nproc=2, *, prelude=GLOO, **options):
        Path("train.py").write_text(prelude + textwrap.dedent(body))
        return distdebug.launch("train.py", nproc, **options)

    return launch


@pytest.fixture
def cells():
    """Starts ranks that have run PRELUDE."""

    def start(nproc=2, **options):
        job = distdebug.start(nproc, **options)
        assert job.run(PRELUDE).status == "ok"
        return job

    return start


@pytest.fixture
def cluster():
    """Starts each rank as a cluster's launcher would, around a store that listens on loopback alone."""
    from torch.distributed import TCPStore

    started, stores = [], []

    def start(body, nproc=2, command=(*RECORD, "out", "train.py"), prelude=GLOO, **env):
        Path("train.py").write_text(prelude + textwrap.dedent(body))
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        stores.append(
            TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        )
        env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(nproc), **env}
        env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        own = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.extend(subprocess.Popen([sys.executable, *command], env=env | each, **options) for each in own)
        return started[-nproc:]

    yield start
    for process in started:
        with process:
            process.kill()
