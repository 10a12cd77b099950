"""Keeps a rank's events from being lost in silence when its file can no longer be written."""

import os
from collections.abc import Callable
from contextlib import suppress

from distdebug.recording.events import Event
from distdebug.recording.folder import Folder
from distdebug.recording.writer import EventWriter


class RelayingWriter(EventWriter):
    """From the first event that does not reach the file, gives each to `relay` instead."""

    def __init__(self, folder: Folder, rank: int, limit: float, relay: Callable[[Event], None]) -> None:
        super().__init__(folder.events(rank), limit, rank)
        self._marker, self._relay = folder.full(rank), relay
        self._is_marked = self._is_closed = False
        self._checked = (0, 0, 0)
        """The file's segment, inode and size at the latest check. A deleted segment's inode can be used again."""
        with suppress(OSError):
            self._marker.unlink()

    def on_unwritten(self, event: Event) -> None:
        if self._is_closed:  # the process is no longer this rank
            return
        if not self._is_marked:
            self._is_marked = True
            with suppress(OSError):  # an empty file fits where nothing else does
                self._marker.touch()
        self._relay(event)

    def close(self) -> None:
        self._is_closed = True
        super().close()

    def check_file(self) -> None:
        """Writes to a file that was deleted, moved or emptied succeed, but the launcher does not see them."""
        segment, inode, size = self._checked  # first, or another thread's later check would make the file seem smaller
        with suppress(OSError):  # the program closed the descriptor, which the next write finds
            file = os.fstat(self._fd)
            self._checked = now = self._segment, file.st_ino, file.st_size
            has_shrunk = now[:2] == (segment, inode) and file.st_size < size
            if has_shrunk or not (file.st_nlink and self._path.exists()):
                self.error = FileNotFoundError()
