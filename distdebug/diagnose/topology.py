"""How a job is laid out: which ranks are replicas, which share a sample, and which share a GPU.

Rules ask here, and never work it out for themselves. Meshes, the parameters' placements, the libraries' groups and the
ranks' nodes are recorded facts. What the program's own collectives are for has to be guessed from their tensors, and
every method that does so begins with `guess_`. The name of a mesh's dimension is shown, and decides nothing.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from itertools import islice, takewhile

from distdebug.recording import events as ev
from distdebug.recording.events import Issuer, Role
from distdebug.recording.model import Recording
from distdebug.recording.ops import Op
from distdebug.recording.signatures import CREATIONS, TRANSFERS

_MOST_OPS = 5_000
"""Only the first 5,000 ops are read, because this runs on every refresh."""

_LARGEST_METRIC = {"all_reduce": 16, "all_gather": 4, "gather": 4, "reduce": 4, "broadcast": 4}
"""Up to so many elements, these ops are taken to carry a loss, a count or a flag."""

Groups = set[tuple[int, ...]]


def is_compiled(stack: ev.Stack) -> bool:
    """Whether an op came from a graph of torch.compile's, in which DTensor's ops look like the program's own."""
    return any("_functorch/_aot_autograd/" in frame.file for frame in stack)


def _is_trained(step: ev.Step) -> bool:
    return step.kind == "forward" and step.grad


def _is_fed_activations(forwards: dict[int, ev.InputChecksum]) -> bool:
    return any(each.origin == "activation" for each in forwards.values())


def _has_rows_of(shape: ev.Shape, batch: ev.Shape) -> bool:
    return len(shape) > 1 and bool(batch) and shape[0] in (batch[0], math.prod(batch[:2]))


