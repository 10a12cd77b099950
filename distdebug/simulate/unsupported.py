"""Makes the CUDA features that cannot be simulated raise a clear error, instead of inventing an answer."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from distdebug.probes.patches import Patches
from distdebug.simulate.cuda_api import provide

_FEATURES = {
    "A GPU's utilisation, power, clock and temperature": (
        *("utilization", "memory_usage", "device_memory_used", "power_draw", "clock_rate", "temperature"),
        "list_gpu_processes",
    ),
    "CUDA graphs": ("graph", "make_graphed_callables", "graph_pool_handle"),
    "CUDA's allocator": ("memory_snapshot", "_record_memory_history", "_dump_snapshot", "caching_allocator_alloc"),
    "The CUDA runtime": ("cudart", "current_blas_handle"),
}


def _refusal(feature: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{feature} cannot be simulated.")

    return refuse


def install(patches: Patches) -> None:
    provide(patches, {name: _refusal(feature) for feature, names in _FEATURES.items() for name in names})
    patches.replace(torch.cuda.CUDAGraph, "__new__", _refusal("CUDA graphs"))
    patches.replace(torch.cuda.MemPool, "__init__", _refusal("CUDA's allocator"))
    patches.enter_context(torch.compiler.set_stance("force_eager"))
    patches.wrap(torch, "compile", _compile)


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    warnings.warn("On simulated GPUs, torch.compile runs the code eagerly.", stacklevel=3)
    return original(*args, **kwargs)
