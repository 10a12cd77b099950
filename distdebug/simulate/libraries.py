"""Adapts the parts of torch and other libraries that take CUDA-only paths once a GPU seems to be there."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.cuda import _pin_memory_utils
from torch.distributed.tensor import _random, _sharding_prop
from torch.nn.parallel import comm

from distdebug.probes.patches import Patches
from distdebug.simulate.calls import Calls
from distdebug.simulate.cuda_api import nothing
from distdebug.simulate.gpus import REAL_CPU

_SETTINGS = {
    "USE_HUB_KERNELS": "0",  # transformers would fetch CUDA kernels
    "ENABLE_NCCL_BASE_COLLECTIVES": "0",  # fairscale would use collectives that gloo lacks
}


def install(patches: Patches) -> None:
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    patches.replace(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    patches.wrap(_sharding_prop.ShardingPropagator, "_propagate_tensor_meta_non_cached", _with_devices)
    patches.wrap(_random.OffsetBasedRNGTracker, "__init__", _with_devices)
    patches.wrap(FakeTensor, "__new__", _fake_on_cpu)
    for name in ("pin_memory", "unpin_memory"):  # with which checkpoints are staged
        patches.replace(_pin_memory_utils, name, nothing)
    # nn.DataParallel's copies between devices exist only in CUDA builds.
    patches.replace(
        comm, "broadcast_coalesced", lambda tensors, devices, *_: [[t.to(d) for t in tensors] for d in devices]
    )
    patches.replace(comm, "scatter", _scatter)
    patches.replace(comm, "gather", lambda tensors, dim=0, destination=None: _gather(tensors, dim, destination))
    patches.replace(comm, "reduce_add_coalesced", _reduce_add)


def _with_devices(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function with our function mode on, which torch has switched off inside an operator."""
    with torch._C._EnableTorchFunction(), Calls():
        return original(*args, **kwargs)


def _fake_on_cpu(
    original: Callable[..., Any], cls: type, mode: Any, data: Any, device: Any, *args: Any, **kwargs: Any
) -> Any:
    """Let torch.export trace on the CPU. Autograd would abort the process at a fake CUDA tensor."""
    return original(cls, mode, data, REAL_CPU if torch.device(device).type == "cuda" else device, *args, **kwargs)


def _scatter(tensor: Any, devices: Any, chunk_sizes: Any = None, dim: int = 0, streams: Any = None) -> tuple[Any, ...]:
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(chunk_sizes, dim)
    return tuple(chunk.to(device) for chunk, device in zip(chunks, devices, strict=False))


def _gather(tensors: Any, dim: int, destination: Any) -> Any:
    device = "cpu" if destination == -1 else "cuda" if destination is None else destination
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _reduce_add(inputs: Any, destination: Any = None, *_: Any) -> tuple[Any, ...]:
    device = "cuda" if destination is None else destination
    return tuple(sum(tensor.to(device) for tensor in copies) for copies in zip(*inputs, strict=True))
