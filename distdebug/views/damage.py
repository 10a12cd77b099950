"""What a report says of a recording that is not whole: lost files, a launcher that died, an early export."""

import socket
from collections.abc import Iterator

from distdebug.diagnose import Status
from distdebug.recording.model import Recording
from distdebug.text.words import group_ranks, listing, who

UNKNOWN_END = "The recording is damaged, and does not show how the run ended."
_LOST = {
    "missing": ("is missing", "are missing"),
    "cut": ("is cut short", "are cut short"),
    "gap": ("has a segment that is missing or cut", "have segments that are missing or cut"),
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
    if status != "interrupted" or recording.interrupted or recording.damage.journal:
        return ""
    if recording.manifest.open_at_export:
        return "Still running when it was exported."
    return "The recording stops before the end of the run." if recording.abandoned else ""


def notes(recording: Recording, status: Status) -> Iterator[str]:
    damage = recording.damage
    for ranks, loss in group_ranks(damage.ranks):
        if loss == "unwritten":
            yield (
                f"The recording is incomplete: {who(ranks)} could not write all of it, as on a full disk. "
                "That is no fault of the job."
            )
        else:
            files = listing([f"rank{rank}.jsonl" for rank in ranks], 3)
            yield f"{files} {_LOST[loss][len(ranks) > 1]}, so the record of {who(ranks)} is incomplete."
    if damage.from_log:
        yield f"The exception of {who(damage.from_log)} was read from the end of the log."
    if damage.logs:
        files = listing([f"rank{rank}.log" for rank in damage.logs], 3)
        yield f"{files} {'are' if damage.logs[1:] else 'is'} missing or cut short, so some output is lost."
    if damage.journal:
        yield f"launcher.jsonl {_LOST[damage.journal][0]}, so exits, timeouts, interrupts and later runs may not show."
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
