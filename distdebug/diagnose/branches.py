"""Finds the branches and loops in the user's source by which one side came to an op that the other passed by."""

import ast
from collections.abc import Iterator

from distdebug.diagnose.divergence import Divergence, Side
from distdebug.diagnose.findings import Place
from distdebug.diagnose.source import Source
from distdebug.diagnose.stacks import fork, forwards, visits
from distdebug.recording.events import Frame, Stack, user_frames
from distdebug.text import syntax
from distdebug.text.words import capital, shorten, who

_WIDTH = 70
_JUMPS = (ast.Continue, ast.Break, ast.Return)
_ONE_RANK_DECORATORS = {"rank_zero_only", "on_process", "on_local_process"}
_ONE_RANK_DECORATORS |= {"on_main_process", "on_local_main_process", "on_last_process"}
"""Lightning's and accelerate's ways to write `if rank == 0`."""


def header(source: Source, frame: Frame, node: ast.stmt | ast.ExceptHandler) -> Frame:
    """Return the first line of a statement in a frame's file, short enough to quote in a sentence."""
    return source.line(frame, node.lineno, _WIDTH)


def blocks_around(source: Source, side: Side, other: Side) -> Iterator[tuple[Frame, ast.AST]]:
    """Yield the `if`s and loops that `side` is in and `other` is not, innermost first."""
    frames, theirs = fork(side.stack, other.stack)
    for frame in reversed(frames):
        beside = theirs if theirs and frame is frames[0] and theirs.file == frame.file else None
        for node in reversed(source.enclosing(frame)):
            block = _block_with(node, frame.line)
            if block and not (beside and syntax.block_covers(block, beside.line)):
                yield frame, node


def _block_with(node: ast.AST, line: int) -> list[ast.stmt]:
    if isinstance(node, ast.If) and syntax.is_condition(node):
        return next((block for block in (node.body, node.orelse) if syntax.block_covers(block, line)), [])
    return [node] if isinstance(node, syntax.LOOPS) else []


def _early_exits(source: Source, side: Side, other: Side) -> Iterator[tuple[Frame, ast.If]]:
    """Yield each `if ...: return` and `if ...: continue` above `side`'s lines, by which `other` may have left."""
    frames, theirs = fork(side.stack, other.stack)
    for frame in reversed(frames):
        # A rank that is still in this function has not returned from it.
        jumps = (ast.Continue,) if frame is frames[0] and theirs else (ast.Continue, ast.Return)
        for earlier in reversed(syntax.statements_before(source.text(frame), frame.line)):
            if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], jumps):
                yield frame, earlier


def guard(source: Source, side: Side, other: Side) -> Frame | None:
    """Return the `if` that let only `side` through. Of several, one that tests the rank is the likeliest."""
    found = [(frame, node) for frame, node in blocks_around(source, side, other) if isinstance(node, ast.If)]
    found += _early_exits(source, side, other)
    if len(found) > 1:
        found.sort(key=lambda each: not source.reads_rank(each[0], each[1].test))
    by_rank = found and source.reads_rank(found[0][0], found[0][1].test)
    decorator = None if by_rank else _decorator(source, fork(side.stack, other.stack)[0])
    return decorator or (header(source, *found[0]) if found else None)


def _decorator(source: Source, frames: Stack) -> Frame | None:
    """Return the decorator by which a framework runs one of these frames' functions on one rank only."""
    for frame in reversed(frames):
        for line, name in syntax.decorators(source.text(frame), frame.line):
            if name in _ONE_RANK_DECORATORS:
                return source.line(frame, line, _WIDTH)
    return None


def is_by_rank(source: Source, guard: Frame) -> bool:
    """Whether a line that `guard` returned decides by the rank, and not by the data."""
    statement = syntax.statement_at(source.text(guard), guard.line)
    return source.reads_rank(guard, statement.test) if isinstance(statement, ast.If) else guard.code.startswith("@")


