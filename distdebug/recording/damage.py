"""Works out which files of a recording are missing or cut short, and makes up for that from the others."""

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from distdebug.recording import events as ev
from distdebug.recording import exit_status, segments
from distdebug.recording.folder import Folder, Loss, Manifest
from distdebug.recording.logs import Log, without_escapes
from distdebug.recording.model import Recording
from distdebug.recording.ranks import Rank
from distdebug.text.words import printable, shorten

_LINES_OF_LOG = 400
_LINES_OF_MESSAGE = 30
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_TRACEBACK = re.compile(
    r".*^Traceback \(most recent call last\):\n(?P<frames>(?: [^\n]*\n)+)(?P<type>[\w.<>]+)(?:: (?P<message>.*))?",
    re.DOTALL | re.MULTILINE,
)


class _Files:
    """One listing of a recording's folders."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.names: set[str] = set()
        self._parts: dict[str, segments.Parts] = {}
        for path in (folder.path, *folder.others):
            self._parts |= segments.parts_in(path)
            with suppress(OSError):
                self.names.update(os.listdir(path))

    def gap(self, first: Path) -> Path | None:
        return segments.gap(first, self._parts[first.name]) if first.name in self._parts else None

    def cut(self, first: Path) -> Path | None:
        return segments.cut(first, self._parts.get(first.name, segments.Parts()))


def inspect(recording: Recording, folder: Folder) -> None:
    """Set `recording.damage`."""
    manifest, damage = recording.manifest, recording.damage
    if manifest.source not in ("launcher", "record"):
        return
    before, files = (dict(damage.ranks), damage.journal), _Files(folder)
    damage.journal = _loss_of_journal(recording, files)
    if damage.journal or (recording.abandoned and not manifest.open_at_export):
        _adopt_endings(recording, folder)
    elif manifest.status and recording.closed and not recording.concluded:  # only the very last record is lost
        recording.damaged.setdefault(folder.journal.name, 1)
    absent = _absent(recording, files.names)
    for rank in recording.ranks:
        loss, path = _loss(rank, recording, files, rank.number in absent)
        if loss:
            damage.ranks[rank.number] = loss
            damage.files |= {rank.number: path.name} if path else {}
        elif rank.number not in damage.from_log:
            damage.ranks.pop(rank.number, None)
        # Without the launcher's conclusion, a file that was cut between two records looks whole.
        if loss or rank.vanished or (manifest.format == 1 and recording.closed):
            _read_traceback(rank, recording, folder)
    if recording.closed and manifest.host:  # an export leaves out empty logs
        logs = (Log(folder, rank.number) for rank in recording.ranks if rank.started)
        damage.logs = [log.rank for log in logs if f"rank{log.rank}.log" not in files.names or log.is_cut()]
    recording.version += (damage.ranks, damage.journal) != before


def _loss_of_journal(recording: Recording, files: _Files) -> Loss | None:
    manifest, path = recording.manifest, files.folder.journal
    if manifest.observed or manifest.journal_loss:
        return manifest.journal_loss
    has_stopped = recording.abandoned and not manifest.open_at_export
    lacks_start = not recording.run.run and (has_stopped or any(rank.started for rank in recording.ranks))
    if (has_stopped and (manifest.status or files.cut(path))) or lacks_start:
        return "cut" if path.name in files.names else "missing"
    return "gap" if files.gap(path) else None


def _absent(recording: Recording, names: set[str]) -> set[int]:
    """Return the ranks of which there is no record, although the launcher had their processes."""
    if recording.manifest.observed:
        return set()
    sampled = {rank for sample in recording.samples[-1:] for rank in sample.ranks if f"rank{rank}.jsonl" not in names}
    return recording.unrecorded - (set(recording.unjoined) - sampled)


def _loss(rank: Rank, recording: Recording, files: _Files, is_absent: bool) -> tuple[Loss | None, Path | None]:
    """Return how a rank's events are incomplete, if they are, and which file is missing or cut."""
    number, concluded, names = rank.number, recording.concluded, files.names
    first = files.folder.events(number)
    if known := recording.manifest.rank_losses.get(number):
        return known, None
    if (gap := files.gap(first)) or number in recording.damage.holes:
        return "gap", gap
    if f"rank{number}.full" in names:
        return "unwritten", None
    # While a rank runs, half a record is one that it is still writing.
    has_stopped = recording.closed or rank.vanished
    cut = files.cut(first) if has_stopped else None
    is_cut = bool(cut) or (has_stopped and is_absent)
    is_cut |= concluded is not None and rank.latest < concluded.latest.get(number, 0.0)
    is_cut |= rank.started is None and recording.closed and f"rank{number}.fault" in names  # made after `Started`
    if is_cut:
        return "cut" if (cut or first).name in names else "missing", cut
    return None, None


def _adopt_endings(recording: Recording, folder: Folder) -> None:
    """Take the ranks' own word for what the launcher did not get to record: later runs, and exits."""
    endings: dict[int, list[ev.Finished | ev.Failed]]
    endings = {rank.number: [*rank.run.events(ev.Finished), *rank.run.events(ev.Failed)] for rank in recording.ranks}
    last = max((ending.run for each in endings.values() for ending in each), default=0)
    for rank in recording.ranks:
        if last > recording.run.run:
            rank.run.outcome = next((ending for ending in endings[rank.number] if ending.run == last), None)
        if (outcome := rank.run.outcome) and recording.damage.journal:
            if outcome.t < rank.run.last_progress:  # the rank has begun yet another run
                rank.run.outcome = None
            else:
                rank.phases.end_all(outcome.t)
        if not (rank.run.outcome or rank.exited):
            rank.exited = exit_status.as_the_rank_tells(rank, recording, folder)


def _read_traceback(rank: Rank, recording: Recording, folder: Folder) -> None:
    """If a rank's log ends with a traceback, from after its last op and step, take that for its end."""
    is_stopped = recording.interrupted or rank.stopped or (rank.exited and rank.exited.code <= 0)
    if (
        rank.run.outcome
        or rank.waits_for
        or is_stopped
        or (recording.concluded and recording.concluded.status != "failed")
    ):
        return
    lines = Log(folder, rank.number, rank.clock).tail(_LINES_OF_LOG)
    match = _TRACEBACK.match("\n".join(_RANK_PREFIX.sub("", without_escapes(line.text)) for line in lines))
    if not match or match["type"] == "KeyboardInterrupt":
        return
    # The program may have caught the exception, printed it and gone on.
    later = match.string.count("\n", match.end("type"))
    alone = all(other.finished for other in recording.ranks if other is not rank)
    t = lines[-1 - later].t or rank.latest
    if later > (0 if alone else _LINES_OF_MESSAGE) or t < max(rank.run.last_progress, rank.alive):
        return
    stack = exit_status.recorded_files(rank, recording).parse_traceback(
        exit_status.with_labels(match["frames"], recording)
    )
    message = printable(shorten(match["message"] or "", 2_000))
    rank.run.outcome = ev.Failed(recording.run.run, ev.Error(match["type"].rpartition(".")[2], message, stack), t=t)
    rank.vanished = False
    recording.damage.from_log.add(rank.number)
    recording.damage.ranks.setdefault(rank.number, "cut")


def for_export(manifest: Manifest, recording: Recording) -> Manifest:
    """Add to an export's manifest what the copied files will no longer show."""
    if manifest.later_runs:
        return replace(manifest, status=None)
    return replace(
        manifest,
        open_at_export=manifest.open_at_export or not recording.closed,
        rank_losses=dict(recording.damage.ranks),
        journal_loss=recording.damage.journal,
    )
