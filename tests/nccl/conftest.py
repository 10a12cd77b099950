import textwrap
from pathlib import Path

import pytest
from gpu import GPUS, PRELUDE
from helpers import ok

import distdebug

# The silent checks compute with kernels, which give noise on the stand-in.
OPTIONS = {"backend": "nccl", "silent_checks": "off"}


@pytest.fixture(scope="session", autouse=True)
def cuda():
    if not GPUS:
        pytest.skip("no CUDA device: `make test-nccl` runs these on the stand-in")


@pytest.fixture
def script():
    """Writes a torchrun script that begins with PRELUDE, and launches it."""

    def launch(body, nproc=2, **options):
        Path("train.py").write_text(PRELUDE + textwrap.dedent(body))
        return distdebug.launch("train.py", nproc, **OPTIONS | options)

    return launch


@pytest.fixture
def cells():
    """Starts ranks that have run PRELUDE and `setup`, which by default starts NCCL's communicator."""

    def start(setup="total()", nproc=2, **options):
        job = distdebug.start(nproc, **OPTIONS | options)
        ok(job.run(PRELUDE + textwrap.dedent(setup), timeout=60))
        return job

    return start
