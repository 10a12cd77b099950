"""Reads a recording's files into a `Recording`, and follows them as they grow. Nothing else changes one."""

import gc
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cache
from itertools import islice
from pathlib import Path

from distdebug.errors import UsageError
from distdebug.recording import clocks, damage, endings, exit_status, migrations, segments, trimming
from distdebug.recording.applying import apply, take_ops
from distdebug.recording.decoding import Batch, Record
from distdebug.recording.events import Closed, Configured, Event, Interrupted, RunStarted
from distdebug.recording.folder import Folder
from distdebug.recording.model import Recording
from distdebug.recording.tails import BLOCK, Tail
from distdebug.recording.writer import EventWriter
from distdebug.text.words import size

LARGEST = 2**31
"""The most bytes of events that are read at once. In memory they take about five times as much."""
_READ_OF_LARGER = 2**24
_LEAST_READ = 2**16


class Reader:
    def __init__(self, folder: Folder, *, live: bool = False) -> None:
        """A `live` reader belongs to the job's launcher. It forgets old details, to keep its memory bounded."""
        self.folder = folder
        self.recording = Recording(folder.read_manifest())
        self._live = live
        self._aligned = self.recording.manifest.source != "record"
        self.shown_run = self.recording.manifest.shown_run
        """The run at whose end the recording is made to end, if it is not 0."""
        self.on_run_end: Callable[[], None] | None = None
        """Called just before the ranks are freed from a run that is over, or given the next."""
        self.journal_limit = math.inf
        """The most bytes that the launcher's events take on disk."""
        self._needs_middle = False
        self._parts_in = cache(segments.parts_in)
        """Lists a folder once for all the files in it. It is cleared for each pass."""
        self._rewind()

    def _rewind(self) -> None:
        self._is_past_end = False
        self._lined_up = 0
        self._journal, self._notes = self._tail(self.folder.journal), self._tail(self.folder.notes)
        self._ranks = [self._rank_tail(rank.number) for rank in self.recording.ranks]

    def _start_again(self) -> None:
        self.recording.clear()
        self._rewind()

    def _tail(self, path: Path, rank: int | None = None) -> Tail:
        return Tail(path, rank, self.recording.manifest.format)

    def _rank_tail(self, rank: int) -> Tail:
        return self._tail(self.folder.events(rank), rank)

    def poll(self, unwritten: Iterable[tuple[int, Event]] = ()) -> bool:
        """Bring the recording up to date, also with what ranks could not write. Returns whether anything was new."""
        version, manifest, was_closed = self.recording.version, self.recording.manifest, self.recording.closed
        # Processes are checked first, so that whatever one wrote before it ended is read below.
        if manifest.observed:
            running, self.recording.closed = exit_status.running_ranks(self.recording), False
            self._read()
            exit_status.infer(self.recording, self.folder, running)
        else:
            # A kernel outlives its jobs. The status is good only for the first poll, since a restart takes it back.
            abandoned = not self._live and (bool(manifest.status and not version) or not manifest.launcher_is_alive())
            self._read()
            for rank, event in unwritten:
                self._apply(self._ranks[rank], [event])
            self.recording.abandoned |= abandoned and not self.recording.closed
            self.recording.closed |= abandoned
        if not self._live and (self.recording.version > version or not (was_closed and self.recording.closed)):
            damage.inspect(self.recording, self.folder)
        if self._live and self.recording.version > version:
            trimming.trim(self.recording)
        return self.recording.version > version

    def _read(self) -> None:
        if self.folder.others:  # a rank's file may have appeared in any of them
            self._ranks = [it if it.size else self._rank_tail(n) for n, it in enumerate(self._ranks)]
        if not self._aligned:
            self._align()
        tails = [tail for tail in self._measure() if tail.unread]
        if (unread := sum(tail.unread for tail in tails)) > LARGEST and any(tail.offset for tail in tails):
            self._start_again()  # a summary has to begin at the start
            return self._read()
        with collector_paused() if unread > BLOCK else nullcontext():
            is_from_end = unread > LARGEST and self._shorten(tails, unread)
            (self._read_in_turns if self.recording.manifest.observed else self._read_in_time_order)(tails)
            if is_from_end and self.recording.damaged:  # the end refers to something in the middle
                self._needs_middle = True
                self._start_again()
                return self._read()
            if self.recording.dropped > self._lined_up:
                self._lined_up = self.recording.dropped
                trimming.line_up(self.recording)
            if unread > _READ_OF_LARGER:  # moves it all to the oldest generation, without walking through it twice
                gc.freeze()
                gc.unfreeze()
        return None

    def _shorten(self, tails: list[Tail], unread: int) -> bool:
        """Have the next read summarize the middle of each file, or skip it. Returns whether it is skipped."""
        ends = max(_READ_OF_LARGER // (2 * len(tails)), _LEAST_READ)
        if sum(min(tail.unread, 2 * (ends + BLOCK)) for tail in tails) > LARGEST:
            raise UsageError(f"{self.folder.path} holds {size(unread)} of events, over the limit of {size(LARGEST)}.")
        self.recording.is_only_end = is_skipped = self._skip_middle(ends)
        for tail in tails:
            tail.ends = ends * (tail is not self._notes and not tail.taken)
        return is_skipped

    def _skip_middle(self, ends: int) -> bool:
        if self._needs_middle or not migrations.lacks_summaries(self.recording.manifest.format):
            return False
        journal = self._tail(self.folder.journal)
        journal.measure()
        if sum(isinstance(event, RunStarted) for batch in journal.batches() for event in batch) > 1:
            return False
        batches = endings.joined([endings.Ends(n, *tail.first_and_last(ends)) for n, tail in enumerate(self._ranks)])
        for n, tail in enumerate(self._ranks):
            tail.taken, tail.offset = ([batches[n]], tail.offset) if batches else ([], 0)
        return bool(batches)

    def _measure(self) -> list[Tail]:
        while True:
            # A watched command's ranks are counted only when the first has joined.
            self._ranks += map(self._rank_tail, range(len(self._ranks), len(self.recording.ranks)))
            tails, parts_in = [*self._ranks, self._notes, self._journal], self._parts_in
            parts_in.cache_clear()
            try:
                # Until the journal stands still, so that neither a rank's event nor the launcher's precedes its cause.
                if not [tail.measure(parts_in) for tail in tails][-1]:
                    return tails
            except segments.Overtaken:
                self._start_again()

    def append(self, event: Event) -> None:
        """Add an event of the launcher's. It counts even if the disk is full or the folder is gone."""
        with suppress(OSError), closing(EventWriter(self.folder.journal, self.journal_limit)) as writer:
            writer.write(event)
        self._journal.skip()
        apply(self.recording, None, event)

    def restore(self, rank: int, event: Event) -> None:
        """Add an event that a rank could not write to disk, and sent to the launcher instead."""
        apply(self.recording, rank, event)

    def _read_in_time_order(self, tails: list[Tail]) -> None:
        for tail, event in heapq.merge(*map(_stream, tails), key=lambda pair: getattr(pair[1], "t", 0)):
            if isinstance(event, (RunStarted, Configured)) or (isinstance(event, Interrupted) and not event.midway):
                self._end_run(event.t)
            if not self._is_past_end or tail is self._notes:
                self._apply(tail, [event])

    def _end_run(self, t: float) -> None:
        if self.on_run_end:
            trimming.line_up(self.recording)
            self.on_run_end()
        if self.recording.run.run == self.shown_run > 0 and not self._is_past_end:
            self._is_past_end = True
            apply(self.recording, None, Closed(t=t))

    def _read_in_turns(self, tails: list[Tail]) -> None:
        """With no launcher, one rank's events never depend on another's, and sorting millions would be slow."""
        turns = {tail: tail.batches() for tail in tails}
        while turns:
            for tail, batches in list(turns.items()):
                if (batch := next(batches, None)) is None:
                    del turns[tail]
                    continue
                if tail.rank is not None and (offset := self.recording.ranks[tail.rank].clock):
                    clocks.shift(_events(batch), -offset)
                self._apply(tail, batch if tail.rank is None else take_ops(self.recording, tail.rank, batch))

    def _apply(self, tail: Tail, batch: Iterable[Record]) -> None:
        recording, rank = self.recording, tail.rank
        for event in batch:
            try:
                if isinstance(event, Event):
                    apply(recording, rank, event)
                elif event is None:
                    raise LookupError("it is not a record")
                else:
                    self.recording.unknown[event.event] += 1
                    self.recording.version += 1
            except LookupError:  # or it refers to one that was lost
                self.recording.damaged[tail.path.name] += 1
                self.recording.version += 1
                if rank is not None and (event is not None or tail.has_hole):
                    self.recording.damage.holes.add(rank)

    def _align(self) -> None:
        """Read the beginning of each rank's file until the nodes' clocks can be compared, and then start again."""
        sample = Recording(self.recording.manifest)
        nodes: set[str] = set()
        for rank in sample.ranks:
            tail = self._rank_tail(rank.number)
            rank.started = clocks.started(tail.path)
            if rank.started and rank.started.node not in nodes and tail.measure():
                nodes.add(rank.started.node)
                for event in (event for batch in islice(tail.batches(), 16) for event in _events(batch)):
                    with suppress(LookupError):
                        apply(sample, rank.number, event)
        offsets, self._aligned = clocks.offsets(sample)
        if offsets != [rank.clock for rank in self.recording.ranks]:
            self._start_again()
            for rank, offset in zip(self.recording.ranks, offsets, strict=True):
                rank.clock = offset


def _events(batch: Batch) -> Iterator[Event]:
    return (event for event in batch if isinstance(event, Event))


def _stream(tail: Tail) -> Iterator[tuple[Tail, Record]]:
    return ((tail, event) for batch in tail.batches() for event in batch)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would run again and again over millions of objects that all stay."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
