"""Sends all output of a rank and its children to its log file, and notes when it was written.

Descriptors 1 and 2 are a pipe, because `> /dev/stderr` would erase a file. The launcher empties it, also after the rank
was killed. What Python prints is in the file when the call returns, behind whatever was in the pipe.
"""

import ctypes
import fcntl
import io
import os
import re
import select
import sys
import termios
import time
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from distdebug.recording.folder import Folder
from distdebug.recording.logs import STAMP, Log
from distdebug.recording.writer import open_for_append

_RESOLUTION = 0.0002
_BAR_LENGTH = 1_000
_TQDM_TIMES = re.compile(r"\[[\d:]+[<,]")
_UNBUFFERED = 2  # _IONBF
_PIPE_SIZE = 2**16
_LOCK_TRIES = 100
_LOCK_PAUSE = 0.001
_outputs: list["RankOutput"] = []
"""The last is this process's, and any before it a parent's or an earlier rank's."""


def identity(fd: int) -> tuple[int, int] | None:
    """Return what tells an open file from any other, or None if the descriptor is closed."""
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class LogWriter:
    def __init__(self, folder: Folder, rank: int) -> None:
        self._log = open_for_append(folder.log(rank))
        self._times = open_for_append(folder.log_times(rank))
        self._stamped = 0.0
        self._bar: tuple[object, str] | None = None

    def append(self, data: bytes) -> bytes:
        """Add to the log, and return the part for which there was no room."""
        try:
            if (now := time.time()) - self._stamped > _RESOLUTION:
                self._stamped = now
                os.write(self._times, STAMP.pack(self.size(), now))
            while data:
                data = data[os.write(self._log, data) :]
        except OSError:
            pass
        return data

    def size(self) -> int:
        return os.lseek(self._log, 0, os.SEEK_END)

    def leave_bar(self, stream: object, text: str) -> None:
        """Before a write: if a progress bar is on the line, have other text draw over it and not follow it."""
        if self._bar and text and not text.startswith(("\r", "\n", "\x1b")):
            drawn_by, bar = self._bar
            if stream != drawn_by or _TQDM_TIMES.search(bar):
                with suppress(OSError):
                    os.write(self._log, b"\r")
        if text:
            self._bar = (stream, text) if text.startswith("\r") and "\n" not in text else None

    def close(self) -> None:
        os.close(self._log)
        os.close(self._times)


class LogPipe(LogWriter):
    """A log with the pipe that leads to it. A rank and the launcher have one each, and take turns to empty the pipe."""

    def __init__(self, folder: Folder, rank: int, reader: Connection) -> None:
        super().__init__(folder, rank)
        self._reader, self._fd = reader, reader.fileno()
        os.set_blocking(self._fd, False)
        os.set_inheritable(self._fd, False)

    @property
    def pending(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._fd, termios.FIONREAD, bytes(4)), sys.byteorder)

    def drain(self) -> bytes:
        """Move what is in the pipe to the log, and return the part for which there was no room."""
        # The lock only keeps the order, so a process that was stopped while it held it is not waited for.
        for _ in range(_LOCK_TRIES):
            if self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
                break
            time.sleep(_LOCK_PAUSE)
        try:
            data = os.read(self._fd, _PIPE_SIZE)
            return data and self.append(data)
        except BlockingIOError:
            return b""
        finally:
            self._lock(fcntl.LOCK_UN)

    def _lock(self, operation: int) -> bool:
        try:
            fcntl.lockf(self._fd, operation)
        except OSError as error:  # only Linux locks pipes
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        super().close()
        self._reader.close()


