"""A process group was not created on all ranks, or not in the same way."""

from collections.abc import Iterator

from distdebug.diagnose import describe, waits
from distdebug.diagnose.findings import Finding, locate, paragraphs
from distdebug.diagnose.reasons import control
from distdebug.diagnose.situation import Situation
from distdebug.diagnose.split import Split
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.words import count, ordinal, who


def find(situation: Situation) -> Iterator[Finding]:
    for op in situation.doomed.values():
        absent = [rank for rank in situation.missing(op) if not _has_group(situation, rank, op)]
        if op.call.op == "init_process_group" and (absent or waits.conflicts(op.slot)):
            yield _rendezvous(situation, op)
            return
        if (absent or (op.held and op.call.op == "new_group")) and (split := _first_difference(situation)):
            yield _creation(split)
            return


def _has_group(situation: Situation, rank: int, op: Op) -> bool:
    return rank < len(situation.ranks) and op.group.id in situation.ranks[rank].groups


def _rendezvous(situation: Situation, op: Op) -> Finding:
    nproc, present = len(situation.ranks), sorted(op.slot)
    rows = [describe.op_row(present, op)]
    stacks = [(present, op.stack)]
    if len(op.group.members) > nproc:
        culprits = present
        summary = f"init_process_group was told of {len(op.group.members)} ranks, but the job has {nproc}."
        hint = "leave out `world_size`, so that it is read from the environment."
    elif waits.conflicts(op.slot):
        culprits = [rank for rank, theirs in op.slot.items() if theirs.call.peer != rank]
        summary = f"{who(culprits)} called init_process_group with another rank's number."
        rows = [describe.op_row([rank], op.slot[rank], f"as rank {op.slot[rank].call.peer}") for rank in present]
        hint = "leave out `rank`, so that it is read from the environment."
    else:
        absent = sorted(situation.missing(op))
        culprits = absent
        summary = f"{who(absent)} never called init_process_group."
        elsewhere = situation.doomed.get(absent[0])
        rows.insert(0, describe.op_row(absent, elsewhere) if elsewhere else describe.row(absent, (), "finished"))
        hint = "call init_process_group on every rank, before any early return and outside any `if rank ...`."
    why = "It returns only when every rank has joined."
    return Finding(
        "desync",
        "rendezvous",
        "error",
        sorted(culprits),
        summary,
        paragraphs(describe.table(rows), why),
        hint,
        locate(stacks),
    )


def _counted(rank: Rank) -> list[Op]:
    """Groups made with use_local_synchronization are named by a hash, and concern only their members."""
    return [op for op in rank.creations if op.group.name.isdigit() and len(op.group.name) < 10]


def _first_difference(situation: Situation) -> Split | None:
    made = {rank.number: _counted(rank) for rank in situation.ranks}
    stopped = {n for n in made if n in situation.doomed or situation.recording.has_ended(situation.ranks[n])}
    for index in range(max(map(len, made.values()))):
        ops = {
            n: each[index] if index < len(each) else None
            for n, each in made.items()
            if index < len(each) or n in stopped
        }
        # A group of one meets nobody, and programs do make a different one on each rank.
        split = Split.of(situation, ops, lambda op: op.group.members if len(op.group.members) > 1 else ())
        if len(split.sides) > 1:
            return split
    return None


def _creation(split: Split) -> Finding:
    situation, odd, rest = split.situation, split.odd, split.rest
    rows, stacks = [], []
    for side in split.sides:
        op = side.op or situation.doomed.get(side.first.number)
        made = count(len(_counted(side.first)), "new_group call")
        remark = f"its {ordinal(int(side.op.group.name))} group" if side.op else f"after {made}"
        rows.append(describe.op_row(side.ranks, op, remark) if op else describe.row(side.ranks, (), "finished", remark))
        stacks.append((side.ranks, op.stack if op else ()))
    guards = control.guards(split)
    why = "torch names groups by counting new_group calls, so every rank has to make every call, in the same order."
    why += control.branches_taken(guards)
    return Finding(
        "desync",
        "group-creation",
        "error",
        split.culprits,
        f"{who(odd.ranks)} did not create the same groups as {who(rest.ranks)}.",
        paragraphs(describe.table(rows), why),
        "call new_group for every group on all ranks, members or not, and then pick the one that the rank is in.",
        locate(stacks, guards),
    )
