"""Follows the ranks' memory, to tell afterwards whether one was killed for lack of it."""

import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from distdebug.launcher import machine
from distdebug.recording import events as ev

_STEADY_REST = 1.0
"""Seconds between two readings of the machine's free memory, which cost more than the ranks', while no rank grows."""


class MemoryWatch:
    def __init__(self) -> None:
        self._resident: dict[int, tuple[int, int]] = {}
        """By rank, the first resident size and the recent peak."""
        self._available, self._read_at = machine.available_memory(), time.monotonic()
        self._total = 0
        """What the ranks held together at that reading."""
        self._oom_kills = machine.oom_kills()

    def measure(self, processes: Mapping[int, psutil.Process]) -> None:
        total = 0
        for rank, process in processes.items():
            with suppress(psutil.Error):
                if resident := process.memory_info().rss:
                    first, last = self._resident.get(rank, (resident, 0))
                    # A dying process shrinks, and the figure that matters is the one from before.
                    self._resident[rank] = (first, max(resident, last * 9 // 10))
                    total += resident
        if total - self._total > self._available // 100 or time.monotonic() - self._read_at >= _STEADY_REST:
            self._available, self._read_at, self._total = machine.available_memory(), time.monotonic(), total

    def at_death_of(self, rank: int) -> ev.Memory | None:
        if rank not in self._resident:
            return None
        before, after = self._oom_kills, machine.oom_kills()
        kills = None if before is None or after is None else after - before
        return ev.Memory(*self._resident[rank], self._available, kills)
