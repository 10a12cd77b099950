"""Reads a recording's events, and keeps up with one that is still being written."""

import heapq
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import reduce
from operator import or_
from pathlib import Path

import msgspec

from distdebug.recording.events import EVENT_TYPES, Event
from distdebug.recording.folder import Folder
from distdebug.recording.model import Recording
from distdebug.recording.writer import EventWriter

_DECODER: msgspec.json.Decoder[Event] = msgspec.json.Decoder(reduce(or_, EVENT_TYPES))


class _Tail:
    """The lines of one file that have not been read yet."""

    def __init__(self, path: Path, rank: int | None) -> None:
        self.path = path
        self.rank = rank
        self._offset = 0

    def read(self) -> list[bytes]:
        try:
            if self.path.stat().st_size <= self._offset:
                return []
            with self.path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:  # the rank has not started, or the folder was removed
            return []
        # A last line without its newline is torn, or still being written.
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.splitlines()


class Reader:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.recording = Recording(folder.read_manifest())
        self._journal = _Tail(folder.journal, None)
        self._notes = _Tail(folder.notes, None)
        self._ranks = [_Tail(folder.events(rank.number), rank.number) for rank in self.recording.ranks]

    def poll(self) -> bool:
        """Bring the recording up to date. Returns whether anything was new."""
        lines = {tail: tail.read() for tail in (*self._ranks, self._notes)}
        # Read around the journal, so that neither a rank's event nor the launcher's arrives before its cause.
        while journal := self._journal.read():
            lines.setdefault(self._journal, []).extend(journal)
            for tail in self._ranks:
                lines[tail] += tail.read()
        streams = [self._decode(tail, new) for tail, new in lines.items() if new]
        for tail, event in heapq.merge(*streams, key=lambda pair: pair[1].t):
            try:
                self.recording.apply(tail.rank, event)
            except LookupError:  # it refers to a record that was lost
                self._damaged(tail)
        return bool(streams)

    def append(self, event: Event) -> None:
        """Add an event of the launcher's. It counts even if the disk is full or the folder is gone."""
        with suppress(OSError), closing(EventWriter(self.folder.journal)) as writer:
            writer.write(event)
        self._journal.read()
        self.recording.apply(None, event)

    def _decode(self, tail: _Tail, lines: list[bytes]) -> Iterator[tuple[_Tail, Event]]:
        for line in filter(None, lines):
            try:
                yield tail, _DECODER.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                self._damaged(tail)

    def _damaged(self, tail: _Tail) -> None:
        self.recording.damaged[tail.path.name] += 1
