"""Ranks waited too long for one that is not in torch.distributed, or an interrupt could not free one."""

from collections.abc import Iterator

from distdebug.diagnose import describe, errors, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import capital, group_ranks, listing, paragraphs, who

_DATALOADER = "utils/data/dataloader.py"
_QUEUE = ("waits on a queue", "make the other end always answer, in a `finally`, and give get() a timeout.")
# What a rank is doing and what to try, by part of the file name of a library frame that it is in.
_BLOCKERS = {
    _DATALOADER: ("waits for a DataLoader", "look at what the dataset or its worker is waiting for."),
    "queue.py": _QUEUE,
    "queues.py": _QUEUE,
    "file_baton.py": (
        "waits for an extension's build",
        "delete the file `lock` in its build folder, if no build runs.",
    ),
    "multiprocessing/synchronize.py": (
        "waits on a lock, an event or a barrier",
        "look at the process that should free it.",
    ),
    "concurrent/futures/": ("waits for a future", "look at what its thread or process is waiting for."),
    "filelock/": ("waits for a file lock", "release the lock before any collective: its holder may be waiting in one."),
    "threading.py": ("waits for another thread", "look at that thread, with job.stacks() or `py-spy dump --pid PID`."),
    "subprocess.py": ("waits for a subprocess", "give it a timeout, and read its output while it runs."),
    "socket.py": ("waits on the network", "give the request a timeout."),
}


@rule(
    "stuck",
    "stuck",
    Stage.STALL,
    "`hang_timeout` ran out, while ranks waited for a silent one or while all stood still. Shows the rank's stack, its "
    "workers' stacks, and any of its threads that had failed.",
    order=40,
)
def stuck(job: Analysis) -> Iterator[Explanation]:
    if not (timeout := job.timed_out):
        return
    for stall in waits.stalls(job.recording):
        if timeout.t - stall.silent_since >= timeout.seconds:
            yield _unseen_completion(job, stall) or _explain_stall(job, stall, timeout.seconds)
    if (still := waits.standstill(job.recording)) and timeout.t - still.since >= timeout.seconds:
        awaited = [rank for rank in still.ranks if rank not in still.on_store] or still.ranks
        waiting = [rank for rank in still.on_store if rank not in awaited]
        yield _explain_stall(job, waits.Stall(waiting, awaited, still.since, still.since), timeout.seconds)


def _unseen_completion(job: Analysis, stall: waits.Stall) -> Explanation | None:
    """Explain ranks that poll a send or recv on gloo, although its other end has come."""
    polling = (job.ranks[number] for number in stall.awaited)
    ops = [op for rank in polling if rank.run.wait and rank.run.wait.polls for op in rank.waits_for]
    ops = [op for op in ops if op.call.op in TRANSFERS and op.call.device == "cpu" and not job.missing(op)]
    if not ops:
        return None
    sides = group_ranks({op.rank: op for op in reversed(ops)}, lambda op: describe.innermost(op.stack))
    samples = [([op.rank], it.stack) for op in ops[:1] if (it := _sample(job.ranks[op.rank]))]
    ranks = sorted({op.rank for op in ops})
    return Explanation(
        ranks,
        f"{who(ranks, 'keeps', 'keep')} asking whether the i{ops[0].call.op}{describe.at(ops[0].stack)} has completed.",
        paragraphs(
            describe.table([describe.op_row(some, op) for some, op in sides]),
            "Its other end has been issued. But on gloo, a send or recv counts as completed only after wait().",
        ),
        "call wait() on it, in a thread of its own if the rank has other work to do.",
        locate([*samples, *((some, op.stack) for some, op in sides)]),
    )


