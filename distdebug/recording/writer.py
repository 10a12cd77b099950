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
        self.error: OSError | None = None
        """Why a write last failed. The file lacks events from then on, even if later writes succeed."""
        self._fd = open_for_append(path)
        size = os.fstat(self._fd).st_size
        if size and os.pread(self._fd, 1, size - 1) != b"\n":  # an earlier process was killed mid-line
            with suppress(OSError):
                os.write(self._fd, b"\n")

    def write(self, event: Event) -> None:
        try:
            os.write(self._fd, msgspec.json.encode(event) + b"\n")
        except OSError as error:  # a full disk must not stop the job
            self.error = OSError(*error.args)  # a copy, since its traceback would keep the job's tensors alive
        except UnicodeEncodeError:
            pass  # nor must text that JSON cannot hold

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        os.close(fd)