class Topology:
    def __init__(self, recording: Recording) -> None:
        self._ranks = recording.ranks
        self._checks = recording.checks

    def node(self, rank: int) -> str:
        started = self._ranks[rank].started
        return started.node if started else ""

    def ranks_on_node(self, rank: int) -> list[int]:
        """Return the ranks that are on the same machine as this one, itself included."""
        return [other.number for other in self._ranks if self.node(other.number) == self.node(rank)]

    def local_rank(self, rank: int) -> int:
        started = self._ranks[rank].started
        return (
            started.local_rank if started and started.local_rank is not None else self.ranks_on_node(rank).index(rank)
        )

    def gpu_owner(self, rank: int, device: str) -> int | None:
        """Return the rank whose own GPU is the one that `rank` knows as `device`."""
        neighbours = (self._ranks[number] for number in self.ranks_on_node(rank))
        return next((other.number for other in neighbours if other.gpus and other.gpus.expected == device), None)

    def group(self, rank: int, id: str) -> ev.Group | None:
        return self._ranks[rank].groups.get(id)

    def meshes(self, rank: int) -> list[ev.Mesh]:
        """Return the meshes that a rank is in: the largest first, then those with most dimensions, then the latest."""
        distinct = {(it.dimensions, it.shape, it.ranks): it for it in self._ranks[rank].meshes}
        return sorted(distinct.values(), key=lambda it: (len(it.ranks), len(it.shape), it.named, it.t), reverse=True)

    def placed_along(self, rank: int, *by: ev.Placer) -> list[ev.Group]:
        """Return the groups of several ranks along which these libraries place a model that this run called."""
        shardings = self._ranks[rank].run.shardings.values()
        distinct = dict.fromkeys(piece.placements for sharding in shardings for piece in sharding.pieces)
        ids = dict.fromkeys(it.group for placements in distinct for it in placements if it.by in by)
        return [group for id in ids if len((group := self._ranks[rank].groups[id]).members) > 1]

    def stages(self, rank: int) -> tuple[int, ...]:
        """Return the pipeline stages that a rank runs. If it has yet to take a step, its neighbours know."""
        if own := self._ranks[rank].run.last(ev.PipelineStep):
            return own.stages
        steps = (step for other in self._ranks if (step := other.run.last(ev.PipelineStep)) and rank in step.ranks)
        return next((tuple(n for n, at in enumerate(step.ranks) if at == rank) for step in steps), ())

    def data_parallel_groups(self, rank: int) -> Groups:
        """Return the groups in which DDP or FSDP reduces this rank's gradients."""
        reductions = {op.group.members for op in self._early_ops(rank) if op.call.role is Role.GRADIENTS}
        return reductions | {group.members for group in self.placed_along(rank, "DDP", "FSDP")}

    def model_parallel_groups(self, rank: int) -> Groups:
        """Return the groups along which DTensor or torch's pipelining splits this rank's model."""
        # Context parallelism and compiled code show only in their ops.
        exchanges = (op for op, step in self._exchanges(rank) if op.call.issuer is Issuer.DTENSOR and _is_trained(step))
        stages = (op for op in self._early_ops(rank) if op.call.issuer is Issuer.PIPELINE and op.call.op in TRANSFERS)
        groups = {group.members for group in (*self.placed_along(rank, "DTensor"), *(op.group for op in exchanges))}
        return groups | {tuple(sorted((rank, op.call.peer))) for op in stages if op.call.peer is not None}

    def data_dimensions(self, rank: int) -> list[ev.Group]:
        """Return the groups along which the ranks are meant to have different data."""
        optimizers = filter(None, (history.parameters.get(rank) for history in self._checks.optimizers.values()))
        by_hand = dict.fromkeys(it.group for each in optimizers for it in each.replicas if it.sync == "by hand")
        groups = [*self.placed_along(rank, "DDP", "FSDP"), *filter(None, (self.group(rank, id) for id in by_hand))]
        split = self.model_parallel_groups(rank) | self.guess_model_parallel_groups(rank)
        return list({it.members: it for it in groups if len(it.members) > 1 and it.members not in split}.values())

    def replicas(self, rank: int) -> set[int]:
        """Return the ranks with which DDP or FSDP averages this rank's gradients."""
        return self._connected(rank, self.data_parallel_groups)

    def replicas_by_hand(self, rank: int) -> set[int]:
        """Return the ranks with which the program itself all-reduces this rank's gradients."""
        optimizers = (each for history in self._checks.optimizers.values() for each in history.parameters.items())
        groups = {(n, it.group) for n, optimizer in optimizers for it in optimizer.replicas if it.sync == "by hand"}
        return {other for other, group in groups if (rank, group) in groups}

    def guess_model_parallel_groups(self, rank: int) -> Groups:
        """Return the groups in which the program itself exchanges activations, as a hand-split model does."""
        return {op.group.members for op, step in self._exchanges(rank) if op.call.is_direct and _is_trained(step)}

    def guess_is_split_by_hand(self, rank: int, group: ev.Group) -> bool:
        """Whether the program itself exchanges activations in a group, and so may have split any layer along it."""
        ops = (op for op, step in self._exchanges(rank) if op.call.is_direct and _is_trained(step))
        return any(op.group.members == group.members and not is_compiled(op.stack) for op in ops)

    def guess_sample_peers(self, rank: int) -> set[int]:
        """Return the ranks that hold parts of the same model as this one, and so are meant to share its batches."""
        return self._connected(rank, lambda it: self.model_parallel_groups(it) | self.guess_model_parallel_groups(it))

    def guess_partial_sum(self, rank: int, inputs: ev.InputChecksum) -> Op | None:
        """Return the program's own all_reduce that adds up a forward's partial results, as a row-parallel layer's does.

        Adding makes sense only if the group's ranks have one batch. So it must be the first exchange of its group in
        the forward, have a row for each sample, and be among ranks that are not replicas.
        """
        forwards, earlier = self._checks.inputs, set[str]()
        later = {model for model, ranks in forwards.items() if _is_fed_activations(ranks.get(rank, {}))}
        ends = (step.t for step in self._ranks[rank].run.steps if step.kind == "backward" and step.t > inputs.t)
        for op, step in self._exchanges(rank, until=next(ends, inputs.t)):
            if op.start < inputs.t or not (op.call.is_direct and _is_trained(step)):
                continue
            has_rows = any(_has_rows_of(shape, inputs.shapes[0]) for shape in op.call.shapes if inputs.shapes)
            is_sum = (op.call.op, op.call.reduce) == ("all_reduce", "SUM") and op.group.id not in earlier
            if is_sum and has_rows and step.name in (inputs.model, *later):
                replicas = self.replicas(rank) | self.replicas_by_hand(rank)
                is_apart = replicas.isdisjoint(set(op.group.members) - {rank})
                return op if is_apart and not self._is_first_layer(op, step, inputs) else None
            earlier.add(op.group.id)
        return None

    def _is_first_layer(self, op: Op, step: ev.Step, inputs: ev.InputChecksum) -> bool:
        """Whether a sum follows a model's first matrix, in which case each rank has other features of the batch."""
        sharding = self._ranks[op.rank].run.shardings.get(inputs.model)
        module = op.call.module.removeprefix(inputs.model).lstrip(".")
        matrices = [piece for piece in sharding.pieces if len(piece.shape) > 1] if sharding else []
        own = [it for it in matrices if not module or it.path.startswith(f"{module}.")]
        takes_features = bool(own) and inputs.shapes[0][-1] in own[0].shape
        return step.name == inputs.model and own == matrices[:1] and takes_features

    def guess_exchanges_by_hand(self, rank: int, among: Collection[int] = ()) -> bool:
        """Whether ops carry more than metrics, to any rank or to one of those that are given."""
        others = set(among) - {rank}
        return any(not among or not others.isdisjoint(op.group.members) for op, _ in self._exchanges(rank))

    def guess_averages_weights(self, rank: int, sizes: list[int], since: float) -> bool:
        """Whether the rank exchanges tensors the size of its parameters between steps, as local SGD does."""
        exchanges = (op for op, step in self._exchanges(rank) if op.start > since and step.kind != "backward")
        return any(op.call.is_direct and op.call.sizes[:1] in ((max(sizes),), (sum(sizes),)) for op in exchanges)

    def guess_sends_state_dicts(self, rank: int, sizes: list[int], since: float) -> bool:
        """Whether the rank exchanges pickles large enough to hold its parameters, as federated averaging does."""
        calls = (op.call for op in self._early_ops(rank) if op.start > since and op.call.role is Role.OBJECTS)
        return any(call.dtype == "uint8" and max(call.sizes, default=0) >= 2 * sum(sizes) for call in calls)

    def _early_ops(self, rank: int) -> Iterator[Op]:
        return islice(self._ranks[rank].run.ops, _MOST_OPS)

    def _exchanges(self, rank: int, until: float = math.inf) -> Iterator[tuple[Op, ev.Step]]:
        """Yield the ops that carry more than metrics and are not DDP's or FSDP's, each with the step before it."""
        steps = self._ranks[rank].run.steps
        for op in takewhile(lambda op: op.start < until, self._early_ops(rank)):
            call = op.call
            own = call.issuer in (Issuer.USER, Issuer.DTENSOR, Issuer.PIPELINE) and call.role is Role.NONE
            if own and call.op not in CREATIONS and "float" in call.dtype:
                index = bisect_right(steps, op.start, key=lambda step: step.t)
                if index and max(call.sizes, default=0) > _LARGEST_METRIC.get(call.op, -1):
                    yield op, steps[index - 1]

    def _connected(self, first: int, groups: Callable[[int], Groups]) -> set[int]:
        """Return the ranks that a chain of groups joins to the first, as the dimensions of a mesh do."""
        found, waiting = {first}, [first]
        while waiting and len(found) < len(self._ranks):
            new = {member for members in groups(waiting.pop()) for member in members} - found
            found |= new
            waiting += (member for member in new if member < len(self._ranks))
        return found
