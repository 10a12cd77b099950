"""Works out how the ranks of a recorded job ended, since no launcher of ours was there to see it."""

import signal
from contextlib import suppress

from distdebug.diagnose import waits
from distdebug.diagnose.signals import SIGNALS
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder, is_running, node_id
from distdebug.recording.model import SAMPLE_PERIOD, Recording
from distdebug.recording.ranks import Rank
from distdebug.recording.reader import Reader
from distdebug.recording.tracebacks import Files

_SILENT_FOR = 6 * SAMPLE_PERIOD
"""After which a rank on another machine is taken to be gone."""
_WAITED_WHEN_ENDED = 3.0
"""Seconds from which a wait in a job that was ended is worth a finding."""
_LARGEST_FAULT = 2**20


def update(reader: Reader, now: float, hang_timeout: float | None) -> None:
    """Read what is new, and draw every conclusion afresh, since a quiet rank may yet speak."""
    before = reader.recording
    # Asked first, so that whatever a rank wrote before it ended is read below.
    running = {rank.number: _is_running(rank, before) for rank in before.ranks if rank.started}
    state, before.closed = _state(before), False
    reader.poll()
    recording = reader.recording
    present = [rank for rank in recording.ranks if rank.started]
    source = recording.manifest.source
    conflicts: dict[int, bool] = {}
    for rank in present if source == "record" else ():
        here = running[rank.number] if rank.number in running else _is_running(rank, recording)
        quiet = now - last_heard(rank) - rank.clock > _SILENT_FOR or not recording.manifest.host
        _conclude(rank, recording, reader.folder, not here if here is not None else quiet, conflicts)
    ended = (rank.now.outcome or rank.exited or rank.stopped or rank.vanished for rank in present)
    recording.closed = source == "dump" or (source == "record" and bool(present) and all(ended))
    heard = max(map(last_heard, present), default=0.0)
    recording.stopped_at = heard if recording.closed else 0.0
    recording.timed_out = _timeout(recording, heard, hang_timeout) if source == "record" else None
    recording.version += _state(recording) != state


def last_heard(rank: Rank) -> float:
    events = (rank.started, rank.now.outcome, rank.now.seen)
    return max(rank.alive, rank.now.last_progress, *(event.t for event in events if event))


def _state(recording: Recording) -> object:
    ends = [(bool(rank.exited), bool(rank.stopped), rank.vanished) for rank in recording.ranks]
    return ends, recording.timed_out and recording.timed_out.seconds


def _is_running(rank: Rank, recording: Recording) -> bool | None:
    """None if it is another machine's, or the recording is an export."""
    if not rank.started or rank.started.node != node_id() or not recording.manifest.host:
        return None
    return is_running(rank.started.pid, rank.started.t + rank.clock)


def _conclude(rank: Rank, recording: Recording, folder: Folder, gone: bool, conflicts: dict[int, bool]) -> None:
    rank.exited, rank.vanished, t = None, False, last_heard(rank)
    if rank.now.outcome or (rank.stopped and rank.stopped.signal == "SIGINT"):
        return
    rank.stopped, fault = None, ""
    with suppress(OSError), folder.fault(rank.number).open(errors="replace") as file:
        fault = file.read(_LARGEST_FAULT)
    if rank.exiting:
        rank.exited = ev.Exited(rank.number, rank.exiting.code, t=t)
    elif "Fatal Python error" in fault or "most recent call first" in fault:
        files = Files(rank.started.root if rank.started else "", local=False)
        files.texts = recording.sources
        stack = files.parse_fault(fault)
        name = next((name for name, it in SIGNALS.items() if f"Python error: {it.text[:8]}" in fault), "SIGTERM")
        if name == "SIGTERM" or (name == "SIGABRT" and _aborted_by_backend(rank, conflicts)):
            rank.stopped = ev.Stopped(name, stack, t=t)
        else:
            rank.exited = ev.Exited(rank.number, -signal.Signals[name], name, stack, t=t)
    else:
        rank.vanished = gone


def _aborted_by_backend(rank: Rank, conflicts: dict[int, bool]) -> bool:
    """gloo aborts on sizes that differ, and NCCL's watchdog on a long wait."""
    for op in rank.unfinished.values():
        if id(op.slot) not in conflicts:
            conflicts[id(op.slot)] = waits.conflicts(op.slot)
    return bool(rank.waits_for) or any(conflicts[id(op.slot)] for op in rank.unfinished.values())


def _timeout(recording: Recording, heard: float, hang_timeout: float | None) -> ev.TimedOut | None:
    """A job that was ended while ranks waited has timed out, by somebody's patience."""
    stalls = waits.stalls(recording)
    # With every recorded rank waiting, the cause may be among those that were not recorded.
    stalls = [stall for stall in stalls if not (recording.absent and set(stall.awaited) <= set(stall.waiting))]
    longest = max((heard - stall.silent_since for stall in stalls), default=0.0)
    if recording.closed and longest >= _WAITED_WHEN_ENDED:
        return ev.TimedOut(int(longest), t=heard)
    return ev.TimedOut(hang_timeout, t=heard) if hang_timeout is not None and longest >= hang_timeout else None