def _explain_stall(job: Analysis, stall: waits.Stall, seconds: float) -> Explanation:
    samples = {rank: _sample(job.ranks[rank]) for rank in stall.awaited}
    sides = group_ranks(samples, lambda it: it and (describe.innermost(it.stack), it.state))
    first, sample = job.ranks[sides[0][0][0]], sides[0][1]
    stack, observed = sample.stack if sample else (), job.recording.manifest.observed
    doing, hint = _diagnosis(first, sample, observed, awaited=bool(stall.waiting))
    waiting = {rank: op for rank in stall.waiting if rank not in samples for op in job.ranks[rank].waits_for[:1]}
    stores = {rank: wait for rank in stall.waiting if rank not in samples and (wait := job.ranks[rank].store_wait)}
    on_store = group_ranks(stores, lambda wait: (wait.keys, wait.stack))
    queued = group_ranks(waiting, lambda op: (id(op.slot), describe.innermost(op.stack)))
    rows = [describe.row(ranks, it.stack if it else (), describe.STATES[it.state] if it else "") for ranks, it in sides]
    workers = first.run.sample.worker_stacks[:1] if first.run.sample and _blocker(stack) == _DATALOADER else ()
    died = [event.error for event in first.run.events(ev.Raised) if event.where == "thread"][-1:]
    causes = [(stall.awaited, it) for it in (*workers, *(error.stack for error in died))]
    causes += [(ranks, it.stack) for ranks, it in queued] + [(ranks, it.stack) for ranks, it in on_store]
    rows += [describe.row(ranks, wait.stack, _on_store(wait)) for ranks, wait in on_store]
    ended = [rank.number for rank in job.ranks if rank.finished] if not waiting else []
    rows += [describe.row(ended, (), "finished")] * bool(ended)
    silence = f"{who(stall.awaited)} made no progress for {seconds:g} s, outside any collective"
    return Explanation(
        stall.awaited,
        f"{f'{who(stall.waiting)} waited {seconds:g} s for {who(stall.awaited)}' if stall.waiting else silence}; "
        f"rank {first.number} {doing}{describe.at(stack)}.",
        paragraphs(
            describe.table([*rows, *(describe.op_row(ranks, op) for ranks, op in queued)]),
            f"Rank {first.number}:\n{describe.traceback(stack)}" if stack else "",
            *(f"Its DataLoader worker:\n{describe.traceback(worker)}" for worker in workers),
            *(f"Earlier, one of its background threads failed:\n{describe.exception(error)}" for error in died),
            "The recording ends during this wait, so it does not show if it would have lasted."
            * (observed and job.recording.closed),
        ),
        f"fix the error at {describe.place(died[0].stack)}; then {hint}" if died else hint,
        locate(
            [(ranks, it.stack) for ranks, it in sides if it],
            [(ranks, frame) for ranks, it in causes if (frame := describe.innermost(it))],
        ),
    )


def _sample(rank: Rank) -> ev.StackSample | None:
    """Return where a rank was. One that holds the GIL cannot say, until a signal ends it."""
    sample = rank.run.sample
    if rank.stopped and rank.stopped.stack:
        return ev.StackSample(rank.number, rank.stopped.stack, sample.state if sample else "unknown")
    return sample


def _blocker(stack: ev.Stack) -> str | None:
    below = stack[max((depth + 1 for depth, frame in enumerate(stack) if frame.user), default=0) :]
    return next((part for part in _BLOCKERS if any(part in frame.file for frame in below)), None)


def _on_store(wait: ev.WaitingOnStore) -> str:
    return f"waits for {listing([repr(key) for key in wait.keys], most=3)} in a store"


def _diagnosis(rank: Rank, sample: ev.StackSample | None, observed: bool, *, awaited: bool) -> tuple[str, str]:
    state = sample.state if sample else "unknown"
    if state == "stopped":
        return "is stopped by a signal", "send it SIGCONT, or detach the debugger that stopped it."
    if rank.waits_for:
        return "waits in torch.distributed too", "job.collectives() shows the order in which each rank issued its ops."
    if wait := rank.store_wait:
        return _on_store(wait), "find the rank that should set that key, and have it do so before it waits or ends."
    if state == "busy":
        return "is still computing", (
            "check that its loop ends. If it is only slow, the job may have been ended too soon."
            if observed
            else "if it is meant to take this long, raise hang_timeout; if not, check that its loop ends."
        )
    if sample and (blocker := _blocker(sample.stack)):
        return _BLOCKERS[blocker]
    return (
        "is blocked or sleeping",
        "find what should wake it, such as a lock's holder or a file's writer. "
        + ("That may be one of the waiting ranks." if awaited else "A lock file may be left from an earlier run."),
    )


