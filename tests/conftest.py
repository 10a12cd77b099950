import os
import sys
from importlib import metadata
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
    """Skip the tests that an old torch cannot run: those that simulate GPUs, and pipelines on gloo."""
    message = str(call.excinfo.value) if call.excinfo else ""
    if "Simulated GPUs need torch" in message and not torch_can_simulate():
        call.excinfo = pytest.ExceptionInfo.from_exc_info(_skipped(message[-80:]))
    elif "sends int64[], but" in message and metadata.version("torch").startswith("2.9."):
        call.excinfo = pytest.ExceptionInfo.from_exc_info(_skipped("torch 2.9's pipelines crash on gloo"))
    return (yield)


def _skipped(reason):
    try:
        pytest.skip(reason)
    except pytest.skip.Exception:
        return sys.exc_info()
