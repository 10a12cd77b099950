"""Appends events to a file, unbuffered, so that a killed process loses none."""

import _thread
import math
import os
import threading
from contextlib import suppress
from pathlib import Path

from msgspec.json import encode

from distdebug.recording import segments
from distdebug.recording.events import Event, Notice

# Shares of the limit. The first file and three segments take a quarter of it, a summary and its draft another quarter,
# and the rest is for the definitions in those two.
_SEGMENT, _SUMMARY = 1 / 16, 1 / 8
_shortening = threading.Lock()


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)


class EventWriter:
    """Makes one `write` call for each event, so threads need no lock."""

    _fd = -1

    def __init__(self, path: Path, limit: float = math.inf, rank: int = 0) -> None:
        """To stay within `limit` bytes, the writer goes on in `segments`, and has a thread summarize the old ones."""
        self.error: OSError | None = None
        """Why a write failed. From then on, events go to `on_unwritten`, so that the file has no gap."""
        self._path, self._limit, self._rank = path, limit, rank
        self._segment = segments.parts_of(path).latest if path.exists() and path.stat().st_size else 0
        self._has_rotated = False
        self._fd = open_for_append(segments.segment(path, self._segment))
        size = os.fstat(self._fd).st_size
        self._room = limit * _SEGMENT - size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":  # an earlier process was killed mid-line
            with suppress(OSError):
                os.write(self._fd, b"\n")

    def write(self, event: Event) -> None:
        try:
            if self.error is None:
                if (written := os.write(self._fd, line := encode(event) + b"\n")) < len(line):
                    raise OSError("only a part of the event was written")
                self._room -= written
                if self._room < 0:
                    self._rotate()
                return
        except OSError as error:  # a full disk must not stop the job
            self.error = OSError(*error.args)  # a copy, since its traceback would keep the job's tensors alive
        except UnicodeEncodeError:  # nor must text that JSON cannot hold
            return
        self.on_unwritten(event)

    def on_unwritten(self, event: Event) -> None: ...

    def _rotate(self) -> None:
        if self._room >= 0:  # another thread is doing it
            return
        self._room, self._has_rotated = self._limit * _SEGMENT, True
        with _shortening, suppress(OSError):  # waits for the previous summary, which a disk may have held up
            os.write(self._fd, segments.END)
            fd = open_for_append(segments.segment(self._path, self._segment + 1))
            try:
                os.write(fd, b"\n")  # by which a segment that somebody has emptied is known
                os.dup2(fd, self._fd, inheritable=False)  # in one step, for the threads that are writing
                self._segment += 1
            finally:
                os.close(fd)
        # Not a threading.Thread, which the probes would take for one of the program's.
        with suppress(RuntimeError):  # Python is shutting down
            _thread.start_new_thread(self._shorten, ())

    def _shorten(self) -> None:
        with _shortening:
            try:
                segments.shorten(self._path, self._rank, self._limit * _SUMMARY)
            except OSError:
                pass  # nothing is lost, and the next rotation tries again
            except Exception as error:
                self._room = math.inf
                self.write(Notice(f"distdebug failed to shorten {self._path.name}, which now has no limit: {error!r}"))

    def close(self) -> None:
        if self._has_rotated:
            self._shorten()
        fd, self._fd = self._fd, -1
        os.close(fd)

    def __del__(self) -> None:
        if self._fd >= 0:  # an interrupt came before `close`
            with suppress(OSError):
                os.close(self._fd)
