"""The user's source shows how some ranks came to an op that the others passed by."""

import ast
from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.findings import Place
from distdebug.diagnose.partings import fork, lines
from distdebug.diagnose.split import Reason, Side, Split
from distdebug.recording import events as ev
from distdebug.text import syntax
from distdebug.text.words import capital, shorten, who


def frame_at(split: Split, frame: ev.Frame, node: ast.stmt | ast.ExceptHandler) -> ev.Frame:
    code = split.source(frame).split("\n")[node.lineno - 1 : node.lineno]
    return ev.Frame(frame.file, node.lineno, frame.function, shorten("".join(code).strip(), 70), user=True)


def _only_around(split: Split, side: Side, other: Side) -> Iterator[tuple[ev.Frame, ast.AST]]:
    """The statements around `side`'s line that `other` is outside of, innermost first."""
    frames, theirs = fork(side.stack, other.stack)
    for frame in reversed(frames):
        beside = theirs is not None and frame is frames[0] and theirs.file == frame.file
        for node in reversed(syntax.enclosing(split.source(frame), frame.line)):
            block = _branch(node, frame.line)
            if block and not (beside and theirs and syntax.block_covers(block, theirs.line)):
                yield frame, node


def _branch(node: ast.AST, line: int) -> list[ast.stmt]:
    if isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test):
        return next((block for block in (node.body, node.orelse) if syntax.block_covers(block, line)), [])
    return [node] if isinstance(node, syntax.LOOPS) else []


def _exits_before(split: Split, side: Side, other: Side) -> Iterator[ev.Frame]:
    """The `if ...: return` and `if ...: continue` above `side`'s lines, by which `other` may have left."""
    frames, theirs = fork(side.stack, other.stack)
    for frame in reversed(frames):
        # A rank that is still in this function has not returned from it.
        jumps = (ast.Continue,) if frame is frames[0] and theirs else (ast.Continue, ast.Return)
        for earlier in reversed(syntax.statements_before(split.source(frame), frame.line)):
            if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], jumps):
                yield frame_at(split, frame, earlier)


def guard_of(split: Split, side: Side, other: Side) -> ev.Frame | None:
    """The `if` that let only `side` through. One that tests the rank is the likeliest."""
    found = [frame_at(split, f, node) for f, node in _only_around(split, side, other) if isinstance(node, ast.If)]
    found += _exits_before(split, side, other)
    on_rank = (at for at in found if any(word in at.code.lower() for word in ("rank", "main", "master")))
    return next(on_rank, found[0] if found else None)


def guards(split: Split) -> list[Place]:
    return [(side.ranks, guard) for side, other in split.pairs if (guard := guard_of(split, side, other))]


def branches_taken(found: list[Place]) -> str:
    """Sentences to append. Where both sides are in branches of one `if`, it is named once."""
    if len(found) == 2 and found[0][1] == found[1][1]:
        return f" They parted at `{found[0][1].code}` at {found[0][1].place}."
    return "".join(f" {capital(who(ranks))} came through `{at.code}` at {at.place}." for ranks, at in found)


def _jumps(split: Split, frame: ev.Frame, loop: ast.AST, kinds: tuple[type[ast.stmt], ...]) -> list[ev.Frame]:
    """The `if` and `except` lines, or else the jumps themselves, that leave or cut short this loop."""
    found = []
    for node in syntax.within(loop, into_loops=False):
        if isinstance(node, kinds):
            around = syntax.enclosing(split.source(frame), node.lineno)
            tests = [
                n
                for n in around
                if isinstance(n, (ast.If, ast.ExceptHandler)) and n.lineno > getattr(loop, "lineno", 0)
            ]
            found.append(frame_at(split, frame, tests[-1] if tests else node))
    return found


def skips_around(split: Split, stack: ev.Stack) -> list[ev.Frame]:
    """The tests that lead to a `continue` in the loops around a stack's lines."""
    return [
        skip
        for frame in reversed(ev.user_frames(stack))
        for node in reversed(syntax.enclosing(split.source(frame), frame.line))
        if isinstance(node, syntax.LOOPS)
        for skip in _jumps(split, frame, node, (ast.Continue,))
    ]


