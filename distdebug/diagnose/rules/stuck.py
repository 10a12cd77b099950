"""Ranks have waited past `hang_timeout` for one that is not in torch.distributed."""

from collections.abc import Iterator

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.text.words import capital, group_ranks, paragraphs, who

STATES = {"busy": "using CPU", "idle": "not using CPU", "stopped": "stopped by a signal", "unknown": "silent"}

# By a piece of the file of one of the library frames that the rank is in.
_BLOCKERS = {
    "utils/data/dataloader.py": (
        "waits for a DataLoader",
        "look at what the dataset or its worker is waiting for.",
    ),
    "queue.py": (
        "waits on a queue",
        "make the other end always answer, in a `finally`, and give get() a timeout.",
    ),
    "queues.py": (
        "waits on a queue",
        "make the other end always answer, in a `finally`, and give get() a timeout.",
    ),
    "concurrent/futures/": ("waits for a future", "look at what its thread or process is waiting for."),
    "filelock/": (
        "waits for a file lock",
        "release the lock before any collective: its holder may be waiting in one.",
    ),
    "threading.py": ("waits for another thread", "job.stacks() shows what that thread is doing."),
    "subprocess.py": ("waits for a subprocess", "give it a timeout, and read its output while it runs."),
    "socket.py": ("waits on the network", "give the request a timeout."),
}
_WITHOUT_LAUNCHER = {
    "is still computing": "check that its loop ends. If it is only slow, the job may have been ended too soon.",
    "waits for another thread": "look at what that thread is doing; `py-spy dump --pid PID` shows it while it runs.",
}


def find(job: Analysis) -> Iterator[Finding]:
    timed_out = job.timed_out
    if timed_out is None:
        return
    for stall in waits.stalls(job.recording):
        if timed_out.t - stall.silent_since < timed_out.seconds:
            continue
        seen = {number: sighting(job.ranks[number]) for number in stall.awaited}
        sides = group_ranks(seen, lambda s: s and (describe.innermost(s.stack), s.state))
        first, culprits = job.ranks[sides[0][0][0]], sorted(seen)
        doing, hint = _diagnosis(first)
        ended = job.recording.manifest.observed and job.recording.closed
        if job.recording.manifest.observed:
            hint = _WITHOUT_LAUNCHER.get(doing, hint)
        waiting = {n: job.ranks[n].waits_for[0] for n in stall.waiting if n not in seen}
        queued = group_ranks(waiting, lambda op: (id(op.slot), describe.innermost(op.stack)))
        rows = [describe.row(ranks, s.stack if s else (), STATES[s.state] if s else "") for ranks, s in sides]
        rows += [describe.op_row(ranks, op) for ranks, op in queued]
        stack = sides[0][1].stack if sides[0][1] else ()
        workers = first.run.sample.worker_stacks if first.run.sample and "DataLoader" in doing else ()
        died = [event.error for event in first.run.raised if event.where == "thread"][-1:]
        yield Finding(
            "stuck",
            "stuck",
            "error",
            culprits,
            f"{who(stall.waiting)} waited {timed_out.seconds:g} s for {who(culprits)}; "
            f"rank {first.number} {doing}{describe.at(stack)}.",
            paragraphs(
                describe.table(rows),
                (stack and f"{capital(who([first.number]))}:\n{describe.traceback(stack)}") or "",
                *(f"Its DataLoader worker:\n{describe.traceback(worker)}" for worker in workers[:1]),
                *(f"Earlier, one of its background threads failed:\n{describe.exception(error)}" for error in died),
                "The recording ends during this wait, so it does not show if it would have lasted." if ended else "",
            ),
            f"fix the error at {describe.place(died[0].stack)}; then {hint}" if died else hint,
            locate(
                [(ranks, s.stack) for ranks, s in sides if s],
                [
                    (culprits, at)
                    for each in (*workers[:1], *(e.stack for e in died))
                    if (at := describe.innermost(each))
                ]
                + [(ranks, at) for ranks, op in queued if (at := describe.innermost(op.stack))],
            ),
        )


def sighting(rank: Rank) -> ev.StackSample | None:
    """A rank that holds the GIL cannot say where it is, until a signal ends it."""
    seen = rank.run.sample
    if rank.stopped and rank.stopped.stack:
        return ev.StackSample(rank.number, rank.stopped.stack, seen.state if seen else "unknown")
    return seen


def _diagnosis(rank: Rank) -> tuple[str, str]:
    seen = sighting(rank)
    if seen and seen.state == "stopped":
        return "is stopped by a signal", "send it SIGCONT, or detach the debugger that stopped it."
    if rank.waits_for:
        return (
            "waits in torch.distributed too",
            "job.collectives() shows the order in which each rank issued its ops.",
        )
    stack: ev.Stack = seen.stack if seen else ()
    below = stack[max((i + 1 for i, frame in enumerate(stack) if frame.user), default=0) :]
    for piece, diagnosis in _BLOCKERS.items():
        if any(piece in frame.file for frame in below) and not (seen and seen.state == "busy"):
            return diagnosis
    if seen and seen.state == "busy":
        return (
            "is still computing",
            "if it is meant to take this long, raise hang_timeout; if not, check that its loop ends.",
        )
    return (
        "is blocked or sleeping",
        "find what should wake it, such as a lock's holder or a file's writer. That may be one of the waiting ranks.",
    )
