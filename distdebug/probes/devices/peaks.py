"""Records the most memory that torch held on each GPU between two samples.

torch's peak counters belong to the program, so they are never reset here. A counter that has changed gives an exact
peak. Lower peaks are looked for where a training step has them, as its phases end.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.devices.gpus import used_gpus
from distdebug.recording import events as ev

_STATISTICS = ("allocated_bytes", "reserved_bytes")


class MemoryPeaks(Probe):
    name = "GPU memory"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lock = threading.Lock()
        self._counters: dict[tuple[int, str], int] = {}
        self._highest: dict[tuple[int, str], int] = {}
        self._phases_read: set[str] = set()
        self.take_exact_peak: Callable[[int], int] = lambda index: 0
        """Gives a GPU's peak since the last call. Only the simulator knows this."""

    def install(self) -> None:
        for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
            self.observe(module, "reset_peak_memory_stats", self._reset)

    def _reset(self, *_args: Any, **_kwargs: Any) -> Observation:
        self._read()
        yield None
        self._read()

    def _read(self) -> list[int]:
        """Read the allocator's own counters, which does not ask the GPU. Returns the GPUs that were read."""
        for index in (indices := list(used_gpus())):
            with self._lock:
                stats = torch.cuda.memory_stats(index)
                for name in _STATISTICS:
                    key, peak = (index, name), stats.get(f"{name}.all.peak", 0)
                    reached = stats.get(f"{name}.all.current", 0) if peak == self._counters.get(key) else peak
                    self._counters[key], self._highest[key] = peak, max(self._highest.get(key, 0), reached)
        return indices

    def _read_after(self, phase: str) -> None:
        """Once for each sample, so that short steps do not pay for it."""
        if phase not in self._phases_read:
            self._phases_read.add(phase)
            self._read()

    def on_output(self, module: Any, output: Any) -> None:
        self._read_after("forward")

    def on_backward(self, losses: Any, site: int) -> None:
        self._read_after("loss")

    def on_optimizer_end(self, optimizer: Any) -> None:
        self._read_after("optimizer")

    def on_sample(self) -> None:
        indices = self._read()
        self._phases_read.clear()
        for index in indices:
            with self._lock:
                exact = self.take_exact_peak(index)
                held = [max(self._highest.pop((index, name), 0), exact) for name in _STATISTICS]
            uuid = str(torch.cuda.get_device_properties(index).uuid)
            self.recorder.write(ev.GpuMemory(f"cuda:{index}", uuid, *held))

    def on_run_start(self, run: int) -> None:
        self.on_sample()

    def on_run_end(self) -> None:
        self.on_sample()
        self.on_sample()  # what the rank goes on holding, so that the line comes down from the run's last peak
