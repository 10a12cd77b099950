"""Collectives that match in every argument, and so complete, but combine the wrong things.

Ranks with different roles may call matching collectives from different lines, so each rule here needs evidence.
"""

import ast
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby, islice

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.diagnose.partings import fork, is_collective, lines, partings
from distdebug.diagnose.split import Split
from distdebug.recording.events import Frame
from distdebug.recording.ops import Op
from distdebug.text import syntax
from distdebug.text.words import paragraphs, who

_JUMPS = (ast.Continue, ast.Break, ast.Return)


def find(job: Analysis) -> Iterator[Finding]:
    for rule in (_keys, _lines, _layouts):
        if finding := rule(job):
            yield finding


def _warning(split: Split, rule: str, summary: str, why: str, hint: str) -> Finding:
    rows = [describe.op_row(side.ranks, side.op) for side in split.sides if side.op]
    where = locate([(side.ranks, side.stack) for side in split.sides])
    return Finding(
        "desync", rule, "warning", split.culprits, summary, paragraphs(describe.table(rows), why), hint, where
    )


def _split(job: Analysis, slot: dict[int, Op], key: Callable[[Op], Hashable]) -> Split:
    return Split.of(job, dict(slot), key)


def _keys(job: Analysis) -> Finding | None:
    """One loop over a mapping, whose keys come in another order on some ranks."""
    if not any(op.key for slot in job.slots() for op in islice(slot.values(), 1)):
        return None
    for _, run in groupby(filter(is_collective, job.slots()), key=lambda slot: _loop_of(job, slot)):
        slots = [slot for slot in run if all(op.key for op in slot.values())]
        for slot in slots:
            if len({op.key for op in slot.values()}) == 1:
                continue
            split = _split(job, slot, lambda op: op.key)
            odd, rest = split.odd, split.rest
            ours, theirs = ({each[side.ranks[0]].key for each in slots} for side in (odd, rest))
            # Keys that no other rank has, such as the names of a rank's own files, are no evidence.
            if odd.op and rest.op and (odd.op.key in theirs or rest.op.key in ours):
                return _warning(
                    split,
                    "different-keys",
                    f"{odd.op.call.op} combined {odd.op.key} on {who(odd.ranks)} "
                    f"with {rest.op.key} on {who(rest.ranks)}.",
                    "The loop visits its keys in a different order on these ranks, and collectives pair up by order.",
                    "loop over sorted(...) keys, and give every rank the same ones.",
                )
    return None


def _loop_of(job: Analysis, slot: dict[int, Op]) -> Hashable:
    """Equal for consecutive ops from one line with no training or loading between them."""
    op = slot[min(slot)]
    return (
        op.group.id,
        lines(op),
        bisect_left(job.ranks[op.rank].run.steps, op.start, key=lambda step: step.t),
    )


def _lines(job: Analysis) -> Finding | None:
    for slot in partings(job):
        split = _split(job, slot, lines)
        odd, rest = split.odd.op, split.rest.op
        if odd and rest and odd.call.op in ("all_reduce", "all_gather", "reduce_scatter"):
            ours, theirs = fork(odd.stack, rest.stack)
            if ours and theirs and _are_two_steps(split.source(theirs), ours[0], theirs):
                return _warning(
                    split,
                    "different-lines",
                    f"{odd.call.op} combined {ours[0].place} on {who(split.odd.ranks)} "
                    f"with {theirs.place} on {who(split.rest.ranks)}.",
                    "At other times all ranks are at one of these lines together. The shapes match, so nothing "
                    "failed, but the result mixes two different values.",
                    "run both calls on every rank, with zeros where a rank has nothing to add.",
                )
    return None


def _are_two_steps(source: str, one: Frame, other: Frame) -> bool:
    """Whether two lines are separate steps of the same code, as opposed to two ways of doing one step."""
    if one.file != other.file or one.function != other.function or one.code == other.code:
        return False
    paths = [syntax.enclosing(source, frame.line) for frame in (one, other)]
    common = [node for node in paths[0] if node in paths[1]] or [ast.Pass()]
    own = [node for path in paths for node in path if node not in common]
    # An `else`, an `except`, a branch that jumps away, and a loop's last word ("I am done") are all ways to
    # take part on purpose with another value.
    if any(isinstance(node, (*syntax.LOOPS, ast.ExceptHandler)) for node in own):
        return False
    if any(isinstance(node, ast.If) and isinstance(node.body[-1], _JUMPS) for node in own):
        return False
    body = common[-1].body if isinstance(common[-1], ast.If) else []
    if syntax.block_covers(body, one.line) != syntax.block_covers(body, other.line):
        return False
    values = [_first_argument(path) for path in paths]
    return values[0] != values[1] and not any("zero" in value or "dummy" in value for value in values)


def _first_argument(path: list[ast.AST]) -> str:
    calls = [node for node in path if isinstance(node, ast.Call) and node.args]
    return ast.unparse(calls[0].args[0]) if calls else ""


def _layouts(job: Analysis) -> Finding | None:
    """The same number of elements in different shapes. A flat view of another rank's tensor is fine."""

    def layout(op: Op) -> tuple[int, ...]:
        return tuple(size for shape in op.call.shapes[:1] for size in shape if size != 1)

    for slot in job.differing_slots:
        first = next(iter(slot.values()))
        if (
            len({op.call.dtype for op in slot.values()}) > 1
            or first.call.op == "all_to_all"
            or first.channel.any_source
            or first.call.purpose
        ):
            continue
        if len({layout(op) for op in slot.values() if len(layout(op)) > 1}) > 1 and len(set(first.call.sizes)) == 1:
            split = _split(job, slot, layout)
            shapes = [describe.tensors(side.op.call) for side in (split.odd, split.rest) if side.op]
            return _warning(
                split,
                "different-shape",
                f"{who(split.odd.ranks)} gave {first.call.op} {shapes[0]}, and {who(split.rest.ranks)} {shapes[1]}.",
                "The sizes are equal, so it completed, but elements from different positions were paired.",
                "give the tensor the same shape on every rank.",
            )
    return None
