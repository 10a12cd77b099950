"""Reads a recording's events, and keeps up with one that is still being written."""

import gc
import heapq
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import reduce
from itertools import islice
from operator import or_
from pathlib import Path

import msgspec

from distdebug.errors import UsageError
from distdebug.recording import clocks
from distdebug.recording.events import EVENT_TYPES, Event
from distdebug.recording.folder import Folder
from distdebug.recording.model import Recording
from distdebug.recording.writer import EventWriter
from distdebug.words import size

LONGEST_RECORD = 2**24
LARGEST = 2**31
"""Of the events that are read at once. They take about five times as much memory."""
_BLOCK = 2**18
_DECODER: msgspec.json.Decoder[Event] = msgspec.json.Decoder(reduce(or_, EVENT_TYPES))
_BAD_RECORD = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
Batch = list[Event | None]
"""None stands for a record that is damaged."""


class _Tail:
    """The part of one file that has not been read yet."""

    def __init__(self, path: Path, rank: int | None) -> None:
        self.path = path
        self.rank = rank
        self.offset = self.size = 0
        self._name = str(path)

    def measure(self) -> bool:
        """Fix how far the next read goes. Returns whether the file has grown."""
        before = self.size
        with suppress(OSError):  # the rank has not started, or the folder was removed
            self.size = os.stat(self._name).st_size
        return self.size > before

    def batches(self) -> Iterator[Batch]:
        length = _BLOCK
        while self.offset < self.size:
            try:
                with open(self._name, "rb") as file:
                    data = os.pread(file.fileno(), min(length, self.size - self.offset), self.offset)
            except OSError:
                self.offset = self.size
                yield [None]
                return
            whole = data.rfind(b"\n") + 1
            if whole or len(data) >= LONGEST_RECORD:
                self.offset += whole or len(data)
                length = _BLOCK
                yield _decode(data[:whole]) if whole else [None]
            elif len(data) < length:  # a last line without its newline is torn, or still being written
                return
            else:
                length *= 4


def _decode(data: bytes) -> Batch:
    with suppress(*_BAD_RECORD):
        return _DECODER.decode_lines(data)  # type: ignore[return-value]
    batch: Batch = []
    for line in filter(None, data.splitlines()):
        try:
            batch.append(_DECODER.decode(line))
        except _BAD_RECORD:
            batch.append(None)
    return batch


class Reader:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.recording = Recording(folder.read_manifest())
        self._aligned = self.recording.manifest.source != "record"
        self._rewind()

    def _rewind(self) -> None:
        self._journal, self._notes = _Tail(self.folder.journal, None), _Tail(self.folder.notes, None)
        self._ranks = [_Tail(self.folder.events(rank.number), rank.number) for rank in self.recording.ranks]

    def poll(self) -> bool:
        """Bring the recording up to date. Returns whether anything was new."""
        if self.folder.others:  # a rank's file may have appeared in any of them
            self._ranks = [it if it.size else _Tail(self.folder.events(n), n) for n, it in enumerate(self._ranks)]
        if not self._aligned:
            self._align()
        tails = [*self._ranks, self._notes, self._journal]
        # Measure around the journal, so that neither a rank's event nor the launcher's arrives before its cause.
        while [tail.measure() for tail in tails][-1]:
            pass
        tails = [tail for tail in tails if tail.offset < tail.size]
        if (unread := sum(tail.size - tail.offset for tail in tails)) > LARGEST:
            raise UsageError(f"{self.folder.path} holds {size(unread)} of events, over the limit of {size(LARGEST)}.")
        version = self.recording.version
        with collector_paused() if unread > _BLOCK else nullcontext():
            (self._read_in_turns if self.recording.manifest.observed else self._read_in_time_order)(tails)
        return self.recording.version > version

    def append(self, event: Event) -> None:
        """Add an event of the launcher's. It counts even if the disk is full or the folder is gone."""
        with suppress(OSError), closing(EventWriter(self.folder.journal)) as writer:
            writer.write(event)
        self._journal.measure()
        self._journal.offset = self._journal.size
        self.recording.apply(None, event)

    def _read_in_time_order(self, tails: list[_Tail]) -> None:
        for tail, event in heapq.merge(*map(_stream, tails), key=lambda pair: pair[1].t if pair[1] else 0):
            self._apply(tail, [event])

    def _read_in_turns(self, tails: list[_Tail]) -> None:
        """With no launcher, one rank's events never depend on another's, and sorting millions would be slow."""
        turns = {tail: tail.batches() for tail in tails}
        while turns:
            for tail, batches in list(turns.items()):
                if (batch := next(batches, None)) is None:
                    del turns[tail]
                    continue
                if tail.rank is not None and (offset := self.recording.ranks[tail.rank].clock):
                    clocks.shift(filter(None, batch), -offset)
                self._apply(tail, batch)

    def _apply(self, tail: _Tail, batch: Batch) -> None:
        apply, rank = self.recording.apply, tail.rank
        for event in batch:
            try:
                if event is None:
                    raise LookupError("it is not a record")
                apply(rank, event)
            except LookupError:  # or it refers to one that was lost
                self.recording.damaged[tail.path.name] += 1
                self.recording.version += 1

    def _align(self) -> None:
        """Read the beginning of each rank's file until the nodes' clocks can be compared, and then start again."""
        sample = Recording(self.recording.manifest)
        nodes: set[str] = set()
        for rank in sample.ranks:
            tail = _Tail(self.folder.events(rank.number), rank.number)
            rank.started = clocks.started(tail.path)
            if rank.started and rank.started.node not in nodes and tail.measure():
                nodes.add(rank.started.node)
                for event in (event for batch in islice(tail.batches(), 4) for event in batch if event):
                    with suppress(LookupError):
                        sample.apply(rank.number, event)
        offsets, self._aligned = clocks.offsets(sample)
        if offsets != [rank.clock for rank in self.recording.ranks]:
            version, self.recording = self.recording.version, Recording(sample.manifest)
            self.recording.version = version
            self._rewind()
            for rank, offset in zip(self.recording.ranks, offsets, strict=True):
                rank.clock = offset


def _stream(tail: _Tail) -> Iterator[tuple[_Tail, Event | None]]:
    return ((tail, event) for batch in tail.batches() for event in batch)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Making millions of objects that all stay would start it again and again, for nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