class RankOutput(LogPipe):
    """The rank's side. Once the rank cannot write the log, it leaves everything to the launcher."""

    def __init__(self, folder: Folder, rank: int, reader: Connection, writer: Connection) -> None:
        super().__init__(folder, rank, reader)
        self._writer = writer
        os.set_inheritable(writer.fileno(), False)
        self.identity = identity(self._fd)
        self._is_full = False
        _outputs.append(self)

    def catch_up(self) -> bool:
        """Empty the pipe. Returns whether the rank can write the log itself."""
        if self._is_full or identity(self._fd) != self.identity:  # a program may close descriptors that it did not open
            return False
        self.hand_over(self.drain())
        return not self._is_full

    def hand_over(self, rest: bytes) -> None:
        """Give the launcher what did not fit in the log."""
        if rest:
            self._is_full = True
            with suppress(OSError):
                os.write(self._writer.fileno(), rest)

    def relieve(self) -> None:
        """Keep the pipe from filling up while the launcher is stopped."""
        with suppress(OSError):
            while self.pending >= select.PIPE_BUF and self.catch_up():
                pass


class _LoggedFile(io.FileIO):
    def __init__(self, fd: int, name: str, output: RankOutput) -> None:
        super().__init__(fd, "w", closefd=False)
        self.name = name
        self._output = output
        self._pipe = identity(fd)

    def write(self, data: Any) -> int:
        output, data = self._output, bytes(data)
        if identity(self.fileno()) != self._pipe or not output.catch_up():  # the program may have redirected it
            return super().write(data)
        output.leave_bar(self, data[:_BAR_LENGTH].decode(errors="replace"))
        output.hand_over(output.append(data))
        return len(data)


def log_size() -> int:
    """Return the length of this rank's log, with all that has been written so far."""
    _outputs[-1].catch_up()
    return _outputs[-1].size()


def write_line(folder: Folder, rank: int, text: str) -> None:
    """Add a line of the launcher's to the log of a rank that is not running."""
    log = Log(folder, rank)
    is_mid_line = log.read(max(log.size() - 1, 0)) not in (b"", b"\n")
    with suppress(OSError), closing(LogWriter(folder, rank)) as writer:
        writer.append(b"\n" * is_mid_line + f"{text}\n".encode())


def copy_python_output(folder: Folder, rank: int) -> None:
    """Under another launcher, output has to go where it went before. What Python writes is logged as well."""
    log = LogWriter(folder, rank)
    for stream in {sys.stdout, sys.stderr}:
        _copy(stream, log)


def _copy(stream: Any, log: LogWriter) -> None:
    with suppress(AttributeError):
        stream.write = partial(_write_both, _own_write(stream), log)


def _own_write(stream: Any) -> Callable[[str], int]:
    """Return a stream's `write`, without what an earlier `take_over` in this process or its parent added."""
    write = stream.write
    return write.args[0] if getattr(write, "func", None) in (_write_both, _write_through) else write


def take_over(folder: Folder, rank: int, pipes: Collection[Any], reader: Connection, writer: Connection) -> RankOutput:
    """Send a watched rank's output to its own log, if it goes to one of the job's `pipes`. Otherwise it is copied."""
    output = RankOutput(folder, rank, reader, writer)
    for fd, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
        with suppress(OSError, ValueError):  # the program may have closed it
            if stream and identity(fd) in pipes:
                stream.flush()
                os.dup2(writer.fileno(), fd)
                stream.write = partial(_write_through, _own_write(stream), output)  # type: ignore[method-assign]
            else:
                _copy(stream, output)
    return output


def _write_through(write: Callable[[str], int], output: RankOutput, text: str) -> int:
    output.leave_bar(write, text)
    written = write(text)
    output.catch_up()
    return written


def _write_both(write: Callable[[str], int], log: LogWriter, text: str) -> int:
    written = write(text)
    with suppress(AttributeError):
        log.append(text.encode(errors="backslashreplace"))
    return written


def capture(folder: Folder, rank: int, reader: Connection, writer: Connection) -> RankOutput:
    output = RankOutput(folder, rank, reader, writer)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    for fd, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(writer.fileno(), fd)
        raw = _LoggedFile(fd, f"<{name}>", output)
        stream = io.TextIOWrapper(raw, "utf-8", errors="backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    libc = ctypes.CDLL(None)
    with suppress(ValueError):  # the symbol's name differs between C libraries
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
        libc.setvbuf(stdout, None, _UNBUFFERED, 0)
    return output
