"""Ops, stacks and exceptions in words."""

from itertools import groupby

from distdebug.recording import events as ev
from distdebug.recording.issuers import purpose
from distdebug.recording.ops import Op
from distdebug.recording.signatures import CREATIONS
from distdebug.text.words import columns, count, listing, shorten, spans, who

_LONGEST_MESSAGE_LINES = 12
_MOST_FRAMES = 12
_WIDEST = 110
_PLUMBING = {"inner", "wrapper", "__call__", "_call_impl", "_wrapped_call_impl", "decorate_context", "redispatch"}
_PLUMBING |= {"handle_torch_function", "redispatch_function"}

STATES = {"busy": "using CPU", "idle": "not using CPU", "stopped": "stopped by a signal", "unknown": "silent"}


def tensors(call: ev.Call) -> str:
    return listing([f"{call.dtype}[{','.join(map(str, shape))}]" for shape in call.shapes], most=2)


def group_name(group: ev.Group) -> str:
    if group.default:
        return f"the default group ({group.dimension})" if group.dimension else "the default group"
    if group.dimension:
        return f"the {group.dimension} group of {who(group.members)}"
    return f"group {group.name[:8]} (ranks {spans(group.members)})"


def signature(op: Op, *, with_group: bool = True) -> str:
    """Describe an op's arguments, to follow its name."""
    call = op.call
    if call.op in CREATIONS:
        return f"of ranks {spans(op.group.members)}"
    peer = "any rank" if call.peer is None else f"rank {call.peer}"
    parts = (
        tensors(call),
        call.reduce if call.reduce != "SUM" else "",
        "" if call.root is None else f"{'from' if call.op in ('broadcast', 'scatter') else 'to'} rank {call.root}",
        {"send": f"to {peer}", "recv": f"from {peer}"}.get(call.op, ""),
        f"tag {call.tag}" if call.tag else "",
        f"in {group_name(op.group)}" if with_group and not op.group.default else "",
    )
    return " ".join(filter(None, parts))


def op_text(op: Op, *, with_group: bool = True) -> str:
    number = "" if op.call.op in CREATIONS else f"#{op.seq}"
    return " ".join(filter(None, (op.call.op, number, signature(op, with_group=with_group))))


def innermost(stack: ev.Stack) -> ev.Frame | None:
    """Return the user's innermost frame, or failing that the innermost of any."""
    return next(iter(reversed(ev.user_frames(stack) or stack)), None)


def place(stack: ev.Stack) -> str:
    frame = innermost(stack)
    return frame.place if frame else "an unknown line"


def at(stack: ev.Stack) -> str:
    return f" at {place(stack)}" if stack else ""


def row(ranks: list[int], stack: ev.Stack, doing: str, *remarks: str) -> list[str]:
    """Make a row of the table that shows where each side is."""
    frame = innermost(stack)
    remark = "; ".join(filter(None, remarks))
    where = [frame.place, shorten(frame.code, 72)] if frame else ["", ""]
    return [who(ranks), *where, doing, remark and f"({remark})"]


def table(rows: list[list[str]]) -> str:
    """Lay out rows from `row`. If they would wrap in a notebook, what each side is doing gets a line of its own."""
    text = columns(rows)
    if max(map(len, text.splitlines()), default=0) <= _WIDEST:
        return text
    indent = " " * (max(len(row[0]) for row in rows) + 4)
    lines = []
    for head, row in zip(columns([row[:3] for row in rows]).splitlines(), rows, strict=True):
        tail = f"{row[3]} {row[4]}".strip()
        lines += [head, indent + tail] if row[1] and tail else [head.ljust(len(indent)) + tail]
    return "\n".join(lines)


def cause(call: ev.Call) -> str:
    """Say who issued an op and why. DTensor's ops have no line of their own, so their module is named."""
    if part := call.microbatch:
        return f"stage {part.stage}, {part.direction} of microbatch {part.index}"
    return f"{purpose(call)}, for `{call.module}`" if call.module and purpose(call) else purpose(call)


def op_row(ranks: list[int], op: Op, *remarks: str) -> list[str]:
    # Ranks that made one mistake in several groups along a dimension share a row.
    several = bool(op.group.dimension) and not set(ranks) <= set(op.group.members)
    doing = op_text(op, with_group=not several) + f" in their {op.group.dimension} groups" * several
    return row(ranks, op.stack, doing, cause(op.call), op.key, *remarks)


def traceback(stack: ev.Stack, indent: str = "  ") -> str:
    """Show the user's frames, with each stretch of library frames folded into one line."""
    rows = []
    for user, run in groupby(stack, key=lambda frame: frame.user):
        frames = list(run)
        if user:
            # A comprehension has a frame of its own, on the same line.
            lines = (next(same) for _, same in groupby(frames, key=lambda frame: frame.place))
            rows += [[frame.place, f"in {frame.function}", frame.code] for frame in lines]
        else:
            package = frames[-1].file.partition("/")[0] or frames[-1].file.rpartition("/")[2]
            named = [frame.function for frame in frames if frame.function not in _PLUMBING]
            rows.append(
                ["…", f"in {named[-1]}" if named else "", f"({count(len(frames), 'frame')}, ending in {package})"]
            )
    if len(rows) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        rows[half:-half] = [["…", "", f"({len(rows) - 2 * half} more)"]]
    return columns(rows, indent) if rows else ""


def headline(error: ev.Error) -> str:
    first = error.message.strip().partition("\n")[0]
    return f"{error.type}: {shorten(first, 200)}" if first else error.type


def brief_exception(error: ev.Error) -> str:
    return f"{traceback(error.stack)}\n  {headline(error)}"


def exception(error: ev.Error) -> str:
    """Show an exception with its chain, in the order that Python prints it."""
    lines = f"{error.type}: {error.message}".removesuffix(": ").strip().splitlines()
    if len(lines) > _LONGEST_MESSAGE_LINES:
        lines[_LONGEST_MESSAGE_LINES - 3 : -2] = ["…"]
    text = "\n".join(filter(None, [traceback(error.stack), *("  " + shorten(line, 600) for line in lines)]))
    if error.cause is None:
        return text
    link = "That caused:" if error.explicit_cause else "While that was being handled:"
    return f"{exception(error.cause)}\n\n{link}\n{text}"