def _loops_left(split: Split, side: Side, other: Side) -> list[tuple[ev.Frame, ast.AST]]:
    """The loops that `side` is still in and `other` has run but is not in, innermost first."""
    if side.op is None or not any(lines(op) == lines(side.op) for op in other.first.run.ops):
        return []
    # A loop over layers is part of one step, and nobody has left it early.
    around = ((frame, node) for frame, node in _only_around(split, side, other) if frame.function != "forward")
    return [(frame_at(split, frame, node), node) for frame, node in around if isinstance(node, syntax.LOOPS)]


def loop_left(split: Split, side: Side, other: Side) -> tuple[ev.Frame, ast.AST] | None:
    return next(iter(_loops_left(split, side, other)), None)


def left_out_of_cell(split: Split) -> Reason | None:
    for idle, active in split.pairs:
        if idle.first.number not in split.job.recording.run.ranks and active.op:
            return Reason(
                "ranks-left-out",
                f"{who(active.ranks, 'needs', 'need')} {who(idle.ranks)}, which did not run this cell.",
                f"{active.op.call.op} completes only when the other ranks of its group call it too.",
                "run the cell on all ranks, with a plain `%%ranks`.",
                culprits=active.ranks,
            )
    return None


def loop(split: Split) -> Reason | None:
    for inside, left in split.pairs:
        loops = _loops_left(split, inside, left)
        if not loops or _skips_by_branch(split, inside, left):
            continue
        gone = f"{capital(who(left.ranks))} {split.doing(left)}"
        less_often = f"{who(left.ranks)} came to {_line(inside)} less often than {who(inside.ranks)}."
        for header, node in loops:
            if exits := _jumps(split, header, node, (ast.Break, ast.Return)):
                return Reason(
                    "early-break",
                    f"{who(left.ranks)} left the loop at {header.place} before {who(inside.ranks)}.",
                    f"{gone}. Either `{exits[0].code}` at {exits[0].place} ended the loop, which each rank decides "
                    f"alone, or `{header.code}` is shorter there.",
                    "all_reduce the value that the test reads, so that all leave together; and compare the lengths.",
                    [(left.ranks, exits[0]), (left.ranks, header)],
                )
        if skips := skips_around(split, inside.stack):
            return Reason(
                "skipped-iteration",
                less_often,
                f"{gone}. `{skips[0].code}` at {skips[0].place} can skip an iteration, and each rank decides alone.",
                "all_reduce the decision to skip, or take part with a value that counts for nothing.",
                [(left.ranks, skips[0])],
            )
        headers = [header for header, _ in loops[:2]]
        within = ", within ".join(f"`{header.code}` at {header.place}" for header in headers)
        joinable = inside.purpose.startswith("DDP") and len(headers) == 1
        return Reason(
            "uneven-loop",
            less_often,
            f"{gone}, while {who(inside.ranks, 'is', 'are')} still in {within}.",
            "make every rank start and end the loop at the same step, also after resuming from a checkpoint"
            + (", or wrap it in `with model.join():`." if joinable else "."),
            [(inside.ranks, header) for header in headers],
        )
    return None


def _skips_by_branch(split: Split, inside: Side, left: Side) -> bool:
    """Within the loop, the op is under an `if` that may be why `left` came to it less often."""
    innermost = next(_only_around(split, inside, left), (None, None))[1]
    return isinstance(innermost, ast.If) and len(inside.forwards) == len(left.forwards)


def _line(side: Side) -> str:
    return describe.place(side.stack)


def branch(split: Split) -> Reason | None:
    for side, other in sorted(split.pairs, key=lambda pair: bool(pair[0].purpose.startswith(("DDP", "FSDP")))):
        if side.op and (guard := guard_of(split, side, other)):
            return Reason(
                "conditional-collective",
                f"{who(side.ranks)} reached {side.op.call.op} at {_line(side)}, and {who(other.ranks)} did not.",
                f"It depends on `{guard.code}` at {guard.place}. {capital(who(other.ranks))} {split.doing(other)}.",
                "have every rank make the call, with zeros if it has nothing to add, or make the test the same on all.",
                [(side.ranks, guard)],
            )
    return None
