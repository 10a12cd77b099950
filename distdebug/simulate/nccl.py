"""Runs NCCL process groups on gloo, and raises the errors that the real backend would raise."""

import warnings
from collections.abc import Callable
from datetime import timedelta
from inspect import signature
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes import origins
from distdebug.probes.c10d.backend import LiveGroup
from distdebug.probes.c10d.groups import device_types
from distdebug.probes.patches import Patches
from distdebug.recording import events as ev
from distdebug.simulate.collectives import NCCL_GROUPS
from distdebug.simulate.gpus import GPUS, REAL_CPU, Calling, device_of, tensors_in

# For these, DDP makes tensors in C++, where they get no simulated device.
_UNPLACED = {(ev.Issuer.DDP, ev.Role.GRADIENTS), (ev.Issuer.DDP, ev.Role.BUCKETS)}
_claimed: set[str] = set()
_finished: WeakSet[Any] = WeakSet()


class ProcessGroupNCCL:
    """Lets a program set NCCL's options, which change no result."""

    class Options(SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__(is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace())


def install(patches: Patches) -> None:
    patches.replace(dist, "is_nccl_available", lambda: True)
    patches.replace(c10d, "default_pg_nccl_timeout", timedelta(minutes=10))
    patches.replace(torch.cuda.nccl, "version", lambda: (2, 27, 0))
    patches.wrap(c10d, "_new_process_group_helper", _create)
    patches.replace(dist.ProcessGroup, "_device_types", property(_device_types))
    patches.replace(dist, "ProcessGroupNCCL", ProcessGroupNCCL)
    patches.replace(dist, "split_group", _split_group)
    patches.wrap(dist.ProcessGroup, "barrier", _barrier)
    patches.wrap(dist.Work, "wait", _wait_once)
    for name in ("buffer", "gradients"):
        patches.wrap(dist.GradBucket, name, _on_parameters_device)
    patches.wrap(dist, "_verify_params_across_processes", _verify_parameters)


def _create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = signature(original).bind(*args, **kwargs)
    asked = bound.arguments["backend"]
    config = str(c10d.BackendConfig(asked))
    if "nccl" not in config:
        NCCL_GROUPS.discard(bound.arguments["group_name"])
        return original(*args, **kwargs)
    if bound.arguments.get("device_id") is not None:  # which gloo is not told
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    NCCL_GROUPS.add(bound.arguments["group_name"])
    bound.arguments.update(backend=dist.Backend("gloo"), backend_options=None, device_id=None)
    handle, store = original(*bound.args, **bound.kwargs)
    if isinstance(handle, dist.ProcessGroup):
        c10d._world.pg_map[handle] = (asked, store)
        c10d._world.pg_backend_config[handle] = config
    return handle, store


def _device_types(group: Any) -> list[Any]:
    """List the devices of the backends that were asked for. torch chooses from them where to put what it sends."""
    config = c10d._world.pg_backend_config.get(group, "")
    return [device for device in device_types(group) if "nccl" not in config or f"{device.type}:" in config]


def _split_group(
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    parent = parent_pg or dist.group.WORLD
    backend = backend or dist.get_backend(parent)
    for ranks in split_ranks:
        if parent.rank() in ranks:
            members = [dist.get_global_rank(parent, rank) for rank in ranks]
            return dist.new_group(members, timeout, backend, use_local_synchronization=True, group_desc=group_desc)
    return None


def _barrier(original: Callable[..., Any], group: Any, opts: Any = None) -> Any:
    opts = opts or dist.BarrierOptions()
    opts.device, opts.device_ids = REAL_CPU, []
    return original(group, opts=opts)


def _wait_once(original: Callable[..., bool], work: Any, *args: Any, **kwargs: Any) -> bool:
    """Let a program wait twice for a send or a recv. gloo would wait for another message."""
    if work not in _finished and original(work, *args, **kwargs):
        _finished.add(work)
    return work in _finished


def _on_parameters_device(original: Callable[[Any], Any], bucket: Any) -> Any:
    """Place the gradients that DDP hands to a communication hook."""
    result, parameter = original(bucket), bucket.parameters()[0]
    for tensor in tensors_in(result):
        GPUS.place(origins.storage(tensor), device_of(parameter), None)
    return result


def _verify_parameters(original: Callable[..., Any], group: Any, tensors: list[Any], *args: Any) -> Any:
    with Calling((device_of(tensors[0]), GPUS.here("made")), device_of(tensors[0]), checking=False):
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
