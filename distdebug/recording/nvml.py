"""The one gateway to NVML. Any field may be unsupported, and is then None, never zero."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import pynvml

from distdebug.recording.events import GpuReading


@contextmanager
def session() -> Iterator[int]:
    """Open NVML and yield the number of GPUs, 0 without a driver. Sessions may overlap: NVML counts its users."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield 0
        return
    try:
        yield _field(pynvml.nvmlDeviceGetCount) or 0
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def visible_count() -> int:
    """Count the GPUs that CUDA would see, without starting CUDA."""
    with session() as total:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not total:
        return total
    entries = [entry.strip() for entry in visible.split(",")]
    valid = [entry.startswith(("GPU-", "MIG-")) or (entry.isdigit() and int(entry) < total) for entry in entries]
    return [*valid, False].index(False)  # CUDA stops reading at the first entry that it does not know


def read_all(gpus: int, processes: Mapping[int, psutil.Process]) -> tuple[GpuReading, ...]:
    return tuple(read(index, {process.pid: rank for rank, process in processes.items()}) for index in range(gpus))


def read(index: int, ranks: Mapping[int, int]) -> GpuReading:
    """Read one GPU. `index` is NVML's, which need not be CUDA's. `ranks` maps process ids to ranks."""
    handle = _field(pynvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:  # the GPU has fallen off the bus
        return GpuReading(index)
    rates = _field(pynvml.nvmlDeviceGetUtilizationRates, handle)
    memory = _field(pynvml.nvmlDeviceGetMemoryInfo, handle)
    milliwatts = _field(pynvml.nvmlDeviceGetPowerUsage, handle)
    # In a container the ids may be the host's and match no rank, so ranks report their own memory too.
    processes = _field(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    return GpuReading(
        index,
        (_field(pynvml.nvmlDeviceGetUUID, handle) or "").removeprefix("GPU-"),
        _field(pynvml.nvmlDeviceGetName, handle) or "",
        None if rates is None else rates.gpu,
        None if memory is None else memory.used,
        None if memory is None else memory.total,
        None if milliwatts is None else milliwatts / 1000,
        {ranks[process.pid]: process.usedGpuMemory for process in processes if process.pid in ranks},
    )


def _field(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None
