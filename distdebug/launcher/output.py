"""The launcher's end of the pipes that ranks and watched commands write their output to."""

import select
import threading
import time
from multiprocessing import Pipe

from distdebug.rank.output import LogPipe, identity
from distdebug.recording.folder import Folder

_GATHER_FOR = 0.005
"""Seconds that a little output is left in the pipe, where the rank itself may come for it."""
_LAST_OUTPUT = 0.5


class Collector:
    """Makes a pipe, and moves what comes through it to a log until every writer has closed it."""

    def __init__(self, folder: Folder, rank: int) -> None:
        self.reader, self.writer = Pipe(duplex=False)
        """Close the writer once the process has its copy."""
        self.identity = identity(self.reader.fileno())
        self.has_lost_output = False
        self._pipe = LogPipe(folder, rank, self.reader)
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def catch_up(self) -> None:
        """Move what has been written so far. If the log has no room, it is dropped, so that no writer blocks."""
        with self._lock:
            if not self.reader.closed and self._pipe.drain():
                self.has_lost_output = True

    def finish(self) -> None:
        """Wait for the last output of processes that have been killed."""
        self.writer.close()
        self.catch_up()
        self._thread.join(_LAST_OUTPUT)

    def _follow(self) -> None:
        poller = select.poll()
        poller.register(self.reader, select.POLLIN)
        while poller.poll()[0][1] & select.POLLIN or self._pipe.pending:
            if self._pipe.pending < select.PIPE_BUF:
                time.sleep(_GATHER_FOR)
            self.catch_up()
        with self._lock:
            self._pipe.close()
