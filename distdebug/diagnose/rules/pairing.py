"""Collectives that completed, or were never waited for, but did not combine what they should.

Ranks with different roles may call matching collectives from different lines, so each rule here needs evidence.
"""

import ast
from bisect import bisect_left
from collections.abc import Hashable
from itertools import groupby, islice

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.divergence import Divergence, finished_without
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.source import Source
from distdebug.diagnose.stacks import fork, is_collective, lines, off_shared_line
from distdebug.recording.events import Frame
from distdebug.recording.ops import Op, Slot
from distdebug.text import syntax
from distdebug.text.words import minority, paragraphs, who

_JUMPS = (ast.Continue, ast.Break, ast.Return)
_WITHOUT_DATA = {f"{new}{fill}{like}" for new in ("", "new_") for fill in ("zeros", "empty") for like in ("", "_like")}


def _explain(divergence: Divergence, summary: str, why: str, hint: str) -> Explanation:
    table = describe.table([describe.op_row(side.ranks, side.op) for side in divergence.sides if side.op])
    where = locate([(side.ranks, side.stack) for side in divergence.sides])
    return Explanation(divergence.culprits, summary, paragraphs(table, why), hint, where)


@rule(
    "different-keys",
    "desync",
    Stage.FINISHED,
    "A loop over a mapping issued its collectives in a different key order on some ranks.",
    severity="warning",
)
def different_keys(job: Analysis) -> Explanation | None:
    if not any(op.key for slot in job.slots() for op in islice(slot.values(), 1)):
        return None
    for _, run in groupby(filter(is_collective, job.slots()), key=lambda slot: _loop_of(job, slot)):
        slots = [slot for slot in run if all(op.key for op in slot.values())]
        for slot in (slot for slot in slots if len({op.key for op in slot.values()}) > 1):
            divergence = Divergence.of(job, slot, lambda op: op.key)
            odd, rest = divergence.ops[0], divergence.ops[-1]
            # Keys that no other rank has, such as the names of a rank's own files, are no evidence.
            if any(odd.key == each[rest.rank].key or rest.key == each[odd.rank].key for each in slots):
                return _explain(
                    divergence,
                    f"{odd.call.op} combined {odd.key} on {who(divergence.odd.ranks)} "
                    f"with {rest.key} on {who(divergence.rest.ranks)}.",
                    "The loop visits its keys in a different order on these ranks, and collectives pair up by order.",
                    "loop over sorted(...) keys, and give every rank the same ones.",
                )
    return None


def _loop_of(job: Analysis, slot: Slot) -> Hashable:
    """Return a key that is equal for consecutive ops from one line with no training or loading between them."""
    op = slot[min(slot)]
    return op.group.id, lines(op), bisect_left(job.ranks[op.rank].run.steps, op.start, key=lambda step: step.t)


@rule(
    "different-lines",
    "desync",
    Stage.FINISHED,
    "A rank left a line that all ranks otherwise share, and paired with another of the same shape. The two branches "
    "of an `if`/`else`, and a tensor of zeros, are taken to be deliberate.",
    severity="warning",
)
def different_lines(job: Analysis) -> Explanation | None:
    for slot in off_shared_line(job):
        divergence = Divergence.of(job, slot, lines)
        odd, rest = divergence.odd, divergence.rest
        ours, theirs = fork(odd.stack, rest.stack)
        combines = odd.call.op in ("all_reduce", "all_gather", "reduce_scatter")
        if combines and ours and theirs and _are_two_steps(job.source, ours[0], theirs):
            filler = "zeros" if odd.call.reduce in ("SUM", "AVG") else "a value that counts for nothing"
            return _explain(
                divergence,
                f"{odd.call.op} combined {ours[0].place} on {who(odd.ranks)} with {theirs.place} on {who(rest.ranks)}.",
                "At other times all ranks are at one of these lines together. The shapes match, so nothing "
                "failed, but the result mixes two different values.",
                f"run both calls on every rank, with {filler} where a rank has nothing to add.",
            )
    return None


def _are_two_steps(source: Source, one: Frame, other: Frame) -> bool:
    """Whether two lines are separate steps of the same code, as opposed to two ways of doing one step."""
    if one.file != other.file or one.function != other.function:
        return False
    paths = [source.enclosing(one), source.enclosing(other)]
    common = [node for node in paths[0] if node in paths[1]] or [ast.Pass()]
    own = [node for path in paths for node in path if node not in common]
    # An `else`, an `except`, a branch that jumps away, and a call after a loop ("I am done") are all ways to
    # take part on purpose with another value.
    if any(isinstance(node, (*syntax.LOOPS, ast.ExceptHandler)) for node in own):
        return False
    if any(isinstance(node, ast.If) and isinstance(node.body[-1], _JUMPS) for node in own):
        return False
    body = common[-1].body if isinstance(common[-1], ast.If) else []
    if syntax.block_covers(body, one.line) != syntax.block_covers(body, other.line):
        return False
    calls = [next((node for node in path if isinstance(node, ast.Call) and node.args), None) for path in paths]
    if calls[0] is None or calls[1] is None:
        return calls[0] is not calls[1]
    values = [*calls[0].args, *calls[1].args]
    same_value = ast.dump(calls[0].args[0]) == ast.dump(calls[1].args[0])
    return not same_value and not any(_is_placeholder(source.text(one), value) for value in values)


