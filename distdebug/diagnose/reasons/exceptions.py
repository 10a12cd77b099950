"""An exception made some ranks skip work, and the program caught it."""

import ast

from distdebug.diagnose import describe
from distdebug.diagnose.findings import Place
from distdebug.diagnose.partings import fork
from distdebug.diagnose.reasons import control
from distdebug.diagnose.split import Reason, Side, Split
from distdebug.recording import events as ev
from distdebug.text import syntax
from distdebug.text.words import capital, who

_HINT = "let it raise, or all_reduce a 'failed' flag so that every rank skips the same work."


def _caught(side: Side) -> list[ev.Error]:
    """Before its op, since what that op raised, such as the loss of a peer, is a result and not a cause."""
    raised = (event for event in side.first.run.raised if side.op is None or event.t <= side.op.start)
    errors = [event.error for event in raised if event.where != "thread"]
    return errors or ([side.op.handling] if side.op and side.op.handling else [])


def _handler(split: Split, stack: ev.Stack) -> ev.Frame | None:
    """The innermost `except` around any of the user's frames that does not raise again."""
    for frame in reversed(ev.user_frames(stack)):
        for node in reversed(syntax.enclosing(split.source(frame), frame.line)):
            if isinstance(node, ast.Try) and syntax.block_covers(node.body, frame.line):
                for handler in node.handlers:
                    if not isinstance(handler.body[-1], ast.Raise):
                        return control.frame_at(split, frame, handler)
    return None


def swallowed(split: Split) -> Reason | None:
    for side, other in split.pairs:
        errors = _caught(side)
        if len(errors) <= len(_caught(other)):
            continue
        error = errors[-1]
        handler = _handler(split, error.stack)
        # An error that was caught and retried left the counts equal, and explains nothing.
        behind = side.count("backward") < other.count("backward") or side.count("forward") != other.count("forward")
        if not behind and not (side.op and side.op.handling) and side.count("backward"):
            continue
        frames = (handler, describe.innermost(error.stack))
        telling: list[Place] = [(side.ranks, frame) for frame in frames if frame]
        return Reason(
            "swallowed-exception",
            f"{who(side.ranks)} caught {error.type} and went on without {who(other.ranks)}.",
            f"{capital(who(side.ranks))} raised{describe.at(error.stack)}: {describe.headline(error)}"
            + (f"\n`{handler.code}` at {handler.place} can catch it." if handler else ""),
            _HINT,
            telling,
            side.ranks,
        )
    return None


def probably_swallowed(split: Split) -> Reason | None:
    """Only exceptions that leave a model, a backward or a DataLoader are recorded. Others show in the counts."""
    for side, other in split.pairs:
        handler = _handler(split, other.stack)
        # A `try` around both sides, such as one around all of main, would have ended this side.
        if handler is None or handler == _handler(split, side.stack) or control.guard_of(split, other, side):
            continue
        # A side that is a step behind without having left its loop has not reached the `try` yet.
        below = any(
            frame.file == handler.file and frame.line > handler.line for frame in fork(side.stack, other.stack)[0][:1]
        )
        if len(side.forwards) < len(other.forwards) and not (below or control.loop_left(split, other, side)):
            continue
        return Reason(
            "swallowed-exception",
            f"{who(side.ranks)} passed by {describe.place(other.stack)}, perhaps because of an exception.",
            f"None was recorded, but `{handler.code}` at {handler.place} would hide one.",
            "log what it catches. Then " + _HINT,
            [(side.ranks, handler)],
        )
    return None
