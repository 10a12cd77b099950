"""A rank ended without an exception to show for it: by `sys.exit`, `os._exit` or a signal."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.diagnose.signals import SIGNALS
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.text.words import group_ranks, paragraphs, size, who

_NOTABLE_GROWTH = 100 * 2**20
_EXIT_HINT = "raise an exception instead, which says why; to stop on purpose, have all ranks agree on it first."


@dataclass(frozen=True)
class End:
    rule: str
    how: str
    stack: ev.Stack
    why: str
    hint: str
    exact: bool = True
    """Whether the stack is where it ended, and not just where it was last seen."""
    cause: ev.Error | None = None


def find(job: Analysis) -> Iterator[Finding]:
    needed = set[int]().union(*{id(ranks): ranks for ranks in job.needs.values()}.values())
    ended = {rank.number: end for rank in job.ranks if (end := _end_of(rank, job, rank.number in needed))}
    for ranks, end in group_ranks(ended, lambda end: (end.how, describe.innermost(end.stack) if end.exact else None)):
        trace = describe.traceback(end.stack)
        cause = f"It was handling this exception:\n{describe.exception(end.cause)}" if end.cause else ""
        yield Finding(
            "crash",
            end.rule,
            "error",
            ranks,
            f"{who(ranks)} {end.how}{describe.at(end.stack) if end.exact else ''}.",
            paragraphs(
                trace if end.exact or not trace else f"It was last seen here:\n{trace}",
                cause,
                end.why,
                job.victims(ended),
            ),
            end.hint,
            locate([(ranks, end.stack), (ranks, end.cause.stack if end.cause else ())]),
        )


def _end_of(rank: Rank, job: Analysis, needed: bool) -> End | None:
    outcome, exited, error = rank.run.outcome, rank.exited, rank.error
    if error and error.type == "SystemExit" and not waits.lost_its_peer(error):
        code = error.message if error.message.lstrip("-").isdigit() else repr(error.message)
        if error.stack and error.stack[-1].file.endswith("argparse.py"):
            why = "argparse rejected the script's arguments, and has said why in the log."
            return End("exit", f"called sys.exit({code})", error.stack, why, "pass them after the script, or in args=.")
        return End("exit", f"called sys.exit({code})", error.stack, _locals(error), _EXIT_HINT, cause=error.cause)
    if isinstance(outcome, ev.Finished) and needed and _is_early(outcome.exit_stack):
        why = "The code says success, but the other ranks still needed this one."
        return End("exit", "called sys.exit(0)", outcome.exit_stack, why, _EXIT_HINT)
    if outcome or exited is None or (exited.code == 0 and not needed and not job.recording.run.cell):
        return None
    if rank.exiting:
        why = "os._exit ends the process at once, with no traceback and no clean-up."
        return End("exit", f"called os._exit({exited.code})", rank.exiting.stack, why, _EXIT_HINT)
    stack = exited.stack or last_seen(rank)
    if not exited.signal:
        why = "Native code called exit()." if rank.started else "It ended before it could run anything."
        return End("exit", f"exited with code {exited.code}", stack, why, "read the end of its log.", exact=False)
    known = SIGNALS.get(exited.signal)
    why, hint = (known.meaning, known.hint) if known else ("", "find out what sends that signal.")
    if exited.memory:
        verdict, likely = _memory(exited.memory)
        why = f"{why}\n{verdict}"
        hint = hint if likely else "find what else kills processes here: a scheduler, a watchdog, or `kill -9`."
    return End("signal", f"died of {exited.signal}", stack, why, hint, exact=bool(exited.stack))


def _is_early(stack: ev.Stack) -> bool:
    """`sys.exit(main())` is just a program's end."""
    frames = ev.user_frames(stack)
    return bool(frames) and not re.search(r"(exit|SystemExit)\([\w.]+\(", frames[-1].code)


def _locals(error: ev.Error) -> str:
    shown = [f"{name} = {text}" for name, text in list(error.locals.items())[:4]]
    return f"There, {', '.join(shown)}." if shown else ""


def last_seen(rank: Rank) -> ev.Stack:
    now = rank.run
    sightings = [
        *((op.start, op.stack) for op in now.ops[-1:]),
        *((step.t, rank.sites[step.site]) for step in now.steps[-1:]),
        *([(now.sample.t, now.sample.stack)] if now.sample else []),
    ]
    return max(sightings, key=lambda sighting: sighting[0])[1] if sightings else ()


def _memory(memory: ev.Memory) -> tuple[str, bool]:
    """The evidence for or against the OOM killer, and whether memory is the likely cause."""
    grew = memory.last - memory.first > _NOTABLE_GROWTH
    used = f"had grown from {size(memory.first)} to {size(memory.last)}" if grew else f"was {size(memory.last)}"
    facts = f"Its memory {used}, with {size(memory.available)} still free."
    if memory.oom_kills:
        return (
            f"{facts} The kernel counted an out-of-memory kill during this job, so this very likely was one.",
            True,
        )
    if memory.oom_kills is None:
        return f"{facts} The kernel's count of out-of-memory kills cannot be read here.", True
    other = "a memory limit that something else enforces" if grew else "another sender"
    return f"{facts} The kernel counted no out-of-memory kill, which points to {other}.", grew