def _is_placeholder(text: str, value: ast.expr, depth: int = 0) -> bool:
    """Whether an expression is a tensor of zeros, or a variable that never holds anything else."""
    match value:
        case ast.Call(func=ast.Attribute(attr="to" | "cuda" | "clone" | "float" | "long", value=tensor)):
            return _is_placeholder(text, tensor, depth)
        case ast.Call():
            name = syntax.callee(text, value)
            numbers = [
                it for data in value.args[:1] for it in ast.walk(data) if isinstance(it, (ast.Name, ast.Constant))
            ]
            all_zero = bool(numbers) and all(getattr(number, "value", None) == 0 for number in numbers)
            return name in _WITHOUT_DATA or name == "zero_" or (name == "tensor" and all_zero)
        case (
            ast.BinOp(op=ast.Mult(), left=ast.Constant(value=0)) | ast.BinOp(op=ast.Mult(), right=ast.Constant(value=0))
        ):
            return True
        case ast.Name() | ast.Attribute() if depth < 3:
            values = syntax.values_of(text, value)
            return bool(values) and all(each is not None and _is_placeholder(text, each, depth + 1) for each in values)
    return False


@rule(
    "different-shape",
    "desync",
    Stage.FINISHED,
    "Tensors of one size but different shapes were combined. A flat view of another rank's tensor is allowed.",
    severity="warning",
)
def different_layouts(job: Analysis) -> Explanation | None:
    def layout(op: Op) -> tuple[int, ...]:
        return tuple(size for shape in op.call.shapes[:1] for size in shape if size != 1)

    for slot in job.differing_slots:
        first = next(iter(slot.values()))
        if not first.call.is_direct or first.call.op == "all_to_all" or first.channel.any_source or slot.underfilled:
            continue
        one_kind = len({op.call.dtype for op in slot.values()}) == len(set(first.call.sizes)) == 1
        if one_kind and len({layout(op) for op in slot.values() if len(layout(op)) > 1}) > 1:
            divergence = Divergence.of(job, slot, layout)
            odd, rest = divergence.odd, divergence.rest
            return _explain(
                divergence,
                f"{who(odd.ranks)} gave {first.call.op} {describe.tensors(odd.call)}, "
                f"and {who(rest.ranks)} {describe.tensors(rest.call)}.",
                "The sizes are equal, so it completed, but elements from different positions were paired.",
                "give the tensor the same shape on every rank.",
            )
    return None


@rule(
    "never-matched",
    "desync",
    Stage.FINISHED,
    "An async op was never waited for, and some ranks never issued it.",
    severity="warning",
)
def never_matched(job: Analysis) -> Explanation | None:
    if job.recording.run.cell:  # a later cell may issue the rest
        return None
    for op in (op for rank in job.ranks for op in rank.unfinished.values()):
        if (
            op.call.op not in ("recv", "monitored_barrier")
            and not op.waited_since
            and (gone := finished_without(job, op))
        ):
            ranks = sorted(op.slot)
            return Explanation(
                minority([ranks, gone]),
                f"{who(ranks)} started {op.call.op}, and {who(gone)} finished without taking part.",
                paragraphs(
                    describe.table([describe.op_row(ranks, op)]), "Nothing waited for it, and it never completed."
                ),
                "issue it on all the ranks that it involves, and call wait() on what it returns.",
                locate([(ranks, op.stack)]),
            )
    return None


@rule(
    "oversized-recv",
    "desync",
    Stage.TRANSFERS,
    "A recv's buffer is larger than what was sent. gloo allows that, and leaves the rest of the buffer as it was.",
    severity="warning",
)
def oversized_recv(job: Analysis) -> Explanation | None:
    slots = [slot for slot in job.differing_slots if slot.underfilled]
    if not slots:
        return None
    ends = [{op.call.op: op for op in slot.values()} for slot in slots]
    send, recv = ends[0]["send"], ends[0]["recv"]
    alike = [each for each in ends if lines(each["recv"]) == lines(recv)]
    return Explanation(
        sorted({op.rank for each in alike for op in each.values()}),
        f"rank {send.rank} sent {describe.tensors(send.call)}, "
        f"but rank {recv.rank} received into {describe.tensors(recv.call)}, which is larger.",
        paragraphs(
            describe.table([describe.op_row([op.rank], op) for op in (recv, send)]),
            "gloo filled the start of the buffer, and the rest holds what it held before. "
            "NCCL needs equal sizes, and may hang here.",
        ),
        "make the buffer match what is sent; if the shape varies, send it first.",
        locate([([op.rank], op.stack) for op in (recv, send)]),
    )
