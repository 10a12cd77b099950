"""The probes' way into the recording. Stacks and source files are written once and referred to after."""

import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from types import FrameType

from distdebug.probes.frames import main_frame, outwards, position, source_of
from distdebug.recording import events as ev
from distdebug.recording.sources import Position, SourceFiles
from distdebug.recording.writer import EventWriter
from distdebug.text.words import printable, shorten

_BREAKPOINT = re.compile(r"^[^#\n]*\b(breakpoint|set_trace)\(", re.MULTILINE)
_LARGEST_SOURCE = 500_000
_LONGEST_MESSAGE = 8_000
_CODE, _OFFSET = attrgetter("f_code"), attrgetter("f_lasti")


@dataclass(frozen=True, eq=False)
class CallSite:
    id: int
    codes: tuple[object, ...]
    """Kept alive, so that no other code object takes an id that the cache knows."""


class _ThreadState(threading.local):
    inspecting = False
    """Whether this thread works for `job.eval`, so that what it does is not part of the job."""


class Recorder:
    def __init__(self, rank: int, writer: EventWriter, files: SourceFiles) -> None:
        self.rank = rank
        self.files = files
        self.thread = _ThreadState()
        self.in_rank = True
        """False in the rank's forked children, which inherit the probes."""
        self.interrupted = threading.Event()
        """Set from an interrupt until the groups are rebuilt."""
        self.saw_breakpoint = False
        """Whether any of the user's source that has been on a stack calls `breakpoint()`."""
        self.latest: ev.Event | None = None
        self._writer = writer
        self.new_id: Callable[[], int] = itertools.count(1).__next__
        self._sites: dict[int, CallSite] = {}
        self._main = threading.main_thread().ident
        self._sources: set[str] = set()
        os.register_at_fork(after_in_child=lambda: setattr(self, "in_rank", False))

    @property
    def active(self) -> bool:
        return self.in_rank and not self.thread.inspecting

    def write(self, event: ev.Event) -> None:
        if self.in_rank:
            self._writer.write(event)
            self.latest = event

    def site(self, frames: list[FrameType]) -> CallSite:
        """Return the site of a call, from its frames, innermost first."""
        # A 64-bit hash, because to compare the tuples would read a hundred objects that are in no CPU cache.
        key = hash((*map(id, map(_CODE, frames)), *map(_OFFSET, frames)))
        site = self._sites.get(key)
        if site is None:
            site = CallSite(self.new_id(), tuple(frame.f_code for frame in frames))
            self.write(ev.Site(site.id, self.stack(position(frame) for frame in reversed(frames))))
            self._sites[key] = site
        return site

    def here(self) -> int:
        """Return the id of the caller's site."""
        return self.site(self.frames(sys._getframe(1))).id

    def site_at(self, positions: Iterable[Position]) -> int:
        """Return the id of a new site, for a call whose frames are gone."""
        site = ev.Site(self.new_id(), self.stack(positions))
        self.write(site)
        return site.id

    def frames(self, frame: FrameType | None) -> list[FrameType]:
        """List a frame and its callers, innermost first.

        Never pass the frame that keeps the list. That cycle would keep the user's tensors alive until a collection.
        """
        frames = []
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        # On a GPU, backward runs in a thread of autograd's own, while the user's line waits in the main one.
        if threading.get_ident() != self._main and isinstance(threading.current_thread(), threading._DummyThread):
            frames += outwards(main_frame())
        return frames

    def stack(self, positions: Iterable[Position]) -> ev.Stack:
        listed = list(positions)
        for filename in {filename for filename, _, _ in listed} - self._sources:
            if self.files.is_users(filename) and len(text := source_of(filename)) <= _LARGEST_SOURCE:
                self.write(ev.Source(self.files.label(filename), printable(text)))
                self.saw_breakpoint |= bool(_BREAKPOINT.search(text))
            self._sources.add(filename)
        return self.files.stack(listed)

    def forget_source(self, filename: str) -> None:
        """Have a file's text recorded again, because its module is being reloaded."""
        self._sources.discard(filename)

    def error(self, error: BaseException, *, callers: bool = False) -> ev.Error:
        """Describe an exception. With `callers`, its stack includes the frames that it has yet to pass through."""
        passed = list(traceback.walk_tb(error.__traceback__))
        above = [position(f) for f in outwards(passed[0][0].f_back)] if callers and passed else []
        stack = self.stack([*reversed(above), *(position(frame, line) for frame, line in passed)])
        try:
            message = str(error).replace("\0", "")
        except Exception:
            message = "(its __str__ failed)"
        return ev.Error(type(error).__name__, printable(shorten(message, _LONGEST_MESSAGE)), stack)
