"""What this machine can run, and how much of its CPU and memory is in use."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import psutil

from distdebug.errors import UsageError
from distdebug.options import Options
from distdebug.recording import nvml

_CGROUP = Path("/sys/fs/cgroup")


def check_supports(options: Options) -> None:
    nproc, simulated = options.nproc, options.simulate_gpus
    if simulated and not torch_can_simulate():
        raise UsageError(
            f"Simulated GPUs need torch 2.13 or later, and this Python has {metadata.version('torch')}. "
            "Upgrade with `pip install -U torch`; the CPU build is enough. Everything else works with this torch."
        )
    # Real GPUs can be shared, but not simulated ones.
    if "nccl" in (options.backend or "") and (simulated < nproc if simulated else not nvml.visible_count()):
        raise UsageError(
            f"NCCL needs a GPU for each of {nproc} ranks and there are {simulated}: use gloo, or simulate_gpus."
        )


def shared_gpus(options: Options) -> int:
    """Return the number of GPUs if more ranks than that are to use NCCL, and otherwise 0."""
    gpus = nvml.visible_count() if "nccl" in (options.backend or "") and not options.simulate_gpus else 0
    return gpus if gpus < options.nproc else 0


def torch_can_simulate() -> bool:
    """Look for what simulation needs in torch's source, because importing torch takes seconds."""
    spec = find_spec("torch")
    overrides = Path(spec.origin).with_name("overrides.py") if spec and spec.origin else None
    return overrides is not None and b"def redispatch_function" in overrides.read_bytes()


def usage(processes: Mapping[int, psutil.Process]) -> dict[int, tuple[float, int]]:
    """Return each live process's CPU percentage since the last call, and its resident bytes."""
    used = {}
    for rank, process in processes.items():
        with suppress(psutil.Error):
            if resident := process.memory_info().rss:  # a process that has ended reads as zero until it is reaped
                used[rank] = (process.cpu_percent(), resident)
    return used


def usage_over(seconds: float, processes: Mapping[int, psutil.Process]) -> dict[int, tuple[float, int]]:
    usage(processes)
    time.sleep(seconds)
    return usage(processes)


def activity(cpu_percent: float, *, suspended: bool) -> Literal["busy", "idle", "stopped"]:
    return "stopped" if suspended else "busy" if cpu_percent > 15 else "idle"


def oom_kills() -> int | None:
    """Count the processes that the kernel has killed for memory, in this container or else on this machine."""
    for path in (_CGROUP / "memory.events", Path("/proc/vmstat")):
        with suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
                return int(match[1])
    return None


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or no limit
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        return max(min(available, limit - used), 0)
    return available
