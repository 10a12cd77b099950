"""The reference: the program in one process, which takes the job's data and weights, and compares its own results.

It is given the job's weights before each step, and the job's gradients before each update. Otherwise an optimizer such
as Adam would blow rounding errors up, and one mistake would show in everything after it.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed import device_mesh

from distdebug.probes.base import Context
from distdebug.probes.tensors import unobserved
from distdebug.rank.verify.blobs import CannotCompareError, on_cpu
from distdebug.rank.verify.feeds import ReplayedFeeds
from distdebug.rank.verify.joining import joined
from distdebug.rank.verify.replay import Replay
from distdebug.rank.verify.slots import Slot, local
from distdebug.rank.verify.tracer import Tracer
from distdebug.recording import traces
from distdebug.recording.traces import Piece, Products
from distdebug.text.words import group_ranks, who

_FUSED = (1, 2, 3)
"""How many matrices one weight may hold: a gate and a value, or a query, a key and a value."""
_CHUNK = 2**20

Version = tuple[tuple[int, ...], Any]
"""A whole tensor, and the ranks that have it or its parts."""


class Reference(Tracer):
    def __init__(self, context: Context, plan: traces.Plan, job: Path) -> None:
        super().__init__(context, plan)
        self._job = [traces.read(job, rank) for rank in traces.ranks_in(job)]
        has_loader = any(map(traces.has_loader, self._job))
        replay = Replay(self._job, plan)
        self.feeds = ReplayedFeeds(replay, has_loader, self.recorder, self.blobs, self.trace, self.turn_off)
        self._blocks: dict[str, int] = {}
        """For each parameter that the job splits by hand, how many matrices are fused in it. 0 if that is unknown."""
        self._rates: list[Any] = []

    def install(self) -> None:
        self.patches.wrap(device_mesh, "init_device_mesh", _mesh_of_one)
        self.patches.replace(torch.distributed, "init_device_mesh", device_mesh.init_device_mesh)
        super().install()

    def is_done(self) -> bool:
        return len(self.trace.steps) == min(len(rank.steps) for rank in self._job)

    @property
    def _theirs(self) -> list[traces.Step]:
        return [rank.steps[len(self.trace.steps)] for rank in self._job]

    def begin(self, slot: Slot) -> None:
        pieces = {rank: step.state[slot.name] for rank, step in enumerate(self._theirs) if slot.name in step.state}
        if not pieces:
            return
        is_parameter = isinstance(slot.tensor, torch.nn.Parameter)
        try:
            versions = self._versions(slot, pieces)
        except CannotCompareError:
            if is_parameter:
                raise
            return  # a buffer may be sized by the batch
        if is_parameter and len(versions) > 1:
            self.step.apart[slot.name] = [ranks for ranks, _ in versions]
        _fill(slot.weights(), versions[0][1])

    def before_update(self, optimizer: Any, slots: list[Slot]) -> None:
        if absent := {name for step in self._theirs for name in step.parameters} - self.step.parameters.keys():
            raise CannotCompareError(f"the job trains {_shown(min(absent))}, and one process does not")
        for slot in slots:
            _fill(slot.weights(), self._of(slot, "weights")[0][1])
            versions = self._of(slot, "gradient")
            self.step.parameters[slot.name].gradients = _products(versions, slot.gradient())
            self._take_gradient(slot, versions[0][1])
        self.step.guessed = [name for name, blocks in self._blocks.items() if not blocks]
        # The job's learning rates too, so that the update tests the optimizer alone.
        self._rates = [group.get("lr") for group in optimizer.param_groups]
        for group, settings in zip(optimizer.param_groups, self._theirs[0].settings, strict=False):
            group["lr"] = settings.get("lr", group.get("lr"))

    def _take_gradient(self, slot: Slot, gradient: Any) -> None:
        exists = any(
            it.gradient and it.gradient.blob for step in self._theirs if (it := step.parameters.get(slot.name))
        )
        if slot.gradient() is None and exists and slot.shape == tuple(slot.tensor.shape):
            slot.tensor.grad = torch.zeros_like(slot.tensor)
        if slot.gradient() is not None and not slot.gradient().is_sparse:
            _fill(slot.gradient(), gradient)

    def after_update(self, optimizer: Any, slots: list[Slot]) -> None:
        for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        for slot in slots:
            parameter, before, versions = (
                self.step.parameters[slot.name],
                self._of(slot, "weights"),
                self._of(slot, "stepped"),
            )
            parameter.updates = _products(versions, slot.weights(), minus=before[0][1])
            norm = math.sqrt(_products(before[:1], None)[0].job)
            parameter.rounding = torch.finfo(slot.tensor.dtype).eps * norm
            _fill(slot.weights(), versions[0][1])

    def _of(self, slot: Slot, what: str) -> list[Version]:
        parameters = {rank: it for rank, step in enumerate(self._theirs) if (it := step.parameters.get(slot.name))}
        if not parameters:
            raise CannotCompareError(f"one process trains {_shown(slot.name)}, and no rank of the job does")
        return self._versions(slot, {rank: getattr(it, what) for rank, it in parameters.items()})

    def _versions(self, slot: Slot, pieces: dict[int, Piece]) -> list[Version]:
        """Put a tensor together. There is one version if the job's replicas agree, and else the first and the last."""
        load, first = self.blobs.load_tensor, next(iter(pieces.values()))
        with unobserved():
            if first.start is not None:
                return self._from_flat(slot, pieces)
            if all(piece.shape == slot.shape for piece in pieces.values()):
                copies = group_ranks(pieces)
                return [(tuple(ranks), load(piece)) for ranks, piece in copies[:: max(len(copies) - 1, 1)]]
            return self._from_hand_split(slot, pieces)

    def _from_flat(self, slot: Slot, pieces: dict[int, Piece]) -> list[Version]:
        shards = group_ranks({rank: it for rank, it in pieces.items() if it.shape != (0,)}, lambda it: it.start)
        ends = {
            tuple(pieces[ranks[end]] for ranks, _ in shards): tuple(ranks[end] for ranks, _ in shards)
            for end in (-1, 0)
        }
        found = []
        for parts, ranks in reversed(ends.items()):
            flat = torch.cat([self.blobs.load_tensor(it) for it in sorted(parts, key=lambda it: it.start or 0)])
            if flat.numel() != math.prod(slot.shape):
                raise CannotCompareError(f"the ranks' shards of {_shown(slot.name)} do not add up to it")
            found.append((ranks if len(ends) > 1 else tuple(pieces), flat))
        return found

    def _from_hand_split(self, slot: Slot, pieces: dict[int, Piece]) -> list[Version]:
        ranks, parts = list(pieces), [self.blobs.load_tensor(piece) for piece in pieces.values()]
        # The ranks that split a layer are neighbours, if there are replicas too.
        each = next((n for n in range(2, len(parts) + 1) if joined(parts[:n], slot.shape) is not None), 0)
        if not each or len(parts) % each:
            shape = list(pieces[ranks[0]].shape)
            raise CannotCompareError(
                f"{_shown(slot.name)} has the shape {list(slot.shape)} in one process and {shape} on {who(ranks[:1])}"
            )
        if slot.name not in self._blocks:
            # A program that slices a whole weight gives the reference that very weight to start with.
            own = on_cpu(local(slot.weights()))
            ways = ((blocks, joined(parts[:each], slot.shape, blocks)) for blocks in _FUSED)
            self._blocks[slot.name] = next((n for n, it in ways if it is not None and torch.equal(it, own)), 0)
            self.trace.sharded.append(slot.name)
        blocks = self._blocks[slot.name] or 1
        first, last = (joined(some, slot.shape, blocks) for some in (parts[:each], parts[-each:]))
        if torch.equal(first, last):
            return [(tuple(ranks), first)]
        return [(tuple(ranks[:each]), first), (tuple(ranks[-each:]), last)]


