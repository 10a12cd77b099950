"""A process group was not created on all ranks, or not in the same way."""

from distdebug.diagnose import branches, describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import Divergence
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.text.words import count, ordinal, paragraphs, who


def _lacks_members(job: Analysis, op: Op) -> bool:
    """Whether an op waits for a rank that never made its group."""
    return any(rank >= len(job.ranks) or op.group.id not in job.ranks[rank].groups for rank in job.missing(op))


@rule(
    "rendezvous",
    "desync",
    Stage.GROUPS,
    "A rank never called `init_process_group`, or gave it a wrong rank or world size.",
)
def rendezvous(job: Analysis) -> Explanation | None:
    inits = (op for op in job.hung.values() if op.call.op == "init_process_group")
    op = next((op for op in inits if _lacks_members(job, op) or op.slot.mismatched), None)
    if op is None:
        return None
    present = sorted(op.slot)
    rows = [describe.op_row(present, op)]
    if len(op.group.members) > len(job.ranks):
        culprits = present
        summary = f"init_process_group was told of {len(op.group.members)} ranks, but the job has {len(job.ranks)}."
        hint = "pass the number of ranks as `world_size`. Under torchrun or `launch`, you can leave it out."
    elif op.slot.mismatched:
        culprits = [rank for rank in present if op.slot[rank].call.peer != rank]
        summary = f"{who(culprits)} called init_process_group with another rank's number."
        rows = [describe.op_row([rank], op.slot[rank], f"as rank {op.slot[rank].call.peer}") for rank in present]
        hint = "pass each rank's own number as `rank`. Under torchrun or `launch`, you can leave it out."
    else:
        culprits = sorted(job.missing(op))
        summary = f"{who(culprits)} never called init_process_group."
        elsewhere = job.hung.get(culprits[0])
        rows.insert(0, describe.op_row(culprits, elsewhere) if elsewhere else describe.row(culprits, (), "finished"))
        hint = "call init_process_group on every rank, before any early return and outside any `if rank ...`."
    evidence = paragraphs(describe.table(rows), "It returns only when every rank has joined.")
    return Explanation(culprits, summary, evidence, hint, locate([(present, op.stack)]))


@rule("group-creation", "desync", Stage.GROUPS, "`new_group` was not called on all ranks in the same order.")
def group_creation(job: Analysis) -> Explanation | None:
    suspect = any(_lacks_members(job, op) or (op.held and op.call.op == "new_group") for op in job.hung.values())
    divergence = _first_difference(job) if suspect else None
    if divergence is None:
        return None
    rows, stacks = [], []
    for side in divergence.sides:
        op = side.op or job.hung.get(side.first.number)
        made = count(len(_numbered(side.first)), "new_group call")
        remark = f"its {ordinal(int(side.op.group.name))} group" if side.op else f"after {made}"
        rows.append(describe.op_row(side.ranks, op, remark) if op else describe.row(side.ranks, (), "finished", remark))
        stacks.append((side.ranks, op.stack if op else ()))
    branches_taken, guards = branches.guards(divergence)
    why = "torch names groups by counting new_group calls, so every rank has to make every call, in the same order."
    return Explanation(
        divergence.culprits,
        f"{who(divergence.odd.ranks)} did not create the same groups as {who(divergence.rest.ranks)}.",
        paragraphs(describe.table(rows), why + branches_taken),
        "call new_group for every group on all ranks, members or not, and then pick the one that the rank is in.",
        locate(stacks, guards),
    )


def _numbered(rank: Rank) -> list[Op]:
    """Groups made with use_local_synchronization are named by a hash, and concern only their members."""
    return [op for op in rank.creations if op.group.name.isdigit() and len(op.group.name) < 10]


def _first_difference(job: Analysis) -> Divergence | None:
    made = {rank.number: _numbered(rank) for rank in job.ranks}
    stopped = {rank.number for rank in job.ranks if rank.number in job.hung or job.recording.has_ended(rank)}
    for index in range(max(map(len, made.values()))):
        ops = dict.fromkeys(stopped) | {rank: each[index] for rank, each in made.items() if index < len(each)}
        # A group of one meets nobody, and programs do make a different one on each rank.
        divergence = Divergence.of(job, ops, lambda op: op.group.members if len(op.group.members) > 1 else ())
        if len(divergence.sides) > 1:
            return divergence
    return None
