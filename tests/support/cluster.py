"""Starts jobs with torchrun, on loopback."""

import os
import subprocess
from contextlib import contextmanager, suppress

import psutil
from harness import TORCHRUN

RECORD = ("-m", "distdebug", "record", "--out")


@contextmanager
def agent(*args, **env):
    """A torchrun agent, whose output goes to torchrun.log."""
    command = [*TORCHRUN, *map(str, args)]
    with open("torchrun.log", "a") as log:
        process = subprocess.Popen(command, env=os.environ | env | {"GLOO_SOCKET_IFNAME": "lo"}, stdout=log, stderr=log)
    try:
        yield process
    finally:
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()
