"""Notices when the program, or a library of its, waits for a key of a store."""

import sys
import threading
import time
from typing import Any

import torch.distributed as dist

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.frames import main_frame, positions
from distdebug.recording import events as ev
from distdebug.recording.sources import OWN_CODE
from distdebug.text.words import printable, shorten

_SETTING_UP = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_MOST_KEYS = 8


class Stores(Probe):
    name = "stores"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._wait: tuple[Any, float] | None = None
        """The key or keys that the main thread waits for, and since when."""
        self._at_tick: object = None
        self._reported: object = None

    def install(self) -> None:
        self.observe(dist.Store, "wait", self._waiting)
        self.observe(dist.Store, "get", self._waiting)

    def _waiting(self, _store: Any, keys: Any = (), *_args: Any, **_kwargs: Any) -> Observation:
        caller = sys._getframe(2).f_code.co_filename
        is_ours = caller.startswith(OWN_CODE) or caller.endswith(_SETTING_UP)
        if not is_ours and threading.current_thread() is threading.main_thread():
            self._wait = keys, time.time()
            yield None
            self._wait = None

    def on_tick(self) -> None:
        """Record a wait once it has lasted from one tick to the next."""
        wait, before = self._wait, self._at_tick
        self._at_tick = wait
        if wait is not self._reported and self._reported:
            self._reported = None
            self.recorder.write(ev.WaitingOnStore())
        if wait and wait is before and not self._reported:
            self._reported, keys = wait, [wait[0]] if isinstance(wait[0], str) else wait[0][:_MOST_KEYS]
            names = tuple(printable(shorten(str(key), 100)) for key in keys)
            self.recorder.write(ev.WaitingOnStore(names, self.recorder.stack(positions(main_frame())), wait[1]))
