"""How a job is laid out: which ranks are replicas, which share a sample, and which share a GPU.

Rules ask here, and never work it out for themselves. DDP's and FSDP's groups and the ranks' nodes are recorded facts.
What a hand-made group is for has to be guessed from its ops, and every method that does so begins with `guess_`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import islice

from distdebug.recording import events as ev
from distdebug.recording.events import Issuer, Role
from distdebug.recording.model import Recording
from distdebug.recording.ops import Op
from distdebug.recording.signatures import CREATIONS

_MOST_OPS = 5_000
"""Only the first 5,000 ops are read, because this runs on every refresh."""

_LARGEST_METRIC = {"all_reduce": 16, "all_gather": 4, "gather": 4, "reduce": 4, "broadcast": 4}
"""Up to so many elements, these ops are taken to carry a loss, a count or a flag."""

Groups = set[tuple[int, ...]]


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

    def data_parallel_groups(self, rank: int) -> Groups:
        """Return the groups in which DDP or FSDP reduces this rank's gradients."""
        return {op.group.members for op in self._early_ops(rank) if op.call.role is Role.GRADIENTS}

    def replicas(self, rank: int) -> set[int]:
        """Return the ranks with which DDP or FSDP averages this rank's gradients."""
        return self._connected(rank, self.data_parallel_groups)

    def replicas_by_hand(self, rank: int) -> set[int]:
        """Return the ranks with which the program itself all-reduces this rank's gradients."""
        optimizers = (each for history in self._checks.optimizers.values() for each in history.parameters.items())
        groups = {(n, it.group) for n, optimizer in optimizers for it in optimizer.replicas if it.sync == "by hand"}
        return {other for other, group in groups if (rank, group) in groups}

    def guess_model_parallel_groups(self, rank: int) -> Groups:
        """Return the groups that exchange activations, as under tensor, sequence, expert or pipeline parallelism."""
        return {op.group.members for op, step in self._exchanges(rank) if step.kind == "forward" and step.grad}

    def guess_sample_peers(self, rank: int) -> set[int]:
        """Return the ranks that hold parts of the same model as this one, and so are meant to share its batches."""
        return self._connected(rank, self.guess_model_parallel_groups)

    def guess_exchanges_by_hand(self, rank: int) -> bool:
        """Whether the program's own ops carry more than metrics."""
        return any(self._exchanges(rank))

    def guess_averages_weights(self, rank: int, sizes: list[int], since: float) -> bool:
        """Whether the rank exchanges tensors the size of its parameters between steps, as local SGD does."""
        exchanges = (op for op, step in self._exchanges(rank) if op.start > since and step.kind != "backward")
        return any(op.call.sizes[:1] in ((max(sizes),), (sum(sizes),)) for op in exchanges)

    def guess_sends_state_dicts(self, rank: int, sizes: list[int], since: float) -> bool:
        """Whether the rank exchanges pickles large enough to hold its parameters, as federated averaging does."""
        calls = (op.call for op in self._early_ops(rank) if op.start > since and op.call.role is Role.OBJECTS)
        return any(call.dtype == "uint8" and max(call.sizes, default=0) >= 2 * sum(sizes) for call in calls)

    def _early_ops(self, rank: int) -> Iterator[Op]:
        return islice(self._ranks[rank].run.ops, _MOST_OPS)

    def _exchanges(self, rank: int) -> Iterator[tuple[Op, ev.Step]]:
        """Yield the ops that carry more than metrics and are not DDP's or FSDP's, each with the step before it."""
        steps = self._ranks[rank].run.steps
        for op in self._early_ops(rank):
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
