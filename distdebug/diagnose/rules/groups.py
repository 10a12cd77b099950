"""A process group was not created on all ranks, or not in the same way."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.diagnose.reasons import control
from distdebug.diagnose.split import Split
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.text.words import count, ordinal, paragraphs, who


def find(job: Analysis) -> Iterator[Finding]:
    for op in job.doomed.values():
        absent = [rank for rank in job.missing(op) if not _has_group(job, rank, op)]
        if op.call.op == "init_process_group" and (absent or op.slot.mismatched):
            yield _rendezvous(job, op)
            return
        if (absent or (op.held and op.call.op == "new_group")) and (split := _first_difference(job)):
            yield _creation(split)
            return


def _has_group(job: Analysis, rank: int, op: Op) -> bool:
    return rank < len(job.ranks) and op.group.id in job.ranks[rank].groups


def _rendezvous(job: Analysis, op: Op) -> Finding:
    nproc, present = len(job.ranks), sorted(op.slot)
    rows = [describe.op_row(present, op)]
    stacks = [(present, op.stack)]
    if len(op.group.members) > nproc:
        culprits = present
        summary = f"init_process_group was told of {len(op.group.members)} ranks, but the job has {nproc}."
        hint = "leave out `world_size`, so that it is read from the environment."
    elif op.slot.mismatched:
        culprits = [rank for rank, theirs in op.slot.items() if theirs.call.peer != rank]
        summary = f"{who(culprits)} called init_process_group with another rank's number."
        rows = [describe.op_row([rank], op.slot[rank], f"as rank {op.slot[rank].call.peer}") for rank in present]
        hint = "leave out `rank`, so that it is read from the environment."
    else:
        absent = sorted(job.missing(op))
        culprits = absent
        summary = f"{who(absent)} never called init_process_group."
        elsewhere = job.doomed.get(absent[0])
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


def _first_difference(job: Analysis) -> Split | None:
    made = {rank.number: _counted(rank) for rank in job.ranks}
    stopped = {n for n in made if n in job.doomed or job.recording.has_ended(job.ranks[n])}
    for index in range(max(map(len, made.values()))):
        ops = {
            n: each[index] if index < len(each) else None
            for n, each in made.items()
            if index < len(each) or n in stopped
        }
        # A group of one meets nobody, and programs do make a different one on each rank.
        split = Split.of(job, ops, lambda op: op.group.members if len(op.group.members) > 1 else ())
        if len(split.sides) > 1:
            return split
    return None


def _creation(split: Split) -> Finding:
    job, odd, rest = split.job, split.odd, split.rest
    rows, stacks = [], []
    for side in split.sides:
        op = side.op or job.doomed.get(side.first.number)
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
