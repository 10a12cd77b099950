"""What a report says of a recording that is not whole: lost files, a launcher that died, an early export."""

import socket
from collections.abc import Iterator

from distdebug.diagnose import Status
from distdebug.recording.model import Recording
from distdebug.text.words import count, group_ranks, listing, who

UNKNOWN_END = "The recording is damaged, and does not show how the run ended."
_LOST = {
    "missing": ("is missing", "are missing"),
    "cut": ("is cut short", "are cut short"),
    "gap": ("is missing, cut or damaged", "are missing, cut or damaged"),
}


def hides_the_end(recording: Recording, status: Status) -> bool:
    seen = recording.concluded.status if recording.concluded else recording.manifest.status
    is_known = recording.interrupted or seen == "interrupted"
    return status == "interrupted" and bool(recording.damage) and not is_known


def headline(recording: Recording, status: Status, *, explained: bool) -> str:
    """Return what to say in place of "Interrupted.", or of nothing, if the recording stops short."""
    if hides_the_end(recording, status):
        return UNKNOWN_END
    if status in ("failed", "hung") and not explained and recording.damage:
        return f"The run {status}, but the recording is damaged, and what survives does not show why."
    if status == "failed" and not explained and recording.unrecorded:
        return "The run failed, and the ranks that were recorded do not show why."
    if status == "ok" and recording.manifest.source == "record" and recording.unrecorded:
        return "The ranks that were recorded finished."
    if status != "interrupted" or recording.interrupted or recording.damage.journal:
        return ""
    if recording.manifest.open_at_export:
        return "Still running when it was exported."
    stops_short = recording.abandoned or (recording.closed and all(rank.vanished for rank in recording.recorded))
    return "The recording stops before the end of the run." if stops_short else ""


def notes(recording: Recording, status: Status) -> Iterator[str]:
    damage = recording.damage
    # The records that a lost file has left without a meaning are not damaged themselves.
    explained = {f"rank{rank}.jsonl" for rank in damage.files if damage.ranks.get(rank) == "gap"}
    for name, n in recording.damaged.items():
        if name not in explained:
            yield f"{name} has {count(n, 'damaged record')}; the rest is shown."
    for ranks, loss in group_ranks(damage.ranks):
        if loss == "unwritten":
            yield f"Events are lost that {who(ranks)} could not write, as on a full disk. That is no fault of the job."
        else:
            files = listing([damage.files.get(rank, f"rank{rank}.jsonl") for rank in ranks], 3)
            yield f"{files} {_LOST[loss][len(ranks) > 1]}, so the record of {who(ranks)} is incomplete."
    if damage.from_log:
        yield f"The exception of {who(damage.from_log)} was read from the end of the log."
    if damage.logs:
        files = listing([f"rank{rank}.log" for rank in damage.logs], 3)
        yield f"{files} {'are' if damage.logs[1:] else 'is'} missing or cut short, so some output is lost."
    if damage.journal:
        lost = f"launcher.jsonl {'or one of its segments ' * (damage.journal == 'gap')}{_LOST[damage.journal][0]}"
        yield f"{lost}, so exits, timeouts, interrupts and later runs may not show."
    elif recording.abandoned or recording.manifest.open_at_export:
        yield from _why_it_stops(recording, is_settled=status != "interrupted" or recording.interrupted)


def _why_it_stops(recording: Recording, *, is_settled: bool) -> Iterator[str]:
    manifest = recording.manifest
    if manifest.host == socket.gethostname():
        yield "The launcher died before it closed the job, as when a kernel is killed. That also ends the ranks."
    elif is_settled:  # a job that has failed or hung stays open, and is usually exported then
        return
    elif manifest.open_at_export:
        yield "The job was still running at export, so this does not show how it ended."
    elif manifest.host:
        yield f"The launcher on {manifest.host} has not closed the job: it is still running there, or it died."
    else:
        yield "The job was never closed: it was still running at export, or its launcher had died."
