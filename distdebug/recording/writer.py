"""Appends events to a file, unbuffered, so that a killed process loses none."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from distdebug.recording.events import Event


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)


class EventWriter:
    """Makes one `write` call for each event, so threads need no lock."""

    def __init__(self, path: Path) -> None:
        self._fd = open_for_append(path)
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":  # an earlier process was killed mid-line
            with suppress(OSError):
                os.write(self._fd, b"\n")

    def write(self, event: Event) -> None:
        try:  # noqa: SIM105, since `suppress` would cost three calls for each event
            os.write(self._fd, msgspec.json.encode(event) + b"\n")
        except (OSError, UnicodeEncodeError):
            pass  # a full disk, or text that JSON cannot hold, must not stop the job

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        os.close(fd)
