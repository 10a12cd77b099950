"""Ranks that have gone different ways, and so hang. The rules of `Stage.DIVERGENCE` say why they did."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.errors import lost_peer
from distdebug.diagnose.findings import Explanation, Place, locate
from distdebug.diagnose.fsdp import first_difference
from distdebug.diagnose.stacks import fork, forwards, lines, off_shared_line
from distdebug.recording import events as ev
from distdebug.recording.events import Issuer
from distdebug.recording.issuers import purpose
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import TRANSFERS, signature
from distdebug.text.words import capital, count, group_ranks, listing, minority, ordinal, paragraphs, who

# Orders for answers that count only when nothing better explains the place where the ranks stopped.
EARLIER, WEAK, FALLBACK = 200, 300, 400

_MOST_SIDES = 8
_LONGEST_CYCLE = 8
_NO_CALL = ev.Call(0, 0, "", "")


@dataclass(eq=False)
class Side:
    """Ranks that are at the same op or, with no op, have nothing more to run."""

    ranks: list[int]
    op: Op | None
    first: Rank

    @property
    def stack(self) -> ev.Stack:
        return self.op.stack if self.op else ()

    @property
    def call(self) -> ev.Call:
        return self.op.call if self.op else _NO_CALL

    @property
    def in_wrapper(self) -> bool:
        return self.call.issuer in (Issuer.DDP, Issuer.FSDP)

    @property
    def in_model(self) -> bool:
        """Whether the op came from a model's forward or backward."""
        return (
            self.in_wrapper
            or self.call.issuer in (Issuer.SYNC_BATCH_NORM, Issuer.DTENSOR)
            or bool(forwards(self.stack))
        )

    @cached_property
    def steps(self) -> list[ev.Step]:
        """The steps before the op. Steps under `join()` are left out, since their counts may differ.

        In the middle of a long run, one step stands for many. So count them by their `times`.
        """
        steps = (step for step in self.first.run.all_steps if not step.join)
        return [step for step in steps if self.op is None or step.t <= self.op.start]

    @cached_property
    def forwards(self) -> list[ev.Step]:
        """The forwards of DDP and FSDP models if there are any, since other models issue no ops."""
        steps = [step for step in self.steps if step.kind == "forward"]
        wrapped = [step for step in steps if step.wrapper]
        return wrapped if wrapped or self.first.run.last(ev.Model) is not None else steps

    def count(self, kind: ev.StepKind) -> int:
        return sum(step.times for step in self.steps if step.kind == kind)

    @cached_property
    def forward_count(self) -> int:
        return sum(step.times for step in self.forwards)

    def stack_of(self, step: ev.Step) -> ev.Stack:
        return self.first.sites[step.site]

    def place_of(self, step: ev.Step) -> list[Place]:
        frame = describe.innermost(self.stack_of(step))
        return [(self.ranks, frame)] if frame else []


