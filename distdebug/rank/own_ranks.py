"""Notices that a launched script starts ranks of its own, which only `watch` can follow.

Until it has a process group, a launched rank marks the processes that it starts. One of those that calls
`init_process_group` tells the job and stops there. This runs in any child, so it imports little.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from distdebug.rank.claims import STARTED_BY, with_startup_hook
from distdebug.rank.import_hooks import after_import, wrap


def mark_children(events: str, has_group: Callable[[], bool], note: Callable[[str], None]) -> None:
    """Call this in a launched rank. `events` is the rank's own file, to which a child will write."""
    import multiprocessing.process
    import subprocess

    def start(original: Callable[..., None], process: Any) -> None:
        if getattr(process._target, "__module__", "") == "torch.multiprocessing.spawn":
            note("The processes that mp.spawn started were not watched. `distdebug watch python SCRIPT` follows them.")
        with _environment({} if has_group() else _marks(os.environ, events)):
            original(process)

    def popen(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        if not has_group() and len(args) <= 2 and all(isinstance(name, str) for name in given or ()):
            env = os.environ if given is None else given
            kwargs["env"] = {**env, **_marks(env, events)}
        original(*args, **kwargs)

    wrap(multiprocessing.process.BaseProcess, "start", start)
    wrap(subprocess.Popen, "__init__", popen)
    os.register_at_fork(after_in_child=lambda: None if has_group() else stop_at_init(events))


def _marks(env: Mapping[str, str], events: str) -> dict[str, str]:
    return {STARTED_BY: events, "PYTHONPATH": with_startup_hook(env.get("PYTHONPATH"))}


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def stop_at_init(events: str) -> None:
    """Call this in a child. A fork may hold `init_process_group` under any name, so what that calls is wrapped."""

    def install(c10d: Any) -> None:
        wrap(c10d, "rendezvous", partial(_stop, events, lambda _url, _rank=-1, world_size=-1, *_, **__: world_size))
        wrap(c10d, "_new_process_group_helper", partial(_stop, events, lambda group_size, *_, **__: group_size))

    after_import("torch.distributed.distributed_c10d", install)


def _stop(events: str, size_of: Callable[..., int], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if size_of(*args, **kwargs) == 1:  # a group of one meets nobody
        return original(*args, **kwargs)
    from pathlib import Path

    from distdebug.probes.frames import positions
    from distdebug.recording.events import ChildIsRank
    from distdebug.recording.sources import SourceFiles
    from distdebug.recording.writer import EventWriter

    EventWriter(Path(events)).write(ChildIsRank(SourceFiles(os.getcwd()).stack(positions(sys._getframe()))))
    return threading.Event().wait()
