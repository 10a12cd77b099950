"""Explains time in which a rank records nothing: which line its main thread is on, and whether it lacks a CPU core."""

import os
import threading
from contextlib import suppress

from distdebug.probes.base import Context, Probe
from distdebug.probes.frames import main_frame, outwards, position
from distdebug.recording import events as ev
from distdebug.recording.sources import Position

_SAMPLES = (ev.Lingered, ev.Descheduled, ev.GpuMemory, ev.Alive, ev.StackSample)
_LOOK_AT_TICKS = (1, 2, 4, 8, 16, 32, 64)
"""Ever more rarely, so that a rank that hangs stops writing."""
_WORTH_RECORDING = 0.05


class MainThread(Probe):
    name = "main thread"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._progress: ev.Event | None = None
        self._quiet_ticks = 0
        self._sites: dict[Position, int] = {}
        self._schedstat = -1
        with suppress(OSError):  # kept open, because each system call of a tick trades the GIL with the main thread
            self._schedstat = os.open(f"/proc/self/task/{threading.main_thread().native_id}/schedstat", os.O_RDONLY)
        self._queued = self._seconds_queued()

    def on_tick(self) -> None:
        latest = self.recorder.latest
        if latest is self._progress or isinstance(latest, _SAMPLES):
            self._quiet_ticks += 1
        else:
            self._progress, self._quiet_ticks = latest, 0
        if self._quiet_ticks in _LOOK_AT_TICKS:
            self._record_line()
        if (seconds := self._seconds_queued() - self._queued) >= _WORTH_RECORDING:
            self._queued += seconds
            self.recorder.write(ev.Descheduled(round(seconds, 3)))

    def _record_line(self) -> None:
        users = filter(self.recorder.files.is_users_frame, outwards(main_frame()))
        if line := next(map(position, users), None):
            if line not in self._sites:
                self._sites[line] = self.recorder.site_at([line])
            self.recorder.write(ev.Lingered(self._sites[line]))

    def _seconds_queued(self) -> float:
        """Return how long the main thread has been ready to run, without a core to run on. Only Linux tells."""
        with suppress(OSError, ValueError, IndexError):  # the program may have closed the descriptor, and reused it
            return int(os.pread(self._schedstat, 100, 0).split()[1]) / 1e9
        return 0.0