@dataclass
class Divergence:
    job: Analysis
    sides: list[Side]
    """Smallest first."""
    kind: Literal["", "mismatch", "abandoned", "cycle", "ahead"] = ""
    """How the hang was proved: the ops conflict, a rank has finished without its op, or ranks wait for each other.
    "ahead" is a cycle across groups that arose because some ranks called their model more often than the others."""
    cycle: str = ""
    elsewhere: Sequence[ev.Group] = ()
    """Other groups whose ranks have parted in the same way. Those ranks are on the `sides` too."""

    @classmethod
    def of(cls, job: Analysis, ops: Mapping[int, Op | None], key: Callable[[Op], Hashable]) -> "Divergence":
        """Put the ranks whose ops have equal keys on one side."""
        sides = [Side(ranks, op, job.ranks[ranks[0]]) for ranks, op in group_ranks(ops, lambda op: op and key(op))]
        return cls(job, sorted(sides, key=lambda side: len(side.ranks)))

    @property
    def odd(self) -> Side:
        return self.sides[0]

    @property
    def rest(self) -> Side:
        return self.sides[-1]

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for side in self.sides for rank in side.ranks)

    @property
    def culprits(self) -> list[int]:
        return minority(side.ranks for side in self.sides)

    @property
    def ops(self) -> list[Op]:
        return [side.op for side in self.sides if side.op]

    @property
    def pairs(self) -> list[tuple[Side, Side]]:
        """The two sides in both orders, for reasons that may hold either way round."""
        return [(self.odd, self.rest), (self.rest, self.odd)]

    @property
    def peers(self) -> list[tuple[Side, Side]]:
        """The `pairs`, if their counts and lines should agree. Ranks in a transfer or in two groups have roles."""
        roles = len({op.channel for op in self.ops}) > 1 or any(op.call.op in TRANSFERS for op in self.ops)
        return [] if roles and self.kind != "ahead" else self.pairs

    def peers_now_and_earlier(self) -> Iterator[tuple[Side, Side, int | None]]:
        """Yield the `peers`, and then the sides of the earlier divergence, each with the order that an answer gets."""
        yield from ((*pair, None) for pair in self.peers)
        yield from ((*pair, EARLIER) for pair in (self.earlier.pairs if self.earlier else ()))

    @cached_property
    def earlier(self) -> "Divergence | None":
        """Where these ranks first paired calls from different lines, if they did before they hung."""
        odd, rest = self.odd.first.number, self.rest.first.number
        for slot in off_shared_line(self.job):
            if any(slot is op.slot for op in self.ops):
                break
            if odd in slot and rest in slot and lines(slot[odd]) != lines(slot[rest]):
                return Divergence.of(self.job, slot, lines)
        return None

    def doing(self, side: Side) -> str:
        run = self.job.recording.run
        if side.op:
            why = purpose(side.call)
            return f"went on to {side.call.op}{why and f' ({why})'}{describe.at(side.stack)}"
        if destroying := _destroying(side.first):
            return f"went on to destroy_process_group{describe.at(destroying.stack)}"
        return "did not run this cell" if side.first.number not in run.ranks else "finished" + " the cell" * run.cell

    def explain(
        self,
        summary: str,
        why: str,
        hint: str,
        causes: Iterable[Place] = (),
        culprits: list[int] | None = None,
        order: int | None = None,
    ) -> Explanation:
        """Show where each side is, and then why. The smaller sides are blamed, unless `culprits` are named."""
        job, earlier = self.job, ""
        if self.earlier:
            earlier = (
                f"They first parted earlier, where calls from different lines were paired:\n{self.earlier._table()}"
            )
            causes = [*causes, *((s.ranks, at) for s in self.earlier.sides if (at := describe.innermost(s.stack)))]
        ranks = [job.ranks[rank] for side in self.sides for rank in side.ranks]
        units = first_difference(ranks) if any(op.call.unit for op in self.ops) else ""
        # Under another launcher, the error in the output is usually from a rank that only waited.
        lost = [rank.number for rank in ranks if lost_peer(rank.error)]
        result = (
            f"{capital(who(lost))} then failed with a closed connection or a timeout, which is only a result of this."
        )
        return Explanation(
            self.ranks if self.kind == "cycle" else culprits or self.culprits,
            summary,
            paragraphs(self._table(), self.cycle, why, units, earlier, result * bool(lost), job.victims(self.ranks)),
            hint,
            locate([(side.ranks, side.stack) for side in self.sides], causes),
            "deadlock" if self.kind == "cycle" else None,
            order,
        )

    def _table(self) -> str:
        table = describe.table([self._row(side) for side in self.sides[:_MOST_SIDES]])
        others = listing([describe.group_name(group) for group in self.elsewhere], most=3)
        return paragraphs(table, others and f"The same happens in {others}.")

    def _row(self, side: Side) -> list[str]:
        counted = ""
        if len({each.forward_count for each in self.sides}) > 1 and side.forwards:
            name = side.forwards[-1].name
            number = sum(step.times for step in side.forwards if step.name == name)
            counted = f"{f'{ordinal(number)} forward' if side.in_wrapper else count(number, 'forward')} of `{name}`"
        if side.op is None:
            return describe.row(side.ranks, (), self.doing(side), counted)
        return describe.op_row(side.ranks, side.op, self._caller(side), counted)

    def _caller(self, side: Side) -> str:
        """Tell apart sides that are on the same line: by the lines that called it, or by the framework's frames."""
        other = self.rest if side is not self.rest else self.odd
        if describe.innermost(side.stack) != describe.innermost(other.stack):
            return ""
        if own := fork(side.stack, other.stack)[0]:
            return f"called from {own[0].place}"
        apart = [frame for frame, theirs in zip(side.stack, other.stack, strict=False) if frame != theirs]
        return f"in {' > '.join(frame.function for frame in apart[:3])}" if apart else ""


def find_divergence(job: Analysis) -> list[Divergence]:
    """Return the divergence that the job hangs at, if it does. Any other would only follow from it."""
    found = _joined(_mismatches(job)) or _joined(_abandoned(job)) or _cycle(job)
    return [found] if found else []


def _joined(found: Iterator[Divergence]) -> Divergence | None:
    """Return the first divergence, with the ranks of other groups that have made the same mistake."""
    first = next(found, None)
    if first is None or len(first.ranks) == len(first.job.ranks):
        return first
    ways = {_way(side): side for side in first.sides}
    for other in found if len(ways) == len(first.sides) else ():
        same = len(other.sides) == len(ways) and set(map(_way, other.sides)) == ways.keys()
        if same and set(other.ranks).isdisjoint(first.ranks):
            for side in other.sides:
                mine = ways[_way(side)]
                mine.ranks = sorted(mine.ranks + side.ranks)
            if (group := other.ops[0].group).id not in [each.id for each in (first.ops[0].group, *first.elsewhere)]:
                first.elsewhere = [*first.elsewhere, group]
    first.sides.sort(key=lambda side: len(side.ranks))
    return first