def _mesh_of_one(original: Callable[..., Any], device_type: str, mesh_shape: Any, **options: Any) -> Any:
    """Programs often fix one dimension's size, as in `(world_size // 2, 2)`."""
    return original(device_type, (1,) * len(mesh_shape), **options)


def _fill(target: Any, value: Any) -> None:
    """In a world of one, a DTensor's local tensor is all of it."""
    tensor = local(target)
    with unobserved():
        tensor.data.copy_(value.reshape(tensor.shape))


def _products(versions: list[Version], own: Any, minus: Any = None) -> list[Products]:
    found = []
    with unobserved():
        for ranks, theirs in versions:
            pair = [theirs.reshape(-1), (torch.zeros_like(theirs) if own is None else on_cpu(local(own))).reshape(-1)]
            sums = torch.zeros(3, dtype=torch.float64)
            for start in range(0, len(pair[0]), _CHUNK):
                origin = 0 if minus is None else minus.reshape(-1)[start : start + _CHUNK].double()
                a, b = (each[start : start + _CHUNK].double() - origin for each in pair)
                sums += torch.stack([a @ a, a @ b, b @ b])
            found.append(Products(ranks, *sums.tolist()))
    return found


def _shown(name: str) -> str:
    return f"`{name.partition(':')[2]}`"


def install(context: Context, plan: traces.Plan) -> None:
    (Tracer(context, plan) if plan.job is None else Reference(context, plan, plan.job)).install()
