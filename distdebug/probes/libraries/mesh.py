"""Records each DeviceMesh, and names its process groups after their dimensions."""

import time
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from msgspec.structs import replace
from torch.distributed.device_mesh import DeviceMesh

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.c10d.backend import LiveGroup
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.sharding import groups_of
from distdebug.probes.tensors import unobserved
from distdebug.recording import events as ev
from distdebug.text.words import printable, shorten


class Meshes(Probe):
    name = "meshes"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._groups = context.get(Groups)
        self._names: WeakKeyDictionary[LiveGroup, str] = WeakKeyDictionary()
        self._recorded: set[object] = set()
        self._dimensions: list[WeakSet[LiveGroup]] = []

    def install(self) -> None:
        # A mesh is read once it is made, so it does not matter whether new_group or split_group made its groups.
        for name in ("__init__", "from_group", "_unflatten"):
            if hasattr(DeviceMesh, name):
                self.observe(DeviceMesh, name, self._make)

    @property
    def has_meshes(self) -> bool:
        return bool(self._recorded)

    def beside(self, handle: Any) -> list[ev.Group]:
        """Return the groups along the other dimensions of the latest mesh that has this group as one of several."""
        own = self._groups.find(handle)
        mesh = next((groups for groups in reversed(self._dimensions) if own in groups and len(groups) > 1), ())
        return [group.event for group in mesh if group is not own and len(group.event.members) > 1]

    def _make(self, /, *args: Any, **_kwargs: Any) -> Observation:
        result, error = yield None
        if error is None:
            self.record(args[0] if result is None else result)

    def record(self, mesh: Any) -> None:
        """Record a mesh, unless that has been done. A slice of a mesh gets its groups only after it is made."""
        groups = list(filter(None, map(self._groups.find, groups_of(mesh))))
        key = (mesh.mesh_dim_names, *(group.event.id for group in groups))
        if len(groups) != mesh.ndim or key in self._recorded:
            return
        self._recorded.add(key)
        self._dimensions.append(WeakSet(groups))
        given = [printable(shorten(str(name), 40)) for name in mesh.mesh_dim_names or ()]
        names = given or [f"dim_{index}" for index in range(mesh.ndim)]
        for group, name in zip(groups, names, strict=True):
            # The default group serves every mesh that has all the ranks along one dimension.
            if given or not (group.event.default or group in self._names):
                self._name(group, name)
        with unobserved():
            ranks = tuple(mesh.mesh.flatten().tolist())
        ids = tuple(group.event.id for group in groups)
        self.recorder.write(ev.Mesh(tuple(names), tuple(mesh.shape), ranks, ids, named=bool(given)))

    def _name(self, group: LiveGroup, name: str) -> None:
        self._names[group] = name
        if group.event.dimension != name:
            group.event = replace(group.event, dimension=name, t=time.time())
            self.recorder.write(group.event)

    def on_recovery(self) -> list[str]:
        for group, name in list(self._names.items()):
            self._name(group, name)
        return []
