"""Records the creation of process groups, and knows which ranks are in each."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from inspect import signature
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.c10d.backend import Backend
from distdebug.probes.c10d.pending import PendingOp, PendingOps
from distdebug.probes.c10d.shared_signatures import digest
from distdebug.recording import events as ev

_FOR_EVER = timedelta(days=20)  # longer would overflow a 32-bit count of milliseconds


@dataclass(eq=False)
class LiveGroup:
    event: ev.Group
    handle: Any
    """The ProcessGroup that the user's code holds.

    Keeping it keeps its sockets open after `destroy_process_group`, so that peers which still need
    this rank wait where they can be inspected instead of dying of a closed connection.
    """
    timeout: timedelta
    backends: dict[str, Backend]
    """The backend for each type of device. The key "" stands for any other type."""
    replacement: Any = None
    """After a recovery, the new ProcessGroup that carries the handle's ops."""
    counts: Counter[str] = field(default_factory=Counter)
    """The ops issued so far, by channel."""
    any_source_tags: set[int] = field(default_factory=set)

    def backend_for(self, device: str) -> Backend:
        return self.backends.get(device.partition(":")[0]) or self.backends[""]

    @property
    def current(self) -> Any:
        """The ProcessGroup that carries the ops now."""
        return self.handle if self.replacement is None else self.replacement

    @property
    def destroyed(self) -> bool:
        return self.handle not in c10d._world.pg_map


class Groups(Probe):
    name = "groups"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending = context.get(PendingOps)
        self._launched = context.settings.launched
        self._watching = True
        self._suspended = False
        self.simulated = False
        self.live: dict[int, LiveGroup] = {}
        """The groups, by the ids of their handles."""
        self.epoch = context.settings.epoch
        """Rises with each recovery and restart."""
        self.generation = 0
        """Rises with each `init_process_group`."""

    @property
    def prefix(self) -> str:
        return f"{self.epoch}.{self.generation}"

    def install(self) -> None:
        # Every way to make a group, DeviceMesh included, ends in this helper.
        self.observe(c10d, "_new_process_group_helper", self._create)
        if self._launched:
            # These reach a backend without passing through an operator.
            for name in ("_start_coalescing", "_end_coalescing"):
                self.patches.wrap(dist.ProcessGroup, name, self._on_current)
            return
        for name in ("_unregister_process_group", "_unregister_all_process_groups"):
            self.observe(c10d, name, self._unregister)
        self.generation = int(dist.is_initialized())
        for handle, (backend, _) in c10d._world.pg_map.items():  # made before recording began
            members = tuple(dist.get_process_group_ranks(handle))
            event = self.announce(handle.group_name, members, _backend_name(backend), handle is dist.group.WORLD)
            self._add(event, handle, _FOR_EVER)

    def on_exit(self) -> None:
        self.live.clear()
        self._pending.clear()

    def _on_current(self, original: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
        group = self.live.get(id(handle))
        return original(group.current if group else handle, *args, **kwargs)

    def _unregister(self, *_: Any) -> Observation:
        """Let a destroyed group close its sockets, as it would without distdebug."""
        self._pending.poll(devices=False)
        self._forget_destroyed()
        yield None

    def _forget_destroyed(self) -> None:
        self.live = {key: group for key, group in self.live.items() if not group.destroyed}

    def _add(self, event: ev.Group, handle: Any, timeout: timedelta) -> None:
        kinds = {kind.class_name: kind for kind in Backend.__subclasses__()}
        found = {device.type: kinds.get(type(it).__name__, Backend) for device, it in backends_of(handle).items()}
        backends = {device: self.context.get(kind) for device, kind in {**found, "": Backend}.items()}
        self.live[id(handle)] = LiveGroup(event, handle, timeout, backends)

    def suspend_timeouts(self, suspended: bool) -> None:
        """While ranks may pause, a peer's timeout would break the group."""
        if suspended != self._suspended and self._launched:
            self._suspended = suspended
            for group in self.live.values():
                self.apply_timeout(group)

    def apply_timeout(self, group: LiveGroup) -> None:
        for backend in backends_of(group.current).values():
            backend._set_default_timeout(_FOR_EVER if self._suspended else group.timeout)

    def announce(self, name: str, members: tuple[int, ...], backend: str, default: bool) -> ev.Group:
        group = ev.Group(f"{self.prefix}/{name}/{digest(members):x}", name, members, backend, default)
        self.recorder.write(group)
        return group

    def _create(self, *args: Any, **kwargs: Any) -> Observation:
        bound = signature(c10d._new_process_group_helper).bind(*args, **kwargs)
        given = bound.arguments
        default, timeout, began = not given["global_ranks_in_group"], given["timeout"], time.time()
        if default:
            self.generation += 1
            self._watching = given["group_size"] >= self.context.settings.nproc and str(given["backend"]) != "fake"
            if self._launched:  # the store outlives a group, and a second init would read the first one's addresses
                given["store"] = dist.PrefixStore(self.prefix, given["store"])
        if not self._watching:
            yield bound
        else:
            if self._launched and (self._suspended or self.recorder.saw_breakpoint):
                given["timeout"] = _FOR_EVER
                given["store"].set_timeout(_FOR_EVER)
            event, op = self._begin_creation(given, default)
            result, error = yield bound
            self._pending.unblock(failed=error is not None)
            if error is not None:
                return
            self._pending.complete(op, began)
            self._forget_destroyed()
            if isinstance(result[0], dist.ProcessGroup) and id(result[0]) not in self.live:
                self._add(event, result[0], timeout)
            self._watching = not default or given["group_rank"] == self.recorder.rank
        if default and not self._watching:
            self.live.clear()
            text = "init_process_group was given its own rank or world size, so collectives are not checked."
            self.recorder.write(ev.Notice(text))

    def _begin_creation(self, given: dict[str, Any], default: bool) -> tuple[ev.Group, PendingOp]:
        recorder = self.recorder
        members = tuple(range(given["group_size"]) if default else given["global_ranks_in_group"])
        group = self.announce(given["group_name"], members, _backend_name(given["backend"]), default)
        name, claimed_rank = ("init_process_group", given["group_rank"]) if default else ("new_group", None)
        call = ev.Call(recorder.new_id(), recorder.here(), group.id, name, peer=claimed_rank)
        recorder.write(call)
        # Two groups under one name would read each other's addresses. Groups of one read none.
        meets = recorder.rank in members and len(members) > 1
        op = self._pending.begin(call, 1, [(digest((self.prefix, group.name)), digest(members))] if meets else [])
        names = "gloo" if self.simulated else group.backend
        backends = (probe for probe in self.context.probes if isinstance(probe, Backend) and probe.name in names)
        self._pending.block([op], "blocked" if meets and any(it.connects_on_creation() for it in backends) else "soft")
        return group, op


def backends_of(handle: Any) -> dict[Any, Any]:
    """Return torch's backend objects in a ProcessGroup, by device."""
    backends = {device: handle._get_backend(device) for device in handle._device_types}
    return {device: getattr(backend, "wrapped_pg", backend) for device, backend in backends.items()}


def _backend_name(backend: Any) -> str:
    names = c10d.BackendConfig(backend).get_device_backend_map().values()
    return "+".join(sorted({str(name) for name in names}))
