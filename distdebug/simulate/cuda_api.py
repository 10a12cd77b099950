"""Simulates the devices, device properties and random numbers of torch.cuda and torch.accelerator."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from distdebug.probes.patches import Patches
from distdebug.simulate.gpus import CPU, GPUS, device_of

_NAME = "Simulated GPU"
_CAPABILITY = (8, 0)


def provide(patches: Patches, functions: Mapping[str, Any]) -> None:
    """Replace each function in every module that has it, since libraries import from all of them."""
    cuda = torch.cuda
    for module in (cuda, cuda.memory, cuda.random, cuda.streams, cuda.graphs, torch.accelerator):
        for name, function in functions.items():
            if hasattr(module, name):
                patches.replace(module, name, function)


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
            # There is one generator, the CPU's, so that values are those of a plain CPU run.
            **dict.fromkeys(("manual_seed", "manual_seed_all", "seed", "seed_all"), nothing),
            **dict.fromkeys(("set_rng_state", "set_rng_state_all"), nothing),
            "initial_seed": torch.initial_seed,
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "get_rng_state_all": lambda: [torch.get_rng_state() for _ in GPUS.visible],
        },
    )
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.replace(torch.cuda.nvtx, name, nothing)
    patches.replace(torch._C, "_get_accelerator", lambda check=False: torch.device("cuda"))
    patches.replace(torch._C, "_cuda_hasPrimaryContext", lambda index: index in GPUS.contexts)
    patches.wrap(torch, "set_rng_state", _set_rng_state)
    patches.replace(torch, "Generator", Generator)


def _set_rng_state(original: Any, new_state: Any) -> None:
    if device_of(new_state) != CPU:
        raise TypeError("RNG state must be a torch.ByteTensor")
    original(new_state)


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


def _properties(device: Any = None) -> SimpleNamespace:
    number = GPUS.visible[GPUS.index(device)]
    major, minor = _CAPABILITY
    ones = ("multi_processor_count", "clock_rate", "memory_clock_rate", "memory_bus_width", "L2_cache_size")
    fields = {"name": _NAME, "uuid": f"simulated-{number}", "total_memory": total_memory(), "warp_size": 32}
    return SimpleNamespace(major=major, minor=minor, **fields, **dict.fromkeys(ones, 1))


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """A CPU generator that says it is on a GPU."""

    def __new__(cls, device: Any = "cpu") -> Any:
        index = GPUS.parse(device)
        if index is None or index == CPU:
            return torch._C.Generator(device)
        generator = super().__new__(cls)
        generator._device = torch.device(device)
        return generator

    @property
    def device(self) -> Any:
        return self._device
