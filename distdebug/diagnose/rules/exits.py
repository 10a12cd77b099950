"""A rank ended, or is on its way out, without an exception to show for it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.errors import lost_peer
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.signals import SIGNALS
from distdebug.recording import events as ev
from distdebug.recording.model import SAMPLE_PERIOD
from distdebug.recording.ops import Op
from distdebug.recording.ranks import Rank
from distdebug.text import syntax
from distdebug.text.words import group_ranks, paragraphs, size, who

_NOTABLE_GROWTH = 100 * 2**20
_EXIT_HINT = "raise an exception instead, which says why; to stop on purpose, have all ranks agree on it first."
_EXITS = {"exit", "_exit", "quit", "SystemExit"}


@dataclass(frozen=True)
class _End:
    how: str
    stack: ev.Stack
    why: str
    hint: str
    exact: bool = True
    """Whether the stack is where the rank ended, and not just where it was last seen."""
    cause: ev.Error | None = None


def _explain(job: Analysis, ends: dict[int, _End | None]) -> Iterator[Explanation]:
    ended = {rank: end for rank, end in ends.items() if end}
    for ranks, end in group_ranks(ended, lambda end: (end.how, describe.innermost(end.stack) if end.exact else None)):
        trace = describe.traceback(end.stack)
        yield Explanation(
            ranks,
            f"{who(ranks)} {end.how}{describe.at(end.stack) if end.exact else ''}.",
            paragraphs(
                trace if end.exact or not trace else f"It was last seen here:\n{trace}",
                f"It was handling this exception:\n{describe.exception(end.cause)}" if end.cause else "",
                end.why,
                job.victims(ended),
            ),
            end.hint,
            locate([(ranks, end.stack), (ranks, end.cause.stack if end.cause else ())]),
        )


@rule(
    "exit",
    "crash",
    Stage.EXIT,
    "A rank called `sys.exit` or `os._exit`. Code 0 counts only if other ranks still needed this one.",
)
def exit_call(job: Analysis) -> Iterator[Explanation]:
    needed = set[int]().union(*{id(ranks): ranks for ranks in job.needs.values()}.values())
    return _explain(job, {rank.number: _exit_of(job, rank, rank.number in needed) for rank in job.ranks})


def _exit_of(job: Analysis, rank: Rank, needed: bool) -> _End | None:
    outcome, exited, error = rank.run.outcome, rank.exited, rank.error
    if error and error.type == "SystemExit" and not lost_peer(error):
        how = f"called sys.exit({error.message if error.message.lstrip('-').isdigit() else repr(error.message)})"
        if error.stack and error.stack[-1].file.endswith("argparse.py"):
            why = "argparse rejected the script's arguments, and has said why in the log."
            return _End(how, error.stack, why, "pass them after the script, or in args=.")
        variables = ", ".join(f"{name} = {text}" for name, text in list(error.locals.items())[:4])
        return _End(how, error.stack, variables and f"There, {variables}.", _EXIT_HINT, cause=error.cause)
    if isinstance(outcome, ev.Finished) and needed and _is_early(job, outcome.exit_stack):
        why = "The code says success, but the other ranks still needed this one."
        return _End("called sys.exit(0)", outcome.exit_stack, why, _EXIT_HINT)
    if outcome or exited is None or exited.signal or not (exited.code or needed or job.recording.run.cell):
        return None
    if exited.code == ev.UNSEEN_CODE:
        why = "That is how SIGKILL looks, whose usual sender is the out-of-memory killer, or an exit() in native code."
        hint = "look for its exit code in the command's output, and for an out-of-memory kill in dmesg."
        return _End("ended abruptly", rank.last_stack, why, hint, exact=False)
    if rank.exiting and rank.exiting.raised:
        return _End(f"raised SystemExit({exited.code})", rank.exiting.stack, "", _EXIT_HINT)
    if rank.exiting:
        why = "os._exit ends the process at once, with no traceback and no clean-up."
        return _End(f"called os._exit({exited.code})", rank.exiting.stack, why, _EXIT_HINT)
    why = "Native code called exit()." if rank.started else "It ended before it could run anything."
    return _End(f"exited with code {exited.code}", rank.last_stack, why, "read the end of its log.", exact=False)


def _is_early(job: Analysis, stack: ev.Stack) -> bool:
    """`sys.exit(main())` is just a program's end."""
    calls = (node for frame in ev.user_frames(stack)[-1:] for node in job.source.statement(frame).nodes)
    return bool(ev.user_frames(stack)) and sum(isinstance(node, ast.Call) for node in calls) < 2


@rule(
    "signal",
    "crash",
    Stage.EXIT,
    "A signal ended a rank. Shows the Python stack, or for SIGKILL the evidence on memory.",
)
def fatal_signal(job: Analysis) -> Iterator[Explanation]:
    return _explain(job, {rank.number: _signal_of(rank) for rank in job.ranks})