def conditions(source: Source, stack: Stack) -> Iterator[tuple[Frame, ast.expr]]:
    """Yield each line, with its test, that decides whether a stack's lines are reached. The innermost comes first."""
    for frame in reversed(user_frames(stack)):
        around = reversed(source.enclosing(frame))
        before = reversed(syntax.statements_before(source.text(frame), frame.line))
        tests = [it for it in around if isinstance(it, ast.If) and _block_with(it, frame.line)]
        tests += [it for it in before if isinstance(it, ast.If) and isinstance(it.body[-1], _JUMPS)]
        yield from ((header(source, frame, it), it.test) for it in tests)


def rank_guard(source: Source, stack: Stack) -> Frame | None:
    """Return the line that lets only some ranks come to a stack's lines, if the source shows one."""
    by_rank = (line for line, test in conditions(source, stack) if source.reads_rank(line, test))
    return next(by_rank, None) or _decorator(source, user_frames(stack))


def framework_call(source: Source, stack: Stack) -> str:
    """Return the function of a library that the user's innermost line called, unless that is torch's."""
    depth = max((depth for depth, frame in enumerate(stack) if frame.user), default=len(stack))
    if below := [frame for frame in stack[depth + 1 :] if not frame.file.startswith("torch/")]:
        text = source.text(stack[depth])
        calls = [node for node in source.statement(stack[depth]).nodes if isinstance(node, ast.Call)]
        named = {syntax.callee(text, call): ast.unparse(call.func) for call in calls}
        return next((shorten(named[frame.function], _WIDTH) for frame in below if frame.function in named), "")
    return ""


def depends_on(condition: Frame | None) -> str:
    return f" It depends on `{condition.code}` at {condition.place}." if condition else ""


def guards(divergence: Divergence) -> tuple[str, list[Place]]:
    """Return sentences that name the `if` of each side, to append to a paragraph, and their lines."""
    source = divergence.job.source
    found = [(side.ranks, at) for side, other in divergence.pairs if (at := guard(source, side, other))]
    if len(found) == 2 and found[0][1] == found[1][1]:
        return f" They parted at `{found[0][1].code}` at {found[0][1].place}.", found
    stacks = {tuple(side.ranks): side.stack for side, _ in divergence.pairs}
    ways = ((ranks, "the `else` of " * _is_in_else(source, stacks[tuple(ranks)], at), at) for ranks, at in found)
    return "".join(f" {capital(who(it))} came through {way}`{at.code}` at {at.place}." for it, way, at in ways), found


def _is_in_else(source: Source, stack: Stack, test: Frame) -> bool:
    return any(
        isinstance(node, ast.If) and node.lineno == test.line and syntax.block_covers(node.orelse, frame.line)
        for frame in user_frames(stack)
        if frame.file == test.file
        for node in source.enclosing(frame)
    )


def jumps(source: Source, frame: Frame, loop: ast.AST, kinds: tuple[type[ast.stmt], ...]) -> list[Frame]:
    """Return the `if` or `except` that leads to each such jump in a loop, or else the jump itself."""
    found = []
    for node in syntax.within(loop, into_loops=False):
        if isinstance(node, kinds):
            around = syntax.enclosing(source.text(frame), node.lineno)
            tests = [it for it in around[around.index(loop) :] if isinstance(it, (ast.If, ast.ExceptHandler))]
            found.append(header(source, frame, tests[-1] if tests else node))
    return found


def skips_around(source: Source, stack: Stack) -> list[Frame]:
    """Return the tests that lead to a `continue` in the loops around a stack's lines."""
    return [
        skip
        for frame in reversed(user_frames(stack))
        for node in reversed(source.enclosing(frame))
        if isinstance(node, syntax.LOOPS)
        for skip in jumps(source, frame, node, (ast.Continue,))
    ]


def loops_left(source: Source, side: Side, other: Side) -> list[tuple[Frame, ast.AST]]:
    """Return the loops that `side` is still in, and that `other` has run and left, innermost first."""
    if side.op is None or not visits(other.first, side.op):
        return []
    # A loop over layers is part of one step, and nobody has left it early.
    around = ((frame, node) for frame, node in blocks_around(source, side, other) if frame not in forwards(side.stack))
    return [(header(source, frame, node), node) for frame, node in around if isinstance(node, syntax.LOOPS)]
