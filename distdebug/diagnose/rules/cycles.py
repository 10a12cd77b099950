"""Ranks wait for each other, in different groups or in send and recv."""

from collections.abc import Iterator
from dataclasses import replace

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding
from distdebug.diagnose.partings import lines
from distdebug.diagnose.reasons import control, explain
from distdebug.diagnose.split import Reason, Split
from distdebug.recording.ops import Op
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import group_ranks, who

_LONGEST_CYCLE = 8


def find(job: Analysis) -> Iterator[Finding]:
    doomed = job.doomed
    stuck = waits.by_slot(doomed.values(), lambda op: job.missing(op) & doomed.keys())
    edges = {rank: stuck[op] for rank, op in doomed.items()}
    beyond = waits.by_slot(doomed.values(), lambda op: waits.reachable(edges, op.rank))
    reach = {rank: beyond[op] for rank, op in doomed.items()}
    # The knot that waits for nobody outside itself; the rest only wait for it.
    knot = min((reach[rank] for rank in sorted(edges) if rank in reach[rank]), key=len, default=None)
    if knot is None:
        return
    ops = {rank: doomed[rank] for rank in sorted(knot)}
    cycle = _walk(edges, min(knot))
    arrows = [f"rank {rank}" for rank in (*cycle, cycle[0])]
    if len(cycle) > _LONGEST_CYCLE:
        arrows[_LONGEST_CYCLE - 2 : -2] = ["…"]
    split = Split.of(job, dict(ops), lambda op: (id(op.slot), lines(op)))
    why, hint = _advice(list(ops.values()))
    # Between the ends of a transfer, the branches only give the ranks their roles.
    guards = [] if any(op.call.op in TRANSFERS for op in ops.values()) else control.guards(split)
    fallback = Reason(
        "wait-cycle", f"{who(knot)} wait for each other.", why + control.branches_taken(guards), hint, guards
    )
    closing = f"Each waits for the next: {' → '.join(arrows)}."
    for ranks, awaited in group_ranks({rank: frozenset(edges[rank]) for rank in knot - set(cycle)})[:3]:
        closing += f" In another cycle, {who(ranks, 'waits', 'wait')} for {who(awaited)}."
    finding = explain(split, "deadlock", fallback, closing)
    yield replace(finding, ranks=sorted(knot))


def _walk(edges: dict[int, set[int]], start: int) -> list[int]:
    path = [start]
    while (following := min(edges[path[-1]])) not in path:
        path.append(following)
    return path[path.index(following) :]


def _advice(ops: list[Op]) -> tuple[str, str]:
    kinds = {op.call.op for op in ops}
    tags = sorted({op.call.tag for op in ops})
    if kinds == {"send", "recv"} and len(tags) > 1:
        return (
            f"A send pairs only with a recv of the same tag, and these use tags {', '.join(map(str, tags))}.",
            "use one tag at both ends, and receive in the order of sending.",
        )
    if kinds in ({"send"}, {"recv"}):
        first, then = ("send", "recv") if kinds == {"send"} else ("recv", "send")
        return (
            f"{first} returns only when its peer calls {then}, and every rank is in {first}.",
            f"start with dist.i{first} and wait for it after the {then}, or use dist.batch_isend_irecv.",
        )
    if kinds & {"send", "recv"}:
        return (
            "One rank is in a transfer whose other end is in a different call.",
            "check that both ranks loop as often, so that every send has its recv before the next collective.",
        )
    names = dict.fromkeys(describe.group_name(op.group) for op in ops)
    return (
        f"They are in collectives of different groups: {' and '.join(names)}.",
        "use the groups in the same order on every rank, and pass the same `group` to calls that should pair.",
    )
