"""Two threads of a rank issue collectives on one group, so that their order is left to chance."""

from distdebug.diagnose import branches, describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import Divergence
from distdebug.diagnose.findings import Explanation, locate, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.recording.issuers import purpose
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import ordinal, paragraphs, who

Identity = tuple[ev.Stack, int]
"""Where a thread was started, and how many had been started there with it. It is the same on all ranks."""

_MAIN: Identity = ((), 0)
_BY_CHANCE = (
    "A group pairs collectives by the order in which each rank issues them. When two threads use one group, that order "
    "depends on timing, and differs between the ranks."
)
_OWN_GROUP_FOR_SAVES = (
    'make a group for checkpoints once, on every rank, with `group = dist.new_group(backend="gloo")`, and pass '
    "`process_group=group` to async_save. Wait for each save's result() before you start the next."
)
_OWN_GROUP = "give each thread a group of its own: call dist.new_group() on every rank before the thread starts."


@rule(
    "threads-share-group",
    "desync",
    Stage.DIVERGENCE,
    "Two threads issued collectives on one group, in another order on some ranks. One may be `async_save`'s.",
    order=12,
)
def threads_share_group(divergence: Divergence) -> Explanation | None:
    job = divergence.job
    crossed = _crossed(job, divergence.ops) if divergence.kind == "mismatch" else None
    crossed = crossed or _first_crossing(job)
    if crossed is None or all(op.group.id != crossed[0].group.id for op in divergence.ops):
        return None
    found = divergence.explain(_summary(job, *crossed), _BY_CHANCE, _hint(*crossed), _starts(job, *crossed))
    return Explanation(divergence.ranks, found.summary, found.evidence, found.hint, found.locations)


@rule(
    "threads-share-group",
    "silent",
    Stage.FINISHED,
    "The job finished, but collectives of different threads were paired, or could have been: a group was used while "
    "`async_save` was still using it.",
    order=10,
)
def threads_shared_group(job: Analysis) -> Explanation | None:
    if crossed := _first_crossing(job):
        table = describe.table([describe.op_row([op.rank], op) for op in crossed])
        why = f"{_BY_CHANCE} These two have the same arguments, so they ran, and mixed unrelated values."
        where = locate([([op.rank], op.stack) for op in crossed], _starts(job, *crossed))
        ranks = sorted(crossed[0].slot)
        return Explanation(ranks, _summary(job, *crossed), paragraphs(table, why), _hint(*crossed), where)
    agreed = "This time the orders happened to agree; another run can hang."
    return _overlap(job, "If the job stood still, this is the likely cause." if job.recording.interrupted else agreed)


@rule("threads-share-group", "silent", Stage.DATA, "The latter is also reported while the job runs.")
def save_overlaps_training(job: Analysis) -> Explanation | None:
    """Two threads can reach the backend in another order than they were recorded in, and then no hang is proved."""
    return None if job.settled else _overlap(job, "If the job stands still, this is the likely cause.")


def _overlap(job: Analysis, outlook: str) -> Explanation | None:
    overlaps = {rank.number: event for rank in job.ranks if (event := rank.run.last(ev.SaveOverlapped))}
    if not overlaps:
        return None
    rank = job.ranks[min(overlaps)]
    overlap = overlaps[rank.number]
    call = rank.calls[overlap.call]
    doing = "another async_save" if call.thread and call.issuer is ev.Issuer.CHECKPOINT else purpose(call)
    return quoting(
        sorted(overlaps),
        f"{who(overlaps)} called {call.op}{doing and f' ({doing})'} in {describe.group_name(rank.groups[call.group])} "
        "while the thread of async_save was still using that group.",
        f"{_BY_CHANCE} {outlook}",
        _OWN_GROUP_FOR_SAVES,
        [describe.innermost(rank.sites[site]) for site in (overlap.site, call.site)],
    )


@rule("lone-async-save", "desync", Stage.DIVERGENCE, "Only some ranks called `async_save`.", order=13)
def lone_async_save(divergence: Divergence) -> Explanation | None:
    job = divergence.job
    for side, other in divergence.pairs:
        if side.op and _is_save(side.op) and not _has_started(other.first, _identity(job, side.op)):
            guard = branches.guard(job.source, side, other)
            return divergence.explain(
                f"only {who(side.ranks)} called async_save{describe.at(side.stack)}.",
                f"Its thread needs every rank of {describe.group_name(side.op.group)}.{branches.depends_on(guard)}",
                "call async_save on every rank, or pass `no_dist=True` if one rank holds the whole state.",
                [(side.ranks, guard)] if guard else [],
                culprits=side.ranks,
            )
    return None


def _identity(job: Analysis, op: Op) -> Identity:
    thread = op.call.thread
    return (job.ranks[op.rank].sites[thread.site], thread.nth) if thread else _MAIN


def _has_started(rank: Rank, identity: Identity) -> bool:
    stack, nth = identity
    return identity == _MAIN or any(n >= nth and rank.sites[site] == stack for site, n in rank.threads.items())


def _crossed(job: Analysis, ops: list[Op]) -> tuple[Op, Op] | None:
    """Return two paired ops from different threads, a background one first, if both ranks have both threads."""
    one = next((op for op in ops if op.call.thread and op.call.op not in TRANSFERS), None)
    for other in ops if one else ():
        assert one
        ours, theirs = _identity(job, one), _identity(job, other)
        if ours != theirs and _has_started(job.ranks[other.rank], ours) and _has_started(job.ranks[one.rank], theirs):
            return one, other
    return None


def _first_crossing(job: Analysis) -> tuple[Op, Op] | None:
    """Find paired ops that ran although they came from different threads, each of which uses the group on both ranks.

    The workers of one pool are interchangeable, so here only threads from different lines count as different.
    """
    if not any(call.thread for rank in job.ranks for call in rank.calls.values()):
        return None
    users = {(op.rank, op.group.id, _identity(job, op)[0]) for rank in job.ranks for op in rank.run.ops}
    for slot in job.differing_slots:
        if crossed := _crossed(job, list(slot.values())):
            origins = {_identity(job, op)[0] for op in crossed}
            if len(origins) > 1 and all((op.rank, op.group.id, at) in users for op in crossed for at in origins):
                return crossed
    return None


def _is_save(op: Op) -> bool:
    return op.call.thread is not None and any(frame.function == "async_save" and not frame.user for frame in op.stack)


def _starts(job: Analysis, *ops: Op) -> list[tuple[list[int], ev.Frame]]:
    return [([op.rank], frame) for op in ops if (frame := describe.innermost(_identity(job, op)[0]))]


def _summary(job: Analysis, one: Op, other: Op) -> str:
    def thread(op: Op) -> str:
        stack, nth = _identity(job, op)
        which = f"{ordinal(nth)} " * (stack == _identity(job, one)[0] == _identity(job, other)[0])
        if _is_save(op):
            return f"the thread of the {which}async_save{describe.at(stack)}"
        return f"the {which}thread started{describe.at(stack)}" if stack else "the main thread"

    return (
        f"two threads share {describe.group_name(one.group)}: {one.call.op} from {thread(one)} on rank {one.rank} met "
        f"{other.call.op} from {thread(other)} on rank {other.rank}."
    )


def _hint(*ops: Op) -> str:
    return _OWN_GROUP_FOR_SAVES if any(map(_is_save, ops)) else _OWN_GROUP
