"""Records which slice of each parameter and DTensor a rank holds."""

import sys
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

from distdebug.probes import inventory
from distdebug.probes.base import Context, Forward, Probe
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.libraries.dtensor import DTensors
from distdebug.probes.libraries.fsdp import FsdpProbe
from distdebug.probes.libraries.mesh import Meshes
from distdebug.probes.sharding import Axis, axes_in, axes_of, groups_of, root_of, spec_of
from distdebug.probes.tensors import dtype_name, unobserved
from distdebug.probes.training.inputs import CHECKED_FORWARDS
from distdebug.probes.wrappers import plain_path, unwrapped, wrapper_of
from distdebug.recording import events as ev

_MOST_VARIABLES = 64


class MeshShards(Probe):
    name = "shards"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._groups = context.get(Groups)
        self._meshes = context.get(Meshes)
        self._recorded: dict[str, tuple[ev.Piece, ...]] = {}
        self._dtensors = context.get(DTensors)
        self._is_watching = False
        self.on_run_start(0)

    def on_run_start(self, run: int) -> None:
        self._is_split: dict[str, bool] = {}
        """For each model that this run has called, whether DTensor splits it."""
        self._forwards: Counter[str] = Counter()

    def on_forward(self, forward: Forward) -> None:
        name = forward.step.name
        if name not in self._is_split:
            pieces = self._recorded[name] = tuple(self._pieces(forward.module))
            self.recorder.write(ev.Sharding(name, pieces, called=True))
            self._is_split[name] = any(it.by == "DTensor" for piece in pieces for it in piece.placements)
        if self._is_watching:
            self._dtensors.patches.close()
        self._is_watching = self._is_split[name] and self._forwards[name] < CHECKED_FORWARDS
        if self._is_watching and self._dtensors in self.context.probes:
            self._forwards[name] += 1
            self._dtensors.watch(forward, self._forwards[name])

    def on_run_end(self) -> None:
        """Record what a cell has sharded and not yet called, and the DTensors that it keeps in variables."""
        if not self._meshes.has_meshes:
            return
        variables = [(name, value) for name, value in vars(sys.modules["__main__"]).copy().items() if name[:1] != "_"]
        models = inventory.largest(each for each in variables if issubclass(type(each[1]), torch.nn.Module))
        found = {name: tuple(self._pieces(model)) for name, model in models[-_MOST_VARIABLES:]}
        tensors = [each for each in variables if issubclass(type(each[1]), torch.Tensor) and spec_of(each[1])]
        found |= {name: (self._piece("", it, axes_of(it)),) for name, it in tensors[-_MOST_VARIABLES:]}
        for name, pieces in found.items():
            was_called = name in self._is_split  # and may have been left gathered
            if not was_called and any(it.placements for it in pieces) and self._recorded.get(name) != pieces:
                self._recorded[name] = pieces
                self.recorder.write(ev.Sharding(name, pieces))

    def _pieces(self, model: Any) -> Iterator[ev.Piece]:
        axes, root = axes_in(model), unwrapped(model)
        libraries = [probe for probe in self.context.probes if isinstance(probe, FsdpProbe)]
        flattened: set[int] = set()
        for path, module in root.named_modules():
            held = [each for part in wrapper_of(module).managed(module) if part.is_flat for each in part.parameters]
            flattened.update(map(id, held))
            for library, handle in ((each, handle) for each in libraries if held for handle in each.handles(module)):
                for shard in library.shards_of(handle):
                    name, dtype = plain_path(f"{path}.{shard.name}"), dtype_name(shard.local.dtype)
                    placements = self._placements(axes[id(held[0])])
                    yield ev.Piece(name, dtype, shard.full_shape, placements, size=(shard.local.numel(),))
        for path, tensor in root.named_parameters():
            if id(tensor) not in flattened and not torch.nn.parameter.is_lazy(tensor):
                yield self._piece(plain_path(path), tensor, axes[id(tensor)])
        yield from (self._piece(plain_path(path), it, axes_of(it)) for path, it in root.named_buffers() if spec_of(it))

    def _piece(self, path: str, tensor: Any, axes: list[Axis]) -> ev.Piece:
        dtype, placements = dtype_name(tensor.dtype), self._placements(axes)
        if (spec := spec_of(tensor)) is None or not groups_of(spec.mesh):
            return ev.Piece(path, dtype, tuple(tensor.shape), placements)
        self._meshes.record(root_of(spec.mesh))  # it may have been made before recording began
        size, start = _local_slice(tuple(spec.shape), spec.mesh, spec.placements)
        return ev.Piece(path, dtype, tuple(spec.shape), placements, start, size)

    def _placements(self, axes: list[Axis]) -> tuple[ev.Placement, ...]:
        groups = ((self._groups.find(axis.group), axis) for axis in axes)
        return tuple(ev.Placement(group.event.id, *axis[1:]) for group, axis in groups if group)


@lru_cache(1024)
def _local_slice(shape: ev.Shape, mesh: Any, placements: Any) -> tuple[ev.Shape, ev.Shape]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    with unobserved():
        size, start = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(map(int, size)), tuple(map(int, start))
