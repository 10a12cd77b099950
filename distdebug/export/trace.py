"""The timeline in the Trace Event format, which ui.perfetto.dev opens."""

from collections.abc import Iterator
from typing import Any

import msgspec

from distdebug.diagnose import describe
from distdebug.export.contents import Contents
from distdebug.export.replacing import UNSEALED
from distdebug.recording.events import Stack
from distdebug.recording.issuers import purpose
from distdebug.recording.ranks import Rank
from distdebug.text.controls import all_visible

Item = dict[str, Any]


def render(contents: Contents) -> bytes:
    recording, shown = contents.recording, contents.window
    zero = min((rank.started.t for rank in recording.ranks if rank.started), default=recording.run.t)
    items = [item for rank in recording.ranks for item in _of_rank(rank, zero, zero + shown.total)]
    job = len(recording.ranks)
    items.append({"ph": "M", "name": "process_name", "pid": job, "args": {"name": contents.title}})
    items += ({"ph": "i", "s": "g", "name": text, "pid": job, "tid": job, "ts": t * 1e6} for t, text in shown.marks)
    for track in shown.tracks:
        for series in track.series:
            counter = {
                "ph": "C",
                "name": f"{track.title} ({track.unit})",
                "pid": job if series.rank is None else series.rank,
            }
            items += ({**counter, "ts": t * 1e6, "args": {"value": v}} for t, v in series.points if v is not None)
    metadata = {"generator": UNSEALED, "report": str(contents.report), "removed": contents.removed}
    return msgspec.json.encode(all_visible({"traceEvents": items, "metadata": metadata}))


def _of_rank(rank: Rank, zero: float, last: float) -> Iterator[Item]:
    def where(stack: Stack) -> Item:
        frame = describe.innermost(stack)
        return {"line": frame.place, "code": frame.code} if frame else {}

    def us(t: float | None) -> float:
        return round(((last if t is None else t) - zero) * 1e6, 1)

    pid = rank.number
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {pid}"}}
    for lane, (name, ranges) in enumerate({"training": rank.phases.training, "spans": rank.phases.spans}.items(), 1):
        thread = {"pid": pid, "tid": 100_000 * lane + pid}  # Perfetto takes a thread's id to be unique
        yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": name}}
        for each in ranges:
            span = {"ts": us(each.start), "dur": max(us(each.end) - us(each.start), 0)}
            yield {"ph": "X", "name": f"{each.kind} {each.name}".strip(), **thread, **span, "args": where(each.stack)}
    for index, op in enumerate(rank.ops):  # as async events, because several may be in flight
        common = {"cat": "collective", "name": op.call.op, "pid": pid, "tid": 100_000 + pid, "id2": {"local": index}}
        details = {"op": describe.op_text(op), "purpose": purpose(op.call), "completed": op.end is not None}
        yield {"ph": "b", **common, "ts": us(op.start), "args": details | where(op.stack)}
        yield {"ph": "e", **common, "ts": max(us(op.end or op.given_up), us(op.start))}
