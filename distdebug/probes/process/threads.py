"""Which of the user's lines started each thread, so that a thread's ops can be traced to it."""

import itertools
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator

from distdebug.probes.base import Context, Observation, Probe
from distdebug.recording import events as ev

_identities: "weakref.WeakKeyDictionary[threading.Thread, ev.Thread]" = weakref.WeakKeyDictionary()


class _Current(threading.local):
    def __init__(self) -> None:
        self.identity = _identities.get(threading.current_thread())


class Threads(Probe):
    name = "threads"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.current = _Current()
        self._counts: dict[int, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def install(self) -> None:
        self.observe(threading.Thread, "start", self._start)

    def _start(self, thread: threading.Thread) -> Observation:
        frames = self.recorder.frames(sys._getframe(1))
        if any(map(self.recorder.files.is_users_frame, frames)):
            site = self.recorder.site(frames).id
            _identities[thread] = identity = ev.Thread(site, next(self._counts[site]))
            self.recorder.write(ev.ThreadStarted(site, identity.nth))
        del frames
        yield None
