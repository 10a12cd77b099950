"""Infers how the ranks of a job ended when another launcher started them, and so nobody recorded their exits."""

import re
import signal
import time
from contextlib import suppress

from distdebug.recording import events as ev
from distdebug.recording.folder import Folder, is_running, node_id
from distdebug.recording.model import SAMPLE_PERIOD, Recording
from distdebug.recording.ranks import Rank
from distdebug.recording.sources import SourceFiles

_GONE_AFTER = 6 * SAMPLE_PERIOD
"""Seconds of silence after which a rank on another machine is taken to be gone."""

_LARGEST_FAULT = 2**20
_FAULTS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
"""The signals that faulthandler reports, by the words that it uses."""


def running_ranks(recording: Recording) -> dict[int, bool | None]:
    """Whether each rank's process is alive. None if it is on another machine, or the recording is an export."""
    return {rank.number: _is_running(rank, recording) for rank in recording.recorded}


def _is_running(rank: Rank, recording: Recording) -> bool | None:
    if not rank.started or rank.started.node != node_id() or not recording.manifest.host:
        return None
    return is_running(rank.started.pid, rank.started.t + rank.clock)


def infer(recording: Recording, folder: Folder, running: dict[int, bool | None]) -> None:
    """Set each rank's exit status. It is worked out afresh each time, since a silent rank may yet write again."""
    ranks, source = recording.recorded, recording.manifest.source
    before = _statuses(ranks)
    if source == "record":
        slots = {id(op.slot): op.slot for rank in ranks for op in rank.unfinished.values()}
        mismatched = {number for slot in slots.values() if slot.mismatched for number in slot}
        for rank in ranks:
            alive = running[rank.number] if rank.number in running else _is_running(rank, recording)
            if alive is None:
                alive = bool(recording.manifest.host) and time.time() - rank.last_heard - rank.clock <= _GONE_AFTER
            _infer_one(rank, recording, folder, alive, rank.number in mismatched)
    ended = all(rank.run.outcome or rank.exited or rank.stopped or rank.vanished for rank in ranks)
    recording.closed = source == "dump" or (source == "record" and bool(ranks) and ended)
    recording.stopped_at = max((rank.last_heard for rank in ranks), default=0.0) if recording.closed else 0.0
    recording.version += _statuses(ranks) != before


def _statuses(ranks: list[Rank]) -> list[tuple[bool, ...]]:
    return [(bool(rank.exited), bool(rank.stopped), rank.vanished) for rank in ranks]


def _infer_one(rank: Rank, recording: Recording, folder: Folder, alive: bool, mismatched: bool) -> None:
    rank.exited, rank.vanished = None, False
    if rank.run.outcome or (rank.stopped and (rank.stopped.handled or rank.stopped.signal == "SIGINT")):
        return
    rank.stopped = None
    if (exited := as_the_rank_tells(rank, recording, folder)) is None:
        rank.vanished = not alive
    # gloo aborts on sizes that differ, and NCCL's watchdog on a long wait. Neither is this rank's own crash.
    elif exited.signal == "SIGTERM" or (exited.signal == "SIGABRT" and (rank.waits_for or mismatched)):
        rank.stopped = ev.Stopped(exited.signal, exited.stack, t=exited.t)
    else:
        rank.exited = exited


def as_the_rank_tells(rank: Rank, recording: Recording, folder: Folder) -> ev.Exited | None:
    """Return a rank's exit, if it called `os._exit` or a signal left its stack behind."""
    if rank.exiting:
        return None if rank.exiting.raised else ev.Exited(rank.number, rank.exiting.code, t=rank.last_heard)
    fault, name = _fault(rank, folder)
    if not name:
        return None
    stack = recorded_files(rank, recording).parse_fault(with_labels(fault, recording))
    return ev.Exited(rank.number, -signal.Signals[name], name, stack, t=rank.last_heard)


def recorded_files(rank: Rank, recording: Recording) -> SourceFiles:
    files = SourceFiles(rank.started.root if rank.started else "", local=False)
    files.texts = recording.sources
    return files


def with_labels(text: str, recording: Recording) -> str:
    """Call the user's files in a printed stack what the recording calls them. A launched rank records no folder."""

    def label(match: re.Match[str]) -> str:
        labels = [name for name in (*recording.sources, recording.manifest.target) if match[1].endswith(f"/{name}")]
        return f'File "{max(labels, key=len)}"' if labels and "-packages/" not in match[1] else match[0]

    return text if recording.manifest.observed else re.sub(r'File "([^"\n]+)"', label, text)


def _fault(rank: Rank, folder: Folder) -> tuple[str, str]:
    """Return what faulthandler wrote for a rank, and the name of the signal that made it do so, if any."""
    fault = ""
    with suppress(OSError), folder.fault(rank.number).open(errors="replace") as file:
        fault = file.read(_LARGEST_FAULT)
    if "Fatal Python error" not in fault and "most recent call first" not in fault:
        return fault, ""
    return fault, next((name for words, name in _FAULTS.items() if f"Python error: {words}" in fault), "SIGTERM")


def likely_code(rank: Rank, folder: Folder) -> int:
    """Return the exit code of a watched rank whose parent has not told it."""
    if rank.run.outcome or not rank.started:  # the command's own code is still seen
        return int(rank.error is not None)
    if rank.exiting:
        return rank.exiting.code
    name = _fault(rank, folder)[1]
    return -signal.Signals[name] if name else ev.UNSEEN_CODE
