"""Programs that start their own ranks, for `distdebug.watch`. Their stores and gloo listen on loopback alone."""

import os
import sys
import textwrap
from pathlib import Path

from harness import ENVIRONMENT, HERE, TORCHRUN, free_port

import distdebug

IMPORTS = """\
import os, subprocess, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
import loopback
def init(rank, world=2):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=world)
"""
FORK = "mp.start_processes(main, nprocs=2, start_method='fork')"
"""The quickest way to start ranks, since they need not import torch again."""


def environment(**more):
    path = os.pathsep.join(filter(None, [more.pop("PYTHONPATH", ""), os.environ.get("PYTHONPATH"), str(HERE)]))
    return {**ENVIRONMENT, "PYTHONPATH": path, "MASTER_PORT": free_port(), **more}


def write(main, start=FORK):
    """Write a train.py in which each rank runs `main`, with `rank` set, and whose parent runs `start`."""
    body, parent = (textwrap.indent(textwrap.dedent(code).strip("\n"), "    ") for code in (main, start))
    Path("train.py").write_text(f"{IMPORTS}def main(rank):\n{body}\nif __name__ == '__main__':\n{parent}\n")


def watch(command=(sys.executable, "train.py"), env=None, **options):
    return distdebug.watch(command, env=environment(**env or {}), **options)


def watch_program(main, start=FORK, **options):
    write(main, start)
    return watch(**options)


def torchrun(*arguments):
    return [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}", *arguments]
