"""Adapts the parts of torch and other libraries that take CUDA-only paths once a GPU seems to be there."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import _dispatch, _random, _sharding_prop
from torch.nn.parallel import comm

from distdebug.probes.patches import Patches
from distdebug.simulate.calls import Calls

_SETTINGS = {
    "USE_HUB_KERNELS": "0",  # transformers would fetch CUDA kernels
    "ENABLE_NCCL_BASE_COLLECTIVES": "0",  # fairscale would use collectives that gloo lacks
}


def install(patches: Patches) -> None:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    patches.replace(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    # DTensor's random numbers would read the state of CUDA's generator.
    for module in (_random, _dispatch):
        patches.replace(module, "is_rng_supported_mesh", lambda mesh: False)
    patches.wrap(_sharding_prop.ShardingPropagator, "_propagate_tensor_meta_non_cached", _with_devices)
    # nn.DataParallel's copies between devices exist only in CUDA builds.
    patches.replace(
        comm, "broadcast_coalesced", lambda tensors, devices, *_: [[t.to(d) for t in tensors] for d in devices]
    )
    patches.replace(comm, "scatter", _scatter)
    patches.replace(comm, "gather", lambda tensors, dim=0, destination=None: _gather(tensors, dim, destination))
    patches.replace(comm, "reduce_add_coalesced", _reduce_add)


def _with_devices(original: Callable[..., Any], *args: Any) -> Any:
    """Call a function with our function mode on, which torch has switched off inside an operator."""
    with torch._C._EnableTorchFunction(), Calls():
        return original(*args)


def _scatter(tensor: Any, devices: Any, chunk_sizes: Any = None, dim: int = 0, streams: Any = None) -> tuple[Any, ...]:
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(chunk_sizes, dim)
    return tuple(chunk.to(device) for chunk, device in zip(chunks, devices, strict=False))


def _gather(tensors: Any, dim: int, destination: Any) -> Any:
    device = "cpu" if destination == -1 else "cuda" if destination is None else destination
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _reduce_add(inputs: Any, destination: Any = None, *_: Any) -> tuple[Any, ...]:
    device = "cuda" if destination is None else destination
    return tuple(sum(tensor.to(device) for tensor in copies) for copies in zip(*inputs, strict=True))
