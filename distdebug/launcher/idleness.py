"""Tells ranks that sleep from ranks that compute, over a stretch of time."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress

import psutil

_IDLE_SHARE = 0.05
"""Of one core. A rank's own threads of distdebug's use less, and a busy rank on a crowded machine gets more."""


class Idleness:
    """Follows the CPU time of ranks with their children, since a rank that waits for a compiler is not stuck."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._readings: deque[tuple[float, dict[int, float]]] = deque()

    def measure(self, processes: Mapping[int, psutil.Process], now: float) -> set[int]:
        """Take a reading, and return the ranks that have been idle throughout the last `seconds`."""
        used = {rank: _cpu_seconds(process) for rank, process in processes.items()}
        self._readings.append((now, used))
        while len(self._readings) > 1 and now - self._readings[1][0] >= self._seconds:
            self._readings.popleft()
        then, before = self._readings[0]
        if now - then < self._seconds:
            return set()
        return {rank for rank in used.keys() & before.keys() if used[rank] - before[rank] < _IDLE_SHARE * (now - then)}


def _cpu_seconds(process: psutil.Process) -> float:
    total = 0.0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += sum(each.cpu_times()[:4])  # its own, and that of the children that it has waited for
    return total
