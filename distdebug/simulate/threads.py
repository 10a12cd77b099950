"""Carries the simulation into every thread, and into spawned processes. Forked ones inherit it."""

import threading
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

import torch

from distdebug.probes.patches import Patches
from distdebug.simulate.calls import Calls
from distdebug.simulate.gpus import GPUS
from distdebug.simulate.operators import Operators

_in_child = Patches()


def install(patches: Patches) -> None:
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    patches.wrap(spawn, "get_preparation_data", lambda original, name: {**original(name), "gpus": _Inheritance()})
    patches.wrap(torch._C.Future, "then", _then)
    patches.enter_context(Calls())
    patches.enter_context(Operators())


def _run_thread(original: Callable[..., None], thread: threading.Thread) -> None:
    with Calls(), Operators():  # torch's modes belong to one thread
        original(thread)


def _then(original: Callable[..., Any], future: Any, callback: Callable[[Any], Any]) -> Any:
    """Simulate in a future's callback too, which may run in one of gloo's threads."""
    device = GPUS.thread.current

    def simulated(done: Any) -> Any:
        if torch._C._len_torch_dispatch_stack():
            return callback(done)
        GPUS.thread.current = device
        with Calls(), Operators():
            return callback(done)

    return original(future, simulated)


class _Inheritance:
    """Installs the simulation in a spawned child, which unpickles this object before anything else."""

    def __reduce__(self) -> tuple[Callable[..., None], tuple[int, int | None]]:
        return _install_in_child, (GPUS.total, GPUS.capacity)


def _install_in_child(count: int, capacity: int | None) -> None:
    from distdebug import simulate

    simulate.install(_in_child, count, capacity)
