"""Aligns the nodes' clocks on collectives that no rank can leave before all have entered."""

import statistics
from collections.abc import Iterable
from pathlib import Path

import msgspec

from distdebug.recording import events as ev
from distdebug.recording.model import Recording

_TOGETHER = ("barrier", "all_reduce", "all_gather", "init_process_group")
_ENOUGH = 5
_NEGLIGIBLE = 0.02
"""Smaller offsets, in seconds, are ignored: ranks notice the end of one op about this far apart."""


def started(path: Path) -> ev.Started | None:
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.readline(2**14), type=ev.Started)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def offsets(sample: Recording) -> tuple[list[float], bool]:
    """How far each rank's clock is ahead of the first one's, and whether that is final.

    `sample` has the early ops of one rank on each node.
    """
    nodes = [rank.started.node if rank.started else None for rank in sample.ranks]
    first = next((rank for rank in sample.ranks if rank.started), sample.ranks[0])
    gaps: dict[str | None, list[float]] = {}
    for op in first.ops:
        # NCCL makes a group without meeting anybody.
        if op.end and op.call.op in _TOGETHER and (op.call.op != "init_process_group" or op.group.backend == "gloo"):
            for theirs in op.slot.values():
                gaps.setdefault(nodes[theirs.rank], []).extend([theirs.end - op.end] if theirs.end else [])
    medians = {node: statistics.median(each) for node, each in gaps.items() if each}
    final = None not in nodes and all(len(gaps.get(node, ())) >= _ENOUGH for node in nodes)
    found = [gap if abs(gap := medians.get(node, 0.0)) > _NEGLIGIBLE else 0.0 for node in nodes]
    return found, final or (None not in nodes and len(set(nodes)) == 1)


def shift(events: Iterable[ev.Event], seconds: float) -> None:
    for event in events:
        event.t += seconds
        if isinstance(event, (ev.Completed, ev.Waiting, ev.Step, ev.TimeSpent)) and event.since:
            event.since += seconds
        if isinstance(event, ev.Completed) and event.reached:
            event.reached += seconds
