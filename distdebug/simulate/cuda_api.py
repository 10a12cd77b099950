"""Simulates the devices and device properties of torch.cuda and torch.accelerator."""

from collections.abc import Mapping
from functools import wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil
import torch

from distdebug.probes.patches import Patches
from distdebug.simulate.gpus import CPU, GPUS, device_of

_NAME = "Simulated GPU"
_CAPABILITY = (8, 0)
_SIZES = {
    **dict.fromkeys(("multi_processor_count", "clock_rate", "memory_clock_rate", "memory_bus_width"), 1),
    **dict.fromkeys(("is_integrated", "is_multi_gpu_board"), 0),
    "L2_cache_size": 1,
    "warp_size": 32,
    "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536,
}


def provide(patches: Patches, functions: Mapping[str, Any]) -> None:
    """Replace each function in every module that has it, since libraries import from all of them."""
    cuda, accelerator = torch.cuda, torch.accelerator
    modules = (cuda, cuda.memory, cuda.random, cuda.streams, cuda.graphs, cuda.nvtx, cuda.profiler)
    for module in (*modules, accelerator, accelerator.memory):
        for name, function in functions.items():
            if hasattr(module, name):
                patches.replace(module, name, _stand_in(function, getattr(module, name)))


def _stand_in(function: Any, original: Any) -> Any:
    """Give each name its own function, because torch.compile keeps tables of them and refuses a duplicate."""
    if isinstance(function, type):
        return function
    return wraps(original, updated=())(lambda *args, **kwargs: function(*args, **kwargs))


def nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def total_memory() -> int:
    return GPUS.capacity or psutil.virtual_memory().total


def install(patches: Patches) -> None:
    provide(
        patches,
        {
            "is_available": lambda: bool(GPUS.visible),
            "device_count": lambda: len(GPUS.visible),
            "is_initialized": lambda: GPUS.initialized,
            "_is_in_bad_fork": lambda: GPUS.forked,
            "init": GPUS.initialize,
            "current_accelerator": lambda check_available=False: torch.device("cuda"),
            **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), _current_device),
            **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _set_device),
            **dict.fromkeys(("device", "device_index"), DeviceScope),
            "device_of": lambda tensor: DeviceScope(device_of(tensor)),
            "synchronize": lambda device=None: GPUS.touch(GPUS.index(device)),
            "get_device_name": lambda device=None: _NAME,
            "get_device_capability": lambda device=None: _CAPABILITY,
            "get_device_properties": _properties,
            "can_device_access_peer": lambda device, peer_device: False,
            **dict.fromkeys(("is_bf16_supported", "is_tf32_supported"), lambda *_, **__: True),
            "get_sync_debug_mode": lambda: 0,
            # These change only how fast a program runs, or what NVIDIA's profilers see.
            **dict.fromkeys(("_sleep", "set_sync_debug_mode"), nothing),
            **dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark", "start", "stop"), nothing),
        },
    )
    patches.replace(torch.version, "cuda", torch.version.cuda or "12.8")  # programs ask before they use bfloat16
    patches.replace(torch._C, "_get_accelerator", lambda check=False: torch.device("cuda"))
    patches.replace(torch._C, "_cuda_hasPrimaryContext", lambda index: index in GPUS.contexts)


def _current_device() -> int:
    GPUS.initialize()
    return GPUS.thread.current


def _set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        GPUS.initialize()
        GPUS.thread.current = GPUS.index(device)


class DeviceScope:
    def __init__(self, device: Any) -> None:
        unchanged = device is None or (isinstance(device, int) and device < 0)
        self.idx = CPU if unchanged else GPUS.index(device)

    def __enter__(self) -> None:
        self._before = GPUS.thread.current
        _set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        GPUS.thread.current = self._before


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A GPU's property `{name}` cannot be simulated.")


def _properties(device: Any = None) -> _Properties:
    number = GPUS.visible[GPUS.index(device)]
    major, minor = _CAPABILITY
    fields = {"name": _NAME, "gcnArchName": _NAME, "uuid": f"simulated-{number}", "total_memory": total_memory()}
    return _Properties(major=major, minor=minor, **fields, **_SIZES)
