"""Sends all output of a rank and its children straight to its log file, and notes when it was written.

A file rather than a pipe: nothing has to drain it, and unbuffered writes survive SIGKILL.
"""

import ctypes
import io
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from distdebug.recording.folder import COMMAND, Folder
from distdebug.recording.logs import STAMP, Log
from distdebug.recording.writer import open_for_append

_RESOLUTION = 0.0002
_BAR_LENGTH = 1_000
_TQDM_TIMES = re.compile(r"\[[\d:]+[<,]")
_UNBUFFERED = 2  # _IONBF


class LogClock:
    def __init__(self, folder: Folder, rank: int) -> None:
        self.log = open_for_append(folder.log(rank))
        self._times = open_for_append(folder.log_times(rank))
        self._stamped = (-1, 0.0)
        self._looked = (0, 0.0)
        self._last_size = 0
        self._bar: tuple[object, str] | None = None
        self.on_truncation: Callable[[], None] = lambda: None

    def stamp(self) -> None:
        """Python is about to write."""
        now = time.time()
        if now - self._stamped[1] > _RESOLUTION:
            self._write(self._size(), now)

    def leave_bar(self, stream: object, text: str) -> None:
        """Before a write: if a progress bar is on the line, have other text draw over it and not follow it."""
        if self._bar and text and not text.startswith(("\r", "\n", "\x1b")):
            drawn_by, bar = self._bar
            if stream != drawn_by or _TQDM_TIMES.search(bar):
                with suppress(OSError):
                    os.write(self.log, b"\r")
        if text:
            self._bar = (stream, text) if text.startswith("\r") and "\n" not in text else None

    def look(self) -> None:
        """Date what C++ or a child process has written, by the last time that it was not there."""
        size = self._size()
        if size > self._looked[0] > self._stamped[0]:
            self._write(*self._looked)
        self._looked = (size, time.time())

    def close(self) -> None:
        os.close(self.log)
        os.close(self._times)

    def _size(self) -> int:
        before = self._last_size  # read first, since another thread may measure in between
        try:
            size = os.lseek(self.log, 0, os.SEEK_END)
        except OSError:  # the program closed descriptors that it did not open
            return 0
        self._last_size = size
        if size < before:  # on Linux, `> /dev/stderr` opens the file anew
            self.on_truncation()
        return size

    def _write(self, offset: int, t: float) -> None:
        self._stamped = (offset, t)
        with suppress(OSError):
            os.write(self._times, STAMP.pack(offset, t))


class _StampedFile(io.FileIO):
    def __init__(self, fd: int, name: str, clock: LogClock) -> None:
        super().__init__(fd, "w", closefd=False)
        self.name = name
        self._clock = clock

    def write(self, data: Any) -> int:
        self._clock.leave_bar(self, bytes(data[:_BAR_LENGTH]).decode(errors="replace"))
        self._clock.stamp()
        return super().write(data)


def write_line(folder: Folder, rank: int, text: str) -> None:
    """Add a line of the launcher's to the log of a rank that is not running."""
    log = Log(folder, rank)
    is_mid_line = log.read(max(log.size() - 1, 0)) not in (b"", b"\n")
    with suppress(OSError), closing(LogClock(folder, rank)) as clock:
        os.write(clock.log, b"\n" * is_mid_line)
        clock.stamp()
        os.write(clock.log, f"{text}\n".encode())


def copy_python_output(folder: Folder, rank: int) -> None:
    """Under another launcher, output has to go where it went before. What Python writes is logged as well."""
    clock = LogClock(folder, rank)
    for stream in {sys.stdout, sys.stderr}:
        _copy(stream, clock)


def _copy(stream: Any, clock: LogClock) -> None:
    with suppress(AttributeError):
        stream.write = partial(_write_both, _own_write(stream), clock)


def _own_write(stream: Any) -> Callable[[str], int]:
    """Return a stream's `write`, without what an earlier `take_over` in this process or its parent added."""
    write = stream.write
    return write.args[0] if getattr(write, "func", None) in (_write_both, _write_stamped) else write


def take_over(folder: Folder, rank: int) -> LogClock:
    """Send a watched rank's output to its own log. Where the command has redirected it, it is copied instead."""
    clock = LogClock(folder, rank)
    logs = [os.stat(path) for path in (folder.log(COMMAND), *folder.path.glob("rank*.log"))]
    for fd, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
        with suppress(OSError, ValueError):  # the program may have closed it
            if stream and any(os.path.samestat(os.fstat(fd), log) for log in logs):
                stream.flush()
                os.dup2(clock.log, fd)
                stream.write = partial(_write_stamped, _own_write(stream), clock)  # type: ignore[method-assign]
            else:
                _copy(stream, clock)
    clock.stamp()
    return clock


def _write_stamped(write: Callable[[str], int], clock: LogClock, text: str) -> int:
    clock.leave_bar(write, text)
    clock.stamp()
    return write(text)


def _write_both(write: Callable[[str], int], clock: LogClock, text: str) -> int:
    written = write(text)
    with suppress(OSError, AttributeError):
        clock.stamp()
        os.write(clock.log, text.encode(errors="backslashreplace"))
    return written


def capture(folder: Folder, rank: int) -> LogClock:
    clock = LogClock(folder, rank)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    for fd, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(clock.log, fd)
        raw = _StampedFile(fd, f"<{name}>", clock)
        stream = io.TextIOWrapper(raw, "utf-8", errors="backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    libc = ctypes.CDLL(None)
    with suppress(ValueError):  # the symbol's name differs between C libraries
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.setvbuf(stdout, None, _UNBUFFERED, 0)
    clock.stamp()
    return clock