def _signal_of(rank: Rank) -> _End | None:
    exited = rank.exited
    if rank.run.outcome or exited is None or not exited.signal:
        return None
    known = SIGNALS.get(exited.signal)
    why, hint = (known.meaning, known.hint) if known else ("", "find out what sends that signal.")
    if exited.signal == "SIGSEGV" and rank.fsdp.changes:
        why += " FSDP frees a unit's full parameters after it has run, and reading them later can crash like this."
        hint = f"if that line reads a weight kept from a forward, keep its .detach().clone() instead. If not, {hint}"
    if exited.memory:
        verdict, likely = _oom_evidence(exited.memory)
        why = f"{why}\n{verdict}"
        hint = hint if likely else "find what else kills processes here: a scheduler, a watchdog, or `kill -9`."
    return _End(f"died of {exited.signal}", exited.stack or rank.last_stack, why, hint, exact=bool(exited.stack))


def _oom_evidence(memory: ev.Memory) -> tuple[str, bool]:
    """Return the evidence for or against the OOM killer, and whether memory is the likely cause."""
    grew = memory.last - memory.first > _NOTABLE_GROWTH
    used = f"had grown from {size(memory.first)} to {size(memory.last)}" if grew else f"was {size(memory.last)}"
    facts = f"Its memory {used}, with {size(memory.available)} still free."
    if memory.oom_kills:
        return f"{facts} The kernel counted an out-of-memory kill during this job, so this very likely was one.", True
    if memory.oom_kills is None:
        return f"{facts} The kernel's count of out-of-memory kills cannot be read here.", True
    other = "a memory limit that something else enforces" if grew else "another sender"
    return f"{facts} The kernel counted no out-of-memory kill, which points to {other}.", grew


@rule(
    "exception-in-cleanup",
    "crash",
    Stage.EXIT,
    "A rank raised, and a collective in its `finally` keeps the exception from being shown.",
)
def exception_in_cleanup(job: Analysis) -> Iterator[Explanation]:
    failing = {
        rank: (op, op.handling)
        for rank, op in job.hung.items()
        if op.handling and not lost_peer(op.handling) and _will_propagate(job, op)
    }
    for ranks, (op, error) in group_ranks(failing, lambda pair: (pair[1].type, describe.innermost(pair[1].stack))):
        what = (
            f"called sys.exit({error.message})" if error.type == "SystemExit" else f"raised {describe.headline(error)}"
        )
        yield Explanation(
            ranks,
            f"{who(ranks)} {what}",
            paragraphs(
                describe.exception(error),
                f"Nothing was printed, because on the way out it waits in {op.call.op}{describe.at(op.stack)}, "
                "which the other ranks never reach.",
                job.victims(failing),
            ),
            f"fix the error at {describe.place(error.stack)}, and keep collectives out of clean-up code.",
            locate([(ranks, error.stack), (ranks, op.stack)]),
        )


def _will_propagate(job: Analysis, op: Op) -> bool:
    """Whether the exception that is being handled around an op would go on to end the rank."""
    for frame in ev.user_frames(op.stack):
        for node in job.source.enclosing(frame):
            if isinstance(node, ast.Try) and syntax.block_covers(node.finalbody, frame.line):
                return True
            if isinstance(node, ast.ExceptHandler):
                return _never_returns(job.source.text(frame), node.body[-1])
    return any(frame.function == "__exit__" for frame in op.stack)


def _never_returns(text: str, statement: ast.stmt, depth: int = 0) -> bool:
    """Whether a statement raises or exits, perhaps as the last thing in a function of the user's that it calls."""
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    if isinstance(statement, ast.Raise) or any(syntax.callee(text, call) in _EXITS for call in calls):
        return True
    called = filter(None, (syntax.definition(text, call) for call in calls if depth < 3))
    return any(_never_returns(text, function.body[-1], depth + 1) for function in called)


@rule(
    "vanished",
    "crash",
    Stage.STALL,
    "Under `record`, a rank's recording just stops, and other ranks outlived it.",
    order=10,
)
def vanished(job: Analysis) -> Explanation | None:
    gone = [rank for rank in job.ranks if rank.vanished]
    rest = [rank for rank in job.ranks if rank.started and not rank.vanished and not rank.finished]
    # A rank that outlived the rest did not end them. It ignored their launcher's SIGTERM, and then got SIGKILL.
    ends = [end.t for rank in rest if (end := rank.run.outcome or rank.exited or rank.stopped)]
    if rest and len(ends) == len(rest):
        gone = [rank for rank in gone if rank.alive <= max(ends) + 2 * SAMPLE_PERIOD]
    if not gone or not rest or any(rank.stopped and rank.stopped.signal == "SIGINT" for rank in rest):
        return None
    ranks, stack = [rank.number for rank in gone], gone[0].last_stack
    return Explanation(
        ranks,
        f"{who(ranks)} ended abruptly, with no exception or signal on record.",
        paragraphs(
            f"Rank {ranks[0]} was last seen here:\n{describe.traceback(stack)}" if stack else "",
            "That is how SIGKILL, a node that fails, or a full disk looks. SIGKILL's usual sender is the out-of-memory "
            "killer. A folder that was copied too early looks the same, and so does a crash in native code if the "
            "program has turned on faulthandler.",
            job.victims(ranks),
        ),
        "look for its exit code in the launcher's output, and for an out-of-memory kill in dmesg or sacct.",
        locate([(ranks, stack)]),
    )
