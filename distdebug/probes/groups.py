"""Records the creation of process groups, and knows which ranks are in each."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from inspect import signature
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.board import digest
from distdebug.probes.flights import Flights
from distdebug.probes.patches import Patches
from distdebug.probes.recorder import Recorder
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
    stand_in: Any = None
    """After a recovery, the new ProcessGroup that carries the handle's ops."""
    counts: Counter[str] = field(default_factory=Counter)
    """The ops issued so far, by channel."""
    any_source_tags: set[int] = field(default_factory=set)

    @cached_property
    def on_host(self) -> bool:
        """All its ops run on gloo, whatever it was asked for and wherever the tensors are."""
        return all(isinstance(backend, dist.ProcessGroupGloo) for backend in backends_of(self.handle).values())

    @property
    def carrier(self) -> Any:
        return self.handle if self.stand_in is None else self.stand_in

    @property
    def destroyed(self) -> bool:
        return self.handle not in c10d._world.pg_map


class Groups:
    def __init__(self, recorder: Recorder, flights: Flights, nproc: int, epoch: int, *, observing: bool) -> None:
        self._observing = observing
        self._recorder = recorder
        self._flights = flights
        self._nproc = nproc
        self._watching = True
        self._patient = False
        self.simulated = False
        self.live: dict[int, LiveGroup] = {}
        """By the id of the handle."""
        self.epoch = epoch
        """Rises with each recovery and restart."""
        self.generation = 0
        """Rises with each `init_process_group`."""

    @property
    def prefix(self) -> str:
        return f"{self.epoch}.{self.generation}"

    def install(self, patches: Patches) -> None:
        # Every way to make a group, DeviceMesh included, ends in this helper.
        patches.wrap(c10d, "_new_process_group_helper", self._create)
        if self._observing:
            for name in ("_unregister_process_group", "_unregister_all_process_groups"):
                patches.wrap(c10d, name, self._let_go)
            self._adopt()

    def _let_go(self, original: Callable[..., Any], *args: Any) -> Any:
        """A destroyed group closes its sockets, as it would without distdebug."""
        self._flights.sweep(devices=False)
        self.live = {key: live for key, live in self.live.items() if not live.destroyed}
        return original(*args)

    def _adopt(self) -> None:
        """The groups that were made before recording began."""
        self.generation = int(dist.is_initialized())
        for handle, (backend, _) in c10d._world.pg_map.items():
            members = tuple(dist.get_process_group_ranks(handle))
            group = self.announce(handle.group_name, members, _backend_name(backend), handle is dist.group.WORLD)
            self.live[id(handle)] = LiveGroup(group, handle, _FOR_EVER)

    def wait_for_ever(self, patient: bool) -> None:
        """While ranks may pause, a peer's timeout would break the group."""
        if patient != self._patient and not self._observing:
            self._patient = patient
            for group in self.live.values():
                self.apply_timeout(group)

    def apply_timeout(self, group: LiveGroup) -> None:
        for backend in backends_of(group.carrier).values():
            backend._set_default_timeout(_FOR_EVER if self._patient else group.timeout)

    def announce(self, name: str, members: tuple[int, ...], backend: str, default: bool) -> ev.Group:
        group = ev.Group(f"{self.prefix}/{name}/{digest(members):x}", name, members, backend, default)
        self._recorder.write(group)
        return group

    def _create(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = signature(original).bind(*args, **kwargs)
        given = bound.arguments
        default = not given["global_ranks_in_group"]
        if not self._recorder.active:
            return original(*args, **kwargs)
        if default:
            self.generation += 1
            # The store outlives a group, and a second init would read the first one's addresses.
            if not self._observing:
                given["store"] = dist.PrefixStore(self.prefix, given["store"])
            self._watching = given["group_size"] >= self._nproc and str(given["backend"]) != "fake"
        if self._watching:
            made = self._create_watched(lambda: original(*bound.args, **bound.kwargs), given, default)
            self._watching = not default or given["group_rank"] == self._recorder.rank
        else:
            made = original(*bound.args, **bound.kwargs)
        if default and not self._watching:
            self.live.clear()
            text = "init_process_group was given its own rank or world size, so collectives are not checked."
            self._recorder.write(ev.Notice(text))
        return made

    def _create_watched(self, create: Callable[[], Any], given: dict[str, Any], default: bool) -> Any:
        recorder = self._recorder
        members = tuple(range(given["group_size"]) if default else given["global_ranks_in_group"])
        group = self.announce(given["group_name"], members, _backend_name(given["backend"]), default)
        call = ev.Call(
            recorder.new_id(),
            recorder.site(recorder.frames(sys._getframe())).id,
            group.id,
            "init_process_group" if default else "new_group",
            peer=given["group_rank"] if default else None,
        )
        recorder.write(call)
        # Two groups under one name would read each other's addresses. Groups of one read none.
        meets = recorder.rank in members and len(members) > 1
        claims = [(digest((self.prefix, group.name)), digest(members))] if meets else []
        flight = self._flights.begin(call, 1, claims)
        # NCCL connects on first use, and so does gloo when asked to.
        lazy = ("gloo" not in group.backend and not self.simulated) or os.environ.get("TORCH_GLOO_LAZY_INIT") == "1"
        began, timeout = time.time(), given["timeout"]
        if (self._patient or recorder.saw_breakpoint) and not self._observing:
            given["timeout"] = _FOR_EVER
            given["store"].set_timeout(_FOR_EVER)
        with self._flights.blocked([flight], "blocked" if meets and not lazy else "soft"):
            handle, store = create()
        self._flights.complete(flight, began)
        self.live = {key: live for key, live in self.live.items() if not live.destroyed}
        if isinstance(handle, dist.ProcessGroup) and id(handle) not in self.live:
            self.live[id(handle)] = LiveGroup(group, handle, timeout)
        return handle, store


def backends_of(handle: Any) -> dict[Any, Any]:
    backends = {device: handle._get_backend(device) for device in handle._device_types}
    return {device: getattr(backend, "wrapped_pg", backend) for device, backend in backends.items()}


def _backend_name(backend: Any) -> str:
    names = c10d.BackendConfig(backend).get_device_backend_map().values()
    return "+".join(sorted({str(name) for name in names}))
