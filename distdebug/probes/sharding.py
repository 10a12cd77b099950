"""How a model's tensors are spread over the ranks: along which groups each is sharded, and along which it is copied."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from distdebug.probes.wrappers import wrappers_in
from distdebug.recording import events as ev


class Axis(NamedTuple):
    """A tensor's placement along one ProcessGroup. The other fields are those of `events.Placement`."""

    group: Any
    kind: ev.PlacementKind
    by: ev.Placer
    dim: int | None = None

    @property
    def members(self) -> list[int]:
        return dist.get_process_group_ranks(self.group)


def spec_of(tensor: Any) -> Any:
    """Return a DTensor's mesh and placements, or None. DDP keeps a DTensor as its local tensor, with `_st_info`."""
    return tensor._spec if hasattr(tensor, "_local_tensor") else getattr(tensor, "_st_info", None)


def root_of(mesh: Any) -> Any:
    """Return the mesh that a mesh was sliced from, or else the mesh itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return dist.device_mesh._mesh_resources.get_root_mesh(mesh)  # torch 2.9


def groups_of(mesh: Any) -> list[Any]:
    """Return this rank's group along each dimension. There are none if it is outside the mesh, or they are gone."""
    by_name = {name: group for group, name in dist.distributed_c10d._world.pg_names.items()}
    groups = [by_name.get(name) for name in getattr(mesh, "_dim_group_names", ())]
    return groups if None not in groups and mesh.get_coordinate() is not None else []


def axes_of(tensor: Any) -> list[Axis]:
    """Return the placements that a tensor has by itself, which only a DTensor does."""
    if (spec := spec_of(tensor)) is None:
        return []
    return [
        Axis(
            group,
            "replicate" if it.is_replicate() else "partial" if it.is_partial() else "shard",
            "DTensor",
            getattr(it, "dim", None),
        )
        for group, it in zip(groups_of(spec.mesh), spec.placements, strict=False)
    ]


def axes_in(model: Any) -> dict[int, list[Axis]]:
    """Return the placements of a model's parameters, by their ids."""
    managed = dict(_managed(model))
    found = {id(each): _merged(axes_of(each), managed.get(id(each), [])) for each in model.parameters()}
    found = managed | found  # a unit that is gathered shows other parameters than its optimizer holds
    planned = {it.group: set(it.members) for axes in found.values() for it in axes if it.by == "DTensor"}
    for axes in found.values() if planned else ():
        # A parameter that the plan leaves out is a copy along the plan's dimension, unless something else places it
        # among those ranks, as FSDP does with the layers around parallel experts.
        placed = {member for axis in axes for member in axis.members}
        free = (group for group, members in planned.items() if len(members) > 1 and len(members & placed) < 2)
        axes += [Axis(group, "replicate", "") for group in free]
    return found


def _managed(model: Any) -> Iterator[tuple[int, list[Axis]]]:
    for module, wrapper in wrappers_in(model):
        for parameters, sharded, replicated, _ in wrapper.managed(module):
            axes = [Axis(replicated, "replicate", wrapper.kind), Axis(sharded, "shard", wrapper.kind)]
            axes = [axis for axis in axes if axis.group in dist.distributed_c10d._world.pg_map]
            yield from ((id(each), _merged(axes_of(each), axes)) for each in parameters)


def _merged(own: list[Axis], managed: list[Axis]) -> list[Axis]:
    """FSDP2 states its own placements in the DTensor, beside those of tensor parallelism. Other wrappers do not."""
    placers, stated = {axis.group: axis.by for axis in managed}, {axis.group for axis in own}
    unstated = [axis for axis in managed if axis.group not in stated]
    return unstated + [axis._replace(by=placers.get(axis.group, axis.by)) for axis in own]
