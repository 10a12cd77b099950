"""Runs NCCL process groups on gloo, and raises the errors that the real backend would raise."""

from collections.abc import Callable
from datetime import timedelta
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.c10d.backend import LiveGroup
from distdebug.probes.patches import Patches
from distdebug.recording import events as ev
from distdebug.simulate.gpus import GPUS, REAL_CPU, device_of

# For these, DDP makes tensors in C++, where they get no simulated device.
_UNPLACED = {(ev.Issuer.DDP, ev.Role.GRADIENTS), (ev.Issuer.DDP, ev.Role.BUCKETS)}
_claimed: set[str] = set()


def install(patches: Patches) -> None:
    patches.replace(dist, "is_nccl_available", lambda: True)
    patches.replace(c10d, "default_pg_nccl_timeout", timedelta(minutes=10))
    patches.replace(torch.cuda.nccl, "version", lambda: (2, 27, 0))
    patches.wrap(c10d, "_new_process_group_helper", _create)
    patches.wrap(c10d, "_get_object_coll_device", _device_for_objects)
    patches.wrap(dist.ProcessGroup, "barrier", _barrier)
    patches.wrap(dist, "_verify_params_across_processes", _verify_parameters)


def _create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = signature(original).bind(*args, **kwargs)
    asked = bound.arguments["backend"]
    config = str(c10d.BackendConfig(asked))
    if "nccl" not in config:
        return original(*args, **kwargs)
    bound.arguments.update(backend=dist.Backend("gloo"), backend_options=None, device_id=None)
    handle, store = original(*bound.args, **bound.kwargs)
    if isinstance(handle, dist.ProcessGroup):
        c10d._world.pg_map[handle] = (asked, store)
        c10d._world.pg_backend_config[handle] = config
    return handle, store


def _device_for_objects(original: Callable[..., str], group: Any = None) -> str:
    """Return the device through which object collectives pass, which under NCCL is the current GPU."""
    config = c10d._world.pg_backend_config.get(group or dist.group.WORLD, "cpu")
    return original(group) if "cpu" in config else "cuda"


def _barrier(original: Callable[..., Any], group: Any, opts: Any = None) -> Any:
    opts = opts or dist.BarrierOptions()
    opts.device, opts.device_ids = REAL_CPU, []
    return original(group, opts=opts)


def _verify_parameters(original: Callable[..., Any], group: Any, tensors: list[Any], *args: Any) -> Any:
    with GPUS.calling((device_of(tensors[0]), GPUS.here("made")), device_of(tensors[0]), checking=False):
        return original(group, tensors, *args)


def refuse(group: LiveGroup, call: ev.Call) -> None:
    """Raise what the real backend would. Called once an op is recorded, just before it is issued."""
    backend, on_cpu = group.event.backend, call.device == "cpu"
    if (
        call.op == "barrier"
        or GPUS.thread.in_gpu_operator
        or (call.issuer, call.role) in _UNPLACED
        or call.issuer is ev.Issuer.JOIN
    ):
        return
    if on_cpu and backend == "nccl":
        raise RuntimeError("No backend type associated with device type cpu")
    if not on_cpu and backend == "gloo" and call.op in ("send", "recv"):
        raise RuntimeError(f"gloo cannot {call.op} CUDA tensors: use NCCL, or move the tensor to the CPU")
    if not on_cpu and "nccl" in backend and group.event.id not in _claimed:
        number, rank = GPUS.visible[GPUS.index(call.device)], str(dist.get_rank())
        # Whoever comes first keeps the device. Waiting to compare, as NCCL does, would hide a hang from the probes.
        owner = group.current.get_group_store().compare_set(f"simulated gpu {number}", "", rank).decode()
        if owner != rank:
            raise dist.DistBackendError(
                f"NCCL error: Duplicate GPU detected : rank {rank} and rank {owner} both on CUDA device {number}"
            )
        _claimed.add(group.event.id)
