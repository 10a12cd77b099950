"""Records the creation of process groups, and knows which ranks are in each."""

import sys
import time
from datetime import timedelta
from inspect import signature
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.c10d.backend import Backend, LiveGroup, backends_in
from distdebug.probes.c10d.pending import PendingOp, PendingOps
from distdebug.probes.c10d.shared_signatures import digest
from distdebug.probes.c10d.unwatched import Unwatched
from distdebug.recording import events as ev
from distdebug.recording import signatures

_FOR_EVER = timedelta(days=20)  # longer would overflow a 32-bit count of milliseconds
device_types = dist.ProcessGroup._device_types.fget
"""Lists the devices for which a group really has a backend. The simulator changes the property to hide some."""


class Groups(Probe):
    name = "groups"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pending = context.get(PendingOps)
        self._launched = context.settings.launched
        self._watching = True
        self._suspended = False
        self.simulated = False
        self.store_is_new = False
        """Whether the first group keeps its store's own keys, since ranks that distdebug does not see may use them."""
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
        self._helper_signature = signature(c10d._new_process_group_helper)  # before DeepSpeed wraps the function
        # Every way to make a group, DeviceMesh included, ends in one of these two.
        self.observe(c10d, "_new_process_group_helper", self._create)
        self.observe(dist.ProcessGroup, "split_group", self._split)
        if self._launched:
            owner = (dist.ProcessGroup, "set_timeout") if hasattr(dist.ProcessGroup, "set_timeout") else None
            self.observe(*owner or (c10d, "_set_pg_timeout"), self._set_timeout)
            return
        for name in ("_unregister_process_group", "_unregister_all_process_groups"):
            self.observe(c10d, name, self._unregister)
        self.generation = int(dist.is_initialized())
        for handle in c10d._world.pg_map:  # made before recording began
            self.adopt(handle)

    def find(self, handle: Any) -> LiveGroup | None:
        """Return the group of a handle, or of a replacement."""
        return self.live.get(id(handle)) or next((it for it in self.live.values() if it.replacement is handle), None)

    def adopt(self, handle: Any) -> LiveGroup | None:
        """Begin to watch a group whose creation was not seen, if torch knows its members."""
        if not self._watching:  # the report says so already
            return None
        if handle not in c10d._world.pg_map:
            self.context.get(Unwatched).tell(handle, "in a group that torch.distributed does not list")
            return None
        members, backend = tuple(dist.get_process_group_ranks(handle)), _backend_name(c10d._world.pg_map[handle][0])
        event = self.announce(handle.group_name, members, backend, handle is dist.group.WORLD)
        return self._add(event, handle, c10d.default_pg_timeout)

    def _split(
        self, handle: Any, ranks: list[int], timeout: timedelta | None = None, *_a: Any, **_k: Any
    ) -> Observation:
        child, _ = yield None
        if child is not None and (parent := self.find(handle)):
            members = tuple(parent.event.members[rank] for rank in ranks)
            self._add(
                self.announce(child.group_name, members, parent.event.backend, False), child, timeout or parent.timeout
            )

    def _set_timeout(self, *args: Any, **kwargs: Any) -> Observation:
        given = [*args, *kwargs.values()]
        _, error = yield None
        handle = next((each for each in given if isinstance(each, dist.ProcessGroup)), dist.group.WORLD)
        if error is None and (group := self.find(handle)):
            group.timeout = next(each for each in given if isinstance(each, timedelta))
            self.apply_timeout(group)

    def begin(self, group: LiveGroup, name: str) -> PendingOp:
        """Record the start of a call that all of a group's members make, but that is no operator."""
        call = ev.Call(self.recorder.new_id(), self.recorder.here(), group.event.id, name)
        self.recorder.write(call)
        channel, error = signatures.channel(call, self.recorder.rank), sys.exc_info()[1]
        group.counts[channel] += 1
        handling = self.recorder.error(error, callers=True) if error else None
        return self._pending.begin(call, channel, group.counts[channel], [], "", handling)[0]

    def announce_connection(self, group: LiveGroup) -> None:
        self._pending.complete(self.begin(group, "connect"))

    def on_exit(self) -> None:
        self.live.clear()
        self._pending.clear()

    def _unregister(self, *_: Any) -> Observation:
        """Let a destroyed group close its sockets, as it would without distdebug."""
        self._pending.poll()
        self._forget_destroyed()
        yield None

    def _forget_destroyed(self) -> None:
        self.live = {key: group for key, group in self.live.items() if not group.destroyed}

    def _add(self, event: ev.Group, handle: Any, timeout: timedelta) -> LiveGroup:
        kinds = {kind.class_name: kind for kind in Backend.__subclasses__()}
        found = {device.type: kinds.get(type(it).__name__, Backend) for device, it in backends_of(handle).items()}
        backends = {device: self.context.get(kind) for device, kind in {**found, "": Backend}.items()}
        group = self.live[id(handle)] = LiveGroup(event, handle, timeout, backends)
        if self._launched and any(backend.has_watchdog for backend in backends.values()):
            self.apply_timeout(group)
        return group

    def suspend_timeouts(self, suspended: bool) -> None:
        """While ranks may pause, a peer's timeout would break the group."""
        if suspended != self._suspended and self._launched:
            self._suspended = suspended
            for group in self.live.values():
                self.apply_timeout(group)

    def apply_timeout(self, group: LiveGroup) -> None:
        """A watchdog would kill a rank that the user is inspecting, so the launcher keeps its time instead."""
        for device, backend in backends_of(group.current).items():
            has_watchdog = group.backend_for(device.type).has_watchdog
            if hasattr(backend, "_set_default_timeout"):
                backend._set_default_timeout(_FOR_EVER if self._suspended or has_watchdog else group.timeout)
            if has_watchdog and group.event.timeout != group.timeout.total_seconds():
                group.event.timeout, group.event.t = group.timeout.total_seconds(), time.time()
                self.recorder.write(group.event)

    def announce(self, name: str, members: tuple[int, ...], backend: str, default: bool) -> ev.Group:
        group = ev.Group(f"{self.prefix}/{name}/{digest(members):x}", name, members, backend, default)
        self.recorder.write(group)
        return group

    def _create(self, *args: Any, **kwargs: Any) -> Observation:
        bound = self._helper_signature.bind(*args, **kwargs)
        given = bound.arguments
        default, timeout, began = not given["global_ranks_in_group"], given["timeout"], time.time()
        if default:
            self.generation += 1
            self._watching = given["group_size"] >= self.context.settings.nproc and str(given["backend"]) != "fake"
            # The store outlives a group, and a second init would read the first one's addresses.
            if self._launched and not (self.store_is_new and self.generation == 1):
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
            text = "Collectives are not checked, because init_process_group was given its own rank or world size."
            self.recorder.write(ev.Notice(text))

    def _begin_creation(self, given: dict[str, Any], default: bool) -> tuple[ev.Group, PendingOp]:
        recorder = self.recorder
        if recorder.interrupted.is_set():
            raise KeyboardInterrupt
        members = tuple(range(given["group_size"]) if default else given["global_ranks_in_group"])
        group = self.announce(given["group_name"], members, _backend_name(given["backend"]), default)
        name, claimed_rank = ("init_process_group", given["group_rank"]) if default else ("new_group", None)
        call = ev.Call(recorder.new_id(), recorder.here(), group.id, name, peer=claimed_rank)
        recorder.write(call)
        # Two groups under one name would read each other's addresses. Groups of one read none.
        meets = recorder.rank in members and len(members) > 1
        terms = [(digest((self.prefix, group.name)), digest(members))] if meets else []
        op, conflict = self._pending.begin(call, signatures.channel(call, recorder.rank), 1, terms)
        if conflict:
            self._pending.hold(op)
        names = "gloo" if self.simulated else group.backend
        backends = [backend for backend in backends_in(self.context) if backend.name in names]
        self._pending.block(
            [op], "blocked" if meets and any(it.connects_on_creation(given) for it in backends) else "soft"
        )
        for backend in backends if default else ():
            backend.before_creation(given)
        return group, op


def backends_of(handle: Any) -> dict[Any, Any]:
    """Return torch's backend objects in a ProcessGroup, by device."""
    backends = {device: handle._get_backend(device) for device in device_types(handle)}
    return {device: getattr(backend, "wrapped_pg", backend) for device, backend in backends.items()}


def _backend_name(backend: Any) -> str:
    names = c10d.BackendConfig(backend).get_device_backend_map().values()
    return "+".join(sorted({str(name) for name in names}))
