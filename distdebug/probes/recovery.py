"""Frees a rank from torch.distributed, and gives its groups new connections.

The user's ProcessGroup objects stay as they are. Each gets a stand-in, to which the collectives probe
sends its ops, so subgroups, meshes, DDP and FSDP all keep working through the handles that they hold.
"""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.groups import LiveGroup, backends_of
from distdebug.probes.models import is_sharded
from distdebug.probes.suite import Probes

_UNUSED_TAG = 0x7D15_DEB6
_AT_ONCE = timedelta(milliseconds=1)


def _gloo(group: LiveGroup) -> Any:
    return next((b for b in backends_of(group.carrier).values() if isinstance(b, dist.ProcessGroupGloo)), None)


def send_nothing(probes: Probes, group_id: str, destination: int, tag: int) -> None:
    """Complete a peer's recv from any source, which no broken connection wakes."""
    for group in list(probes.groups.live.values()):
        if group.event.id == group_id and (gloo := _gloo(group)):
            with suppress(RuntimeError):
                peer = group.event.members.index(destination)
                gloo.send([torch.empty(0)], peer, tag).wait(timedelta(milliseconds=200))


def break_connections(probes: Probes) -> None:
    """Make every wait on a peer fail."""
    for group in list(probes.groups.live.values()):
        if gloo := _gloo(group):
            # gloo ignores abort(), destroy_process_group() and signals, but a timeout closes its sockets.
            for peer in set(range(gloo.size())) - {gloo.rank()}:
                with suppress(RuntimeError):
                    gloo.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(_AT_ONCE)
        if not group.on_host:
            with suppress(RuntimeError):
                group.carrier.abort()


def cut_store(port: int) -> None:
    """Make a wait on the store fail, as in `init_process_group` and `new_group`."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.raddr.port == port and connection.fd >= 0:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)


def held_groups(probes: Probes) -> dict[str, tuple[int, ...]]:
    return {g.event.id: g.event.members for g in probes.groups.live.values() if not g.destroyed}


def created_count() -> int:
    """torch names a new group by this count, so it has to be the same on all ranks."""
    return c10d._world.group_count


def rebuild(probes: Probes, store: Any, keep: frozenset[str], created: int) -> list[str]:
    """Reconnect the groups in `keep` and destroy the rest. Returns what the user has to mend."""
    groups = probes.groups
    notes = []
    live = [group for group in groups.live.values() if not group.destroyed]
    if dist.is_initialized() and not any(group.event.default and group.event.id in keep for group in live):
        dist.destroy_process_group()
    for group in live:
        if group.event.id not in keep and not group.destroyed:
            dist.destroy_process_group(group.handle)
            notes.append(f"Group {group.event.name} was not made on all its ranks and is gone: make it again.")
    probes.flights.pending.clear()
    store = dist.PrefixStore(groups.prefix, store)
    # One order on all ranks, because connecting blocks.
    for group in sorted((group for group in live if not group.destroyed), key=lambda group: group.event.id):
        old = group.event
        group.stand_in = _stand_in(group, dist.PrefixStore(old.id, store))
        group.event = groups.announce(old.name, old.members, old.backend, old.default)
        groups.apply_timeout(group)
        group.counts.clear()
        group.any_source_tags.clear()
        if old.default:  # new groups meet on the default group's store, which may be cut or hold stale keys
            c10d._world.pg_map[group.handle] = (c10d._world.pg_map[group.handle][0], store)
    c10d._world.group_count = created if dist.is_initialized() else 0
    probes.progress.reset()
    return notes + _repair_models(probes)


def _stand_in(group: LiveGroup, store: Any) -> Any:
    rank, size = group.handle.rank(), group.handle.size()
    stand_in = dist.ProcessGroup(store, rank, size)
    kinds = dist.ProcessGroup.BackendType
    made: dict[Any, Any] = {}
    for device, old in backends_of(group.handle).items():
        kind = kinds.GLOO if isinstance(old, dist.ProcessGroupGloo) else kinds.NCCL
        if kind not in made:
            own_store = dist.PrefixStore(kind.name, store)
            if kind == kinds.GLOO:
                made[kind] = dist.ProcessGroupGloo(own_store, rank, size, group.timeout)
            else:
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = group.timeout
                made[kind] = dist.ProcessGroupNCCL(own_store, rank, size, options)
        stand_in._register_backend(device, kind, made[kind])
    stand_in._set_default_backend(kinds.NCCL if kinds.NCCL in made else kinds.GLOO)
    stand_in._set_group_name(group.handle.group_name)
    return stand_in


def _repair_models(probes: Probes) -> list[str]:
    notes = []
    names = {id(module): known.name for module, known in probes.models.roots()}
    for ddp in list(probes.models.ddps):
        if not hasattr(ddp, "reducer"):  # its constructor never finished
            continue
        if ddp.process_group not in c10d._world.pg_map:
            continue
        # Forgets the half-done reduction. All ranks then rebuild their buckets in the same step.
        ddp._update_process_group(ddp.process_group)
        ddp.require_forward_param_sync = True
        if ddp.static_graph:
            _renew_reducer(ddp)
    for root, known in probes.models.roots():
        if known.wrapper == "FSDP" and not _reset_fsdp(root):
            notes.append(
                f"`{names[id(root)]}` was stopped in the middle of an FSDP step and cannot be repaired: "
                "run the code that builds and shards it, and its optimizer, again."
            )
    return notes


def _renew_reducer(ddp: Any) -> None:
    """A static graph's reducer cannot go back to its first iteration, so make one as unpickling does."""
    ddp.reducer._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), True)
    ddp.reducer._set_static_graph()
    ddp.logger._set_static_graph()
    ddp._static_graph_delay_allreduce_enqueued = False
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)


def _reset_fsdp(root: Any) -> bool:
    units = [module for module in root.modules() if is_sharded(module)]
    for unit in units:
        if hasattr(unit, "reset_iter_state") and unit._get_fsdp_state()._is_root:
            with suppress(RuntimeError):
                unit.reset_iter_state()
    return all(state.name == "IDLE" for unit in units for state in _states(unit))


def _states(unit: Any) -> list[Any]:
    if hasattr(unit, "_get_fsdp_state"):
        return [unit._get_fsdp_state()._training_state]
    handle = vars(unit).get("_handle")
    return [unit.training_state, *([handle._training_state] if handle else [])]