def _way(side: Side) -> Hashable:
    call = side.call
    return side.op and (lines(side.op), call.op, call.dtype, call.shapes, call.reduce, call.unit)


def _mismatches(job: Analysis) -> Iterator[Divergence]:
    for slot in (slot for slot in job.differing_slots if slot.mismatched) if job.hung or job.over else ():
        ended = [rank for rank in job.missing(next(iter(slot.values()))) if job.recording.has_ended(job.ranks[rank])]
        # Arguments can be compared only within one kind of op. In all_to_all they differ from rank to rank anyway.
        keys: list[Callable[[Op], Hashable]] = [lambda op: op.call.op]
        if all(op.call.op == "all_to_all" for op in slot.values()):
            keys += [lambda op: op.call.dtype, lines]
        key = next((key for key in keys if len(set(map(key, slot.values()))) > 1), _arguments)
        yield replace(Divergence.of(job, {**slot, **dict.fromkeys(ended)}, key), kind="mismatch")


def _arguments(op: Op) -> Hashable:
    if op.call.op == "all_to_all":
        return op.call.op, op.call.dtype, op.call.sizes, op.call.expects
    return tuple(signature(op.call, op.rank, op.group).values())


def finished_without(job: Analysis, op: Op) -> list[int]:
    """Return the ranks that ended well, or are destroying their groups, without having issued their part of an op."""
    ranks = [job.ranks[number] for number in sorted(job.missing(op) - op.slot.keys()) if number < len(job.ranks)]
    return [rank.number for rank in ranks if _destroying(rank) or (job.recording.has_ended(rank) and not rank.error)]


def _destroying(rank: Rank) -> Op | None:
    return next((op for op in rank.waits_for if op.call.op == "destroy_process_group"), None)


def _abandoned(job: Analysis) -> Iterator[Divergence]:
    for op in sorted(job.hung.values(), key=lambda op: op.start):
        if op.call.op != "destroy_process_group" and (gone := finished_without(job, op)):
            yield replace(Divergence.of(job, {**op.slot, **dict.fromkeys(gone)}, lambda _: True), kind="abandoned")


def _cycle(job: Analysis) -> Divergence | None:
    awaited = waits.by_slot(job.hung.values(), lambda op: job.missing(op) & job.hung.keys())
    edges = {rank: awaited[op] - {rank} if rank in awaited[op] else awaited[op] for rank, op in job.hung.items()}
    reachable = waits.by_slot(job.hung.values(), lambda op: waits.reachable(edges, op.rank))
    # The smallest set of ranks that wait for nobody outside it. The others only wait for these.
    core = min((reachable[op] for rank, op in sorted(job.hung.items()) if rank in reachable[op]), key=len, default=None)
    if core is None:
        return None
    ops = {rank: job.hung[rank] for rank in core}
    if ahead := _ahead(job, ops):
        return ahead
    path = [min(core)]
    while (following := min(edges[path[-1]])) not in path:
        path.append(following)
    cycle = path[path.index(following) :]
    arrows = [f"rank {rank}" for rank in (*cycle, cycle[0])]
    if len(cycle) > _LONGEST_CYCLE:
        arrows[_LONGEST_CYCLE - 2 : -2] = ["…"]
    text = f"Each waits for the next: {' → '.join(arrows)}."
    for ranks, others in group_ranks({rank: frozenset(edges[rank]) for rank in core - set(cycle)})[:3]:
        text += f" In another cycle, {who(ranks, 'waits', 'wait')} for {who(others)}."
    sides = Divergence.of(job, ops, lambda op: (id(op.slot), lines(op)))
    return replace(sides, kind="cycle", cycle=text)


def _ahead(job: Analysis, ops: Mapping[int, Op]) -> Divergence | None:
    """On a mesh, ranks that take an extra step wait in a dimension's group, and the others in some other group."""
    found = replace(Divergence.of(job, ops, lambda op: (op.call.op, lines(op))), kind="ahead")
    # Pipeline stages do not keep in step, so their counts say nothing.
    if len(found.sides) != 2 or any(op.call.op in TRANSFERS or job.topology.stages(n) for n, op in ops.items()):
        return None
    for longer, shorter in found.pairs:
        is_sharded = longer.in_wrapper or longer.call.issuer is Issuer.DTENSOR
        if is_sharded and not shorter.in_model and longer.forward_count > shorter.forward_count:
            return found
    return None