def _first_error(job: Analysis) -> tuple[list[int], ev.Error] | None:
    """By this stage, any exception only says that a peer was lost."""
    raised = {rank.number: rank.error for rank in job.ranks if errors.lost_peer(rank.error) and rank.error}
    return next(iter(group_ranks(raised, lambda error: describe.innermost(error.stack))), None)


def _is_in_view(job: Analysis) -> bool:
    """Whether every rank is recorded, and none was ended from outside."""
    return not job.recording.unrecorded and not any(rank.stopped for rank in job.ranks)


@rule("timed-out", "stuck", Stage.STALL, "The process group's own timeout ran out.", order=60)
def timed_out(job: Analysis) -> Explanation | None:
    if not (found := _first_error(job)):
        return None
    ranks, error = found
    ops = [op for rank in ranks for op in waits.stopped_in(job.ranks[rank])]
    failed_at = min(outcome.t for rank in ranks if (outcome := job.ranks[rank].run.outcome))
    arrived = {rank for op in ops for rank, theirs in op.slot.items() if theirs.start <= failed_at}
    late = sorted({rank for op in ops for rank in (*job.missing(op), *op.slot)} - arrived)
    # After a timeout, it is torchrun that ends the late rank.
    gave_up = any(errors.timed_out(rank.error) for rank in job.ranks)
    waits_for_unrecorded = job.recording.unrecorded and any(waits.stopped_in(job.ranks[rank]) for rank in late)
    if not late or not (_is_in_view(job) or (gave_up and not waits_for_unrecorded)):
        return None
    stacks = group_ranks({rank: it.stack for rank in late if (it := _sample(job.ranks[rank]))}, describe.innermost)[:3]
    return Explanation(
        late,
        f"{who(ranks)} gave up waiting for {who(late)}.",
        paragraphs(
            "\n".join(f"{capital(who(some, 'was', 'were'))} at {_quoted(stack)}" for some, stack in stacks),
            f"{capital(who(ranks))} raised:\n{describe.exception(error)}",
        ),
        f"find what held up {who(late)}. If it is meant to take so long, give init_process_group a longer `timeout`.",
        locate([*stacks, (ranks, error.stack)]),
    )


def _quoted(stack: ev.Stack) -> str:
    frame = describe.innermost(stack)
    return f"{frame.place}: {frame.code}" if frame and frame.code else f"{describe.place(stack)}."


@rule("lost-peer", "crash", Stage.STALL, "Ranks lost a connection, and the recording does not show why.", order=70)
def lost_peer(job: Analysis) -> Explanation | None:
    if not (found := _first_error(job)) or not _is_in_view(job):
        return None
    ranks, error = found
    return Explanation(
        ranks,
        f"{who(ranks)} lost contact with the other ranks.",
        describe.exception(error),
        "look in the other ranks' logs for what closed the connection.",
        locate([(ranks, error.stack)]),
    )


@rule(
    "cannot-interrupt",
    "stuck",
    Stage.RECOVERY,
    "A rank is in native code that does not return, catches `KeyboardInterrupt`, or is stopped by a signal.",
)
def cannot_interrupt(job: Analysis) -> Iterator[Explanation]:
    events = {rank.number: rank.run.interrupt_failed for rank in job.ranks if rank.run.interrupt_failed}
    for ranks, event in group_ranks(events, lambda event: (describe.innermost(event.stack), event.suspended)):
        why = "The code there is native and does not return, or it catches KeyboardInterrupt."
        hint = "job.interrupt() again once the call has returned"
        if event.suspended:
            why, hint = "Its process is stopped by a signal.", "send it SIGCONT and job.interrupt() again"
        yield Explanation(
            ranks,
            f"{who(ranks)} could not be interrupted{describe.at(event.stack)}.",
            paragraphs(describe.traceback(event.stack), why),
            f"{hint}, or job.restart() for fresh ranks.",
            locate([(ranks, event.stack)]),
        )
