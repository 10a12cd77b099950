"""The ranks of a watched command never meet in `init_process_group`. A launched job's ranks always find its store."""

from distdebug.diagnose import describe, rendezvous, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import capital, group_ranks, paragraphs, who


def _outside(call: ev.RendezvousBegan) -> str:
    return (
        f"called init_process_group as rank {call.rank} of {call.world_size}, whose last rank is {call.world_size - 1}."
    )


def _is_hopeless(job: Analysis, calls: dict[int, ev.RendezvousBegan]) -> bool:
    """Whether each of the calls lacks a rank, and no process is left that could be it."""
    lacking = bool(calls) and all(rendezvous.absent(call, job.recording) for call in calls.values())
    stopped = all(rank.number in calls or job.recording.has_ended(rank) for rank in job.ranks)
    can_be_remote = any(not call.is_local and call.world_size > len(job.ranks) for call in calls.values())
    return lacking and (bool(job.timed_out) or (stopped and not can_be_remote))


def _explain(job: Analysis, culprits: list[int], summary: str, why: str, hint: str) -> Explanation:
    calls = rendezvous.waiting(job.recording)
    stacks = {rank: job.ranks[rank].sites[call.site] for rank, call in calls.items()}
    remarks = {
        rank: f"{rendezvous.where(call)}, world size {call.world_size}" + f", as rank {call.rank}" * (call.rank != rank)
        for rank, call in calls.items()
    }
    for rank in (rank for rank in job.ranks if rank.number not in calls):
        stacks[rank.number] = rank.last_stack
        remarks[rank.number] = "finished" if rank.finished else "running" if rank.started else "never joined the job"
    sides = group_ranks(remarks)
    rows = [describe.row(ranks, stacks[ranks[0]], remark) for ranks, remark in sides]
    ordered = sorted(sides, key=lambda side: side[0][0] not in culprits)
    places = locate((ranks, stacks[ranks[0]]) for ranks, _ in ordered)
    return Explanation(culprits, summary, paragraphs(describe.table(rows), why), hint, places)


def _odd_ones(values: dict[int, object]) -> list[int]:
    """Return the ranks outside the majority, or all of them if there is none."""
    usual = max((ranks for ranks, _ in group_ranks(values)), key=len)
    return sorted(values.keys() - usual if 2 * len(usual) > len(values) else values)


@rule(
    "rendezvous-mismatch",
    "desync",
    Stage.GROUPS,
    "Under `watch`, ranks gave `init_process_group` different ports, files or world sizes, the same rank, or a rank "
    "outside the world.",
    order=10,
)
def rendezvous_mismatch(job: Analysis) -> Explanation | None:
    calls = rendezvous.waiting(job.recording)
    if outside := [rank for rank, call in calls.items() if call.rank >= call.world_size > 0]:
        call = calls[outside[0]]
        return _explain(job, outside, f"rank {outside[0]} {_outside(call)}", "", rendezvous.RENUMBER)
    if not _is_hopeless(job, calls):
        return None
    points: dict[int, object] = {rank: rendezvous.meeting_point(call) for rank, call in calls.items()}
    sizes: dict[int, object] = {rank: call.world_size for rank, call in calls.items()}
    if len(set(points.values())) > 1:
        what = "file" if any(call.method == "file" for call in calls.values()) else "port"
        setting = "MASTER_PORT" if all(call.method == "env" for call in calls.values()) else "init_method"
        return _explain(
            job,
            _odd_ones(points),
            f"{who(calls)} look for each other at different {what}s in init_process_group.",
            f"Ranks meet only if all of them name the same {what}.",
            f"choose the {what} once, before the ranks start, and give every rank the same {setting}.",
        )
    if len(set(sizes.values())) > 1:
        return _explain(
            job,
            _odd_ones(sizes),
            f"{who(calls)} gave init_process_group different world sizes.",
            "",
            "give every rank the same `world_size`: the number of processes that are started.",
        )
    for ranks, call in group_ranks(calls, lambda call: call.rank):
        if len(ranks) > 1 and not job.hung:  # ranks that got as far as the group are the `rendezvous` rule's
            return _explain(
                job,
                [rank for rank in ranks if rank != call.rank],
                f"{len(ranks)} processes called init_process_group as rank {call.rank}.",
                "It returns only when every number below the world size has been used.",
                "give each process its own `rank`, such as the index that mp.spawn passes it.",
            )
    return None


@rule(
    "rendezvous-incomplete",
    "desync",
    Stage.GROUPS,
    "Under `watch`, ranks wait in `init_process_group` for ranks that were never started or never called it.",
    order=20,
)
def rendezvous_incomplete(job: Analysis) -> Explanation | None:
    calls = rendezvous.waiting(job.recording)
    if not calls or not (_is_hopeless(job, calls) or (job.timed_out and len(calls) == len(job.ranks))):
        return None
    call = next(iter(calls.values()))
    if job.hung and (call.world_size == len(job.ranks) or (call.method == "env" and calls.keys() <= job.hung.keys())):
        return None  # they reached a store and wait in the group, as launched ranks do: the `rendezvous` rule's case
    missing = sorted(rendezvous.absent(call, job.recording) - calls.keys())
    if call.world_size > len(job.ranks):
        summary = f"init_process_group was told of {call.world_size} ranks, but the job has {len(job.ranks)}."
        return _explain(job, [*calls], summary, "", "make `world_size` the number of processes that are started.")
    if not missing:
        summary = f"{who(calls)} called init_process_group, but did not meet."
        hint = "check that the address is this machine's, that the ranks are numbered from 0, and that no other job "
        return _explain(job, [*calls], summary, "", hint + "uses the port or file.")
    unseen = [rank for rank in missing if rank in job.recording.unjoined]
    if not unseen and waits.stalls(job.recording):  # the `stuck` rule knows more about a rank that is only late
        return None
    return _explain(
        job,
        missing,
        f"{who(calls, 'waits', 'wait')} in init_process_group for {who(missing)}, which did not call it.",
        f"{capital(who(unseen))} may have died first, be on another machine, or never have been started."
        if unseen
        else "",
        'look for an error in job.logs("command"), and make `world_size` the number of processes that are started.'
        if unseen
        else "call init_process_group on every rank, before any early return and outside any `if rank ...`.",
    )
