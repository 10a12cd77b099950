"""A branch, a loop or an `except` in the user's code let some ranks pass by an op."""

import ast
from collections.abc import Iterator

from distdebug.diagnose import branches, describe
from distdebug.diagnose.divergence import Divergence, Side
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.source import Source
from distdebug.diagnose.stacks import fork, visits
from distdebug.recording import events as ev
from distdebug.text import syntax
from distdebug.text.words import capital, who

_SHARE_FAILURE = "let it raise, or all_reduce a 'failed' flag so that every rank skips the same work."


def _caught(side: Side) -> list[ev.Error]:
    """Return the exceptions before a side's op. What that op raised, such as the loss of a peer, is only a result."""
    raised = (event for event in side.first.run.events(ev.Raised) if side.op is None or event.t <= side.op.start)
    errors = [event.error for event in raised if event.where != "thread"]
    return errors or ([side.op.handling] if side.op and side.op.handling else [])


def _handler(source: Source, stack: ev.Stack) -> ev.Frame | None:
    """Return the innermost `except` around any of the user's frames that does not raise again."""
    for frame in reversed(ev.user_frames(stack)):
        for node in reversed(source.enclosing(frame)):
            if isinstance(node, ast.Try) and syntax.block_covers(node.body, frame.line):
                for handler in node.handlers:
                    if not isinstance(handler.body[-1], ast.Raise):
                        return branches.header(source, frame, handler)
    return None


@rule("swallowed-exception", "desync", Stage.DIVERGENCE, "Some ranks caught an exception and skipped work.", order=30)
def swallowed_exception(divergence: Divergence) -> Explanation | None:
    for side, other in divergence.pairs:
        errors = _caught(side)
        # An error that was caught and retried left the counts equal, and explains nothing.
        behind = side.count("backward") < other.count("backward") or side.count("forward") != other.count("forward")
        retried = not behind and not (side.op and side.op.handling) and side.count("backward")
        if len(errors) <= len(_caught(other)) or retried:
            continue
        error = errors[-1]
        handler = _handler(divergence.job.source, error.stack)
        return divergence.explain(
            f"{who(side.ranks)} caught {error.type} and went on without {who(other.ranks)}.",
            f"{capital(who(side.ranks))} raised{describe.at(error.stack)}: {describe.headline(error)}"
            + (f"\n`{handler.code}` at {handler.place} can catch it." if handler else ""),
            _SHARE_FAILURE,
            [(side.ranks, frame) for frame in (handler, describe.innermost(error.stack)) if frame],
            side.ranks,
        )
    return None


@rule(
    "swallowed-exception",
    "desync",
    Stage.DIVERGENCE,
    'If none was recorded but the op is in a `try`, the finding says "perhaps".',
    order=110,
)
def probably_swallowed_exception(divergence: Divergence) -> Explanation | None:
    """Only exceptions that leave a model, a backward or a DataLoader are recorded. Others show in the counts."""
    source = divergence.job.source
    for side, other in divergence.peers:
        handler = _handler(source, other.stack)
        # A `try` around both sides, such as one around the whole program, would have ended this side.
        if handler is None or handler == _handler(source, side.stack) or branches.guard(source, other, side):
            continue
        # A side that is a step behind without having left its loop has not reached the `try` yet.
        below = any(at.file == handler.file and at.line > handler.line for at in fork(side.stack, other.stack)[0][:1])
        if side.forward_count >= other.forward_count or below or branches.loops_left(source, other, side):
            return divergence.explain(
                f"{who(side.ranks)} passed by {describe.place(other.stack)}, perhaps because of an exception.",
                f"None was recorded, but `{handler.code}` at {handler.place} would hide one.",
                f"log what it catches. Then {_SHARE_FAILURE}",
                [(side.ranks, handler)],
            )
    return None


def _left_loop(divergence: Divergence) -> Iterator[tuple[Side, Side, list[tuple[ev.Frame, ast.AST]]]]:
    """Yield a side that is still in some loops, the side that has left them, and those loops."""
    source = divergence.job.source
    for inside, left in divergence.peers:
        # If the op is under an `if` within the loop, that may be why one side came to it less often.
        _, innermost = next(branches.blocks_around(source, inside, left), (None, None))
        by_branch = isinstance(innermost, ast.If) and inside.forward_count == left.forward_count
        if (
            not by_branch
            and _visits(left, inside) < _visits(inside, inside)
            and (loops := branches.loops_left(source, inside, left))
        ):
            yield inside, left, loops
            return


def _visits(side: Side, at: Side) -> int:
    """Count a side's ops from the line that `at` is on. An extra op elsewhere leaves these equal."""
    return visits(side.first, at.op) if at.op else 0


def _less_often(inside: Side, left: Side) -> str:
    return f"{who(left.ranks)} came to {describe.place(inside.stack)} less often than {who(inside.ranks)}."


@rule("early-break", "desync", Stage.DIVERGENCE, "Some ranks left a loop that has a `break` or `return`.", order=130)
def early_break(divergence: Divergence) -> Explanation | None:
    for inside, left, loops in _left_loop(divergence):
        for loop, node in loops:
            for test in branches.jumps(divergence.job.source, loop, node, (ast.Break, ast.Return)):
                return divergence.explain(
                    f"{who(left.ranks)} left the loop at {loop.place} before {who(inside.ranks)}.",
                    f"{capital(who(left.ranks))} {divergence.doing(left)}. Either `{test.code}` at {test.place} ended "
                    f"the loop, which each rank decides alone, or `{loop.code}` is shorter there.",
                    "all_reduce the value that the test reads, so that all leave together; and compare the lengths.",
                    [(left.ranks, test), (left.ranks, loop)],
                )
    return None


