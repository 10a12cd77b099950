import os
import sys
from pathlib import Path

import pytest

from distdebug.export import checking
from distdebug.launcher.machine import torch_can_simulate
from distdebug.launcher.session import open_jobs

os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Each test has a folder of its own, and leaves no job open."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checking, "QUICK", -1)  # a test that wants a repro checked asks for that
    shared = set(open_jobs)
    yield tmp_path
    for job in set(open_jobs) - shared:
        job.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """On a torch that is too old to simulate GPUs, the tests that do so are skipped."""
    if call.excinfo and "Simulated GPUs need torch" in str(call.excinfo.value) and not torch_can_simulate():
        call.excinfo = pytest.ExceptionInfo.from_exc_info(_skipped(str(call.excinfo.value)[-80:]))
    return (yield)


def _skipped(reason):
    try:
        pytest.skip(reason)
    except pytest.skip.Exception:
        return sys.exc_info()
