"""torch.cuda's memory figures. They are the tensors' exact bytes, with no allocator and so nothing cached."""

from collections import defaultdict
from typing import Any

from distdebug.probes.patches import Patches
from distdebug.simulate.cuda_api import nothing, provide, total_memory
from distdebug.simulate.gpus import GPUS


def install(patches: Patches) -> None:
    provide(
        patches,
        {
            **dict.fromkeys(("memory_allocated", "memory_reserved"), _held),
            **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), _peak),
            **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), _reset_peak),
            **dict.fromkeys(("mem_get_info", "get_memory_info"), _free_and_total),
            **dict.fromkeys(("empty_cache", "ipc_collect", "reset_accumulated_memory_stats"), nothing),
            **dict.fromkeys(("set_per_process_memory_fraction", "reset_peak_host_memory_stats"), nothing),
            "get_allocator_backend": lambda: "native",
            "memory_stats": _stats,
            "memory_summary": _summary,
        },
    )


def _held(device: Any = None) -> int:
    return GPUS.held[GPUS.index(device)]


def _peak(device: Any = None) -> int:
    return GPUS.peak[GPUS.index(device)]


def _reset_peak(device: Any = None) -> None:
    GPUS.peak[GPUS.index(device)] = _held(device)


def _free_and_total(device: Any = None) -> tuple[int, int]:
    GPUS.touch(GPUS.index(device))
    return total_memory() - _held(device), total_memory()


def _stats(device: Any = None) -> dict[str, int]:
    figures = {"current": _held(device), "peak": _peak(device)}
    kinds = ("allocated", "reserved", "active", "requested")
    return defaultdict(int, {f"{kind}_bytes.all.{when}": n for kind in kinds for when, n in figures.items()})


def _summary(device: Any = None, abbreviated: bool = False) -> str:
    return f"Simulated GPU {GPUS.index(device)}: {_held(device)} bytes allocated, {_peak(device)} at the peak"