@rule("skipped-iteration", "desync", Stage.DIVERGENCE, "Some ranks left a loop that has a `continue`.", order=130)
def skipped_iteration(divergence: Divergence) -> Explanation | None:
    for inside, left, _ in _left_loop(divergence):
        for test in branches.skips_around(divergence.job.source, inside.stack):
            return divergence.explain(
                _less_often(inside, left),
                f"{capital(who(left.ranks))} {divergence.doing(left)}. `{test.code}` at {test.place} can skip an "
                "iteration, and each rank decides alone.",
                "all_reduce the decision to skip, or take part with a value that counts for nothing.",
                [(left.ranks, test)],
            )
    return None


@rule("uneven-loop", "desync", Stage.DIVERGENCE, "A loop ran longer on some ranks.", order=130)
def uneven_loop(divergence: Divergence) -> Explanation | None:
    for inside, left, loops in _left_loop(divergence):
        within = ", within ".join(f"`{loop.code}` at {loop.place}" for loop, _ in loops[:2])
        joinable = inside.call.issuer is ev.Issuer.DDP and len(loops) == 1
        return divergence.explain(
            _less_often(inside, left),
            f"{capital(who(left.ranks))} {divergence.doing(left)}, while {who(inside.ranks, 'is', 'are')} still in "
            f"{within}.",
            "make every rank start and end the loop at the same step, also after resuming from a checkpoint"
            + (", or wrap it in `with model.join():`." if joinable else "."),
            [(inside.ranks, loop) for loop, _ in loops[:2]],
        )
    return None


@rule(
    "conditional-collective",
    "desync",
    Stage.DIVERGENCE,
    "Or it is under another `if` that only some ranks entered.",
    order=140,
)
def conditional_collective(divergence: Divergence) -> Explanation | None:
    # The program's own op is likelier to be the conditional one than DDP's or FSDP's.
    candidates = sorted(divergence.peers_now_and_earlier(), key=lambda each: (each[2] or 0, each[0].in_wrapper))
    for side, other, order in candidates:
        if side.op and (guard := branches.guard(divergence.job.source, side, other)):
            return _explain_condition(divergence, side, other, guard, order)
    return None


@rule(
    "conditional-collective",
    "desync",
    Stage.DIVERGENCE,
    "The op is under a test of the rank.",
    order=65,
)
def collective_for_some_ranks(divergence: Divergence) -> Explanation | None:
    """An op that the source keeps to some ranks is the fault, even if the others have since run more of a loop."""
    source = divergence.job.source
    for side, other in divergence.peers:
        if side.op is None or side.in_model or not (guard := branches.guard(source, side, other)):
            continue
        # With an `else`, or if this line has worked before, the other ranks have a call of their own to match it.
        has_else = getattr(syntax.statement_at(source.text(guard), guard.line), "orelse", None)
        earlier = (op for op in side.first.run.ops if op.end and op.start < side.op.start)
        has_worked = side.stack in side.first.run.dropped_ops or any(op.stack == side.stack for op in earlier)
        if branches.is_by_rank(source, guard) and not (has_else or has_worked):
            return _explain_condition(divergence, side, other, guard, None)
    return None


def _explain_condition(
    divergence: Divergence, side: Side, other: Side, guard: ev.Frame, order: int | None
) -> Explanation:
    source, place = divergence.job.source, describe.place(side.stack)
    call, by_rank = branches.framework_call(source, side.stack), branches.is_by_rank(source, guard)
    reached = f"called `{call}` at {place}" if call else f"reached {side.call.op} at {place}"
    needs = f"`{call}` issues {side.call.op}, which needs every rank of its group. " * bool(call)
    # Of two equal sides, one that came through a test of its rank is at fault, unless the other did too.
    is_tie = len(divergence.sides) == 2 and len(side.ranks) == len(other.ranks)
    body = getattr(syntax.statement_at(source.text(guard), guard.line), "body", [None])
    is_exit = isinstance(body[-1], (ast.Continue, ast.Return))  # then the ranks that left are as likely to be wrong
    breaks_tie = is_tie and by_rank and not is_exit and not (other.op and branches.guard(source, other, side))
    return divergence.explain(
        f"{who(side.ranks)} {reached}, and {who(other.ranks)} did not.",
        f"{needs}{branches.depends_on(guard).strip()} {capital(who(other.ranks))} {divergence.doing(other)}.",
        _make_unconditional(side.call, bool(call), by_rank=by_rank),
        [(side.ranks, guard)],
        culprits=side.ranks if breaks_tie else None,
        order=order,
    )


def _make_unconditional(call: ev.Call, through_framework: bool, *, by_rank: bool) -> str:
    if call.role is ev.Role.METRIC:
        return "log it on every rank; or, to log one rank's value, pass rank_zero_only=True in place of sync_dist=True."
    if through_framework and call.op == "barrier":
        how = ""
    elif not call.is_direct or through_framework:
        how = ", and keep only the use of its result under the condition" * by_rank
    elif call.reduce in ("SUM", "AVG") and call.op != "barrier":
        how = ", with zeros if it has nothing to add"
    else:
        how = ", also those that only send or only receive" * (call.root is not None)
    # Ranks cannot agree on a test of their own numbers.
    agree = ", or all_reduce what the test reads so that all decide alike" * (not by_rank)
    return f"have every rank make the call{how}{agree}."
