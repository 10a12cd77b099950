"""What a report says of the user's latest step: whether it reached its goal, and how to go on."""

import os
from collections.abc import Iterable, Mapping

from distdebug.diagnose import Status
from distdebug.recording import events as ev
from distdebug.recording.logs import Log
from distdebug.recording.model import Recording
from distdebug.text.words import count, unit_name
from distdebug.views import logs

_ROWS = 100
_GOALS = {
    "collective": "another collective",
    "optimizer": "another optimizer step",
    "divergence": "a difference between the ranks' FSDP transitions",
    "line": "another line of your code",
    "call": "another line of your code",
}
_ENDINGS = {"ok": "finished", "failed": "failed", "hung": "hung"}


def at_breakpoint(recording: Recording) -> bool:
    return any(rank.run.paused and rank.run.paused.kind == "breakpoint" for rank in recording.ranks)


def goal_notes(recording: Recording, status: Status) -> list[str]:
    """Say so if the ranks stopped before the goal that they were given, or never came to it."""
    order, pauses = recording.order, [rank.run.paused for rank in recording.ranks if rank.run.paused]
    if order is None or order.goal == "end":
        return []
    if status == "paused" and all(pause.early for pause in pauses):
        return [f"A breakpoint came first: the ranks have not yet reached {_goal(order, recording)}."]
    if pauses or status not in _ENDINGS:
        return []
    text = f"The ranks {_ENDINGS[status]} without reaching {_goal(order, recording)}."
    if order.goal == "pause" and order.from_breakpoint:
        text += " step() runs to the next pause, and next() runs one line."
    if status == "ok" and not (recording.run.cell or recording.closed):
        text += " They are still open: job.eval() inspects them, and job.restart() starts again. "
        text += "job.resume() lets the command go on." if recording.run.is_command else "job.close() ends them."
    return [text]


def _goal(order: ev.Order, recording: Recording) -> str:
    if order.goal == "pause":
        return "another pause" if order.count == 1 else count(order.count, "more pause")
    if order.goal == "place":
        return os.path.basename(order.place)
    if order.goal != "fsdp":
        return _GOALS[order.goal]
    unit, state = order.unit and unit_name(order.unit), order.state
    goal = f"{state} of {unit or 'any FSDP unit'}" if state else f"a transition of {unit or 'any FSDP unit'}"
    passed = any(
        order.unit in (None, it.unit.path, f"{it.unit.model}: {it.unit.path}")
        and state in (None, "UNSHARDED", it.after)
        for rank in recording.ranks
        for it in rank.fsdp.changes[rank.run.first_change :]
    )
    return goal + " again" * passed


def how_to_go_on(recording: Recording) -> str:
    """Name the calls that go on from a pause, unless the user is already stepping."""
    order = recording.order
    if at_breakpoint(recording) and not (order and order.goal in ("line", "call")):
        calls = (
            'job.eval("x") shows a value, job.next() runs one line, job.next(into=True) steps into a call, '
            "and job.resume() goes on."
        )
    elif order is None:
        calls = "job.step() runs to the next pause, and job.resume() to the end."
    else:
        return ""
    return f"With job = distdebug.current(): {calls}" if recording.run.cell else calls


def output_since(ranks: Iterable[Log], start: Mapping[int, int]) -> str:
    """Return what the ranks have printed since their logs had these sizes."""
    page = logs.page(ranks, _ROWS, start=start)
    return "\n".join([*["… earlier lines: job.logs()"] * bool(page.earlier), *(row.labelled() for row in page.rows)])
