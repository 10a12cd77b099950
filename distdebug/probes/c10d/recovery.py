"""Frees a rank from torch.distributed, and gives its groups new connections.

The user's ProcessGroup objects stay as they are. Each gets a replacement, to which the collectives probe
sends its ops, so subgroups, meshes, DDP and FSDP all keep working through the handles that they hold.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.base import Context, Probe
from distdebug.probes.c10d.backend import Backend, LiveGroup
from distdebug.probes.c10d.groups import Groups, backends_of
from distdebug.probes.c10d.pending import PendingOps

_WITHOUT_OPERATOR = ("_get_backend", "_start_coalescing", "_end_coalescing", "split_group", "shutdown", "abort")
"""The methods of a ProcessGroup that reach its backend without passing through the collectives probe."""


def send_nothing(context: Context, group_id: str, destination: int, tag: int) -> None:
    """Complete a peer's recv from any source, which no broken connection wakes."""
    for group in list(context.get(Groups).live.values()):
        if group.event.id == group_id:
            with suppress(RuntimeError):
                backend, peer = group.current._get_backend(torch.device("cpu")), group.event.members.index(destination)
                backend.send([torch.empty(0)], peer, tag).wait(timedelta(milliseconds=200))


def free_waits(context: Context) -> None:
    """Make every wait on a peer fail."""
    by_kind: dict[Backend, dict[int, Any]] = {}
    for group in list(context.get(Groups).live.values()):
        for device, backend in backends_of(group.current).items():
            by_kind.setdefault(group.backend_for(device.type), {})[id(backend)] = backend
    for kind, backends in by_kind.items():
        kind.free_waits(list(backends.values()))


def cut_store(port: int) -> None:
    """Make a wait on the store fail, as in `init_process_group` and `new_group`."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port == port and connection.fd >= 0:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)


def inventory(context: Context) -> tuple[dict[str, tuple[int, ...]], int, int]:
    """Return what the ranks must agree on: their groups, torch's count that names new groups, and the generation."""
    groups = context.get(Groups)
    is_whole = dist.group.WORLD in c10d._world.pg_group_ranks  # an interrupt may have come late in init_process_group
    members = {it.event.id: it.event.members for it in groups.live.values() if is_whole and not it.destroyed}
    return members, c10d._world.group_count, groups.generation


def rebuild(context: Context, store: Any, keep: frozenset[str], epoch: int, created: int, generation: int) -> list[str]:
    """Reconnect the groups in `keep` and destroy the rest. Returns what the user has to mend."""
    groups, notes = context.get(Groups), []
    groups.epoch, groups.generation = epoch, generation
    _route_to_replacements(groups)
    c10d._world.pg_coalesce_state.clear()
    live = [group for group in groups.live.values() if not group.destroyed]
    if c10d._world.pg_map and not dist.is_initialized():  # half made, and torch can destroy only a default group
        c10d._update_default_pg(next(iter(c10d._world.pg_map)))
    if dist.is_initialized() and not any(group.event.default and group.event.id in keep for group in live):
        dist.destroy_process_group()
    for group in live:
        if group.event.id not in keep and not group.destroyed:
            dist.destroy_process_group(group.handle)
            notes.append(f"Group {group.event.name} was not made on all its ranks and is gone: make it again.")
    store = dist.PrefixStore(groups.prefix, store)
    # One order on all ranks, because connecting blocks.
    for group in sorted((group for group in live if not group.destroyed), key=lambda group: group.event.id):
        old = group.event
        group.replacement = _reconnect(group, dist.PrefixStore(old.id, store))
        group.event = groups.announce(old.name, old.members, old.backend, old.default)
        groups.apply_timeout(group)
        group.counts.clear()
        group.any_source_tags.clear()
        if old.default:  # new groups meet on the default group's store, which may be cut or hold stale keys
            c10d._world.pg_map[group.handle] = (c10d._world.pg_map[group.handle][0], store)
    c10d._world.group_count = created if dist.is_initialized() else 0
    notes += (note for each in context.call(Probe.on_recovery) for note in each)
    context.get(PendingOps).clear()
    return notes


@cache
def _route_to_replacements(groups: Groups) -> None:
    def on_current(original: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        group = groups.live.get(id(handle))
        return original(group.current if group else handle, *args, **kwargs)

    for name in _WITHOUT_OPERATOR:
        groups.patches.wrap(dist.ProcessGroup, name, on_current)


def _reconnect(group: LiveGroup, store: Any) -> Any:
    replacement = dist.ProcessGroup(store, group.handle.rank(), group.handle.size())
    made: dict[Backend, Any] = {}
    # The default backend is the last, which is the GPU's if there is one.
    for device, old in sorted(backends_of(group.handle).items(), key=lambda each: each[0].type != "cpu"):
        kind = group.backend_for(device.type)
        if kind not in made:
            made[kind] = kind.reconnect(group, old, dist.PrefixStore(kind.name, store))
        backend_type = getattr(dist.ProcessGroup.BackendType, kind.name.upper())
        replacement._register_backend(device, backend_type, made[kind])
        replacement._set_default_backend(backend_type)
    if group.handle.bound_device_id:
        replacement.bound_device_id = group.handle.bound_device_id
    replacement._set_group_name(group.handle.group_name)
    return replacement
