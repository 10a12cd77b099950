"""Takes one writer's events from its files, a block at a time."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from distdebug.recording import migrations, segments
from distdebug.recording.decoding import DAMAGED, Batch, decode
from distdebug.recording.summary import summarize

LONGEST_RECORD = 2**24
BLOCK = 2**16
_HOLE = bytes(512)
"""A sector that never reached the disk reads as zeros."""


class Tail:
    """The part of one writer's events that has not been read yet."""

    def __init__(self, path: Path, rank: int | None, format: int) -> None:
        self.path = path
        self._format = format
        self.rank = rank
        self.offset = self.size = 0
        """These are of the first file."""
        self.ends = 0
        """If it is set, the next read has only so many bytes from the start and from the end, and a summary between."""
        self.taken: list[Batch] = []
        """Events that were read ahead, with which the next read begins."""
        self.has_hole = False
        self._name, self._file, self._home = str(path), path.name, str(path.parent)  # a Path is slow to hash
        self._follower = segments.Follower(path)
        self._later: deque[bytes] = deque()
        """Lines from the later files. They are taken at once, since their writer may delete those."""

    @property
    def unread(self) -> int:
        return self.size - self.offset + (sum(map(len, self._later)) if self._later else 0)

    def measure(self, parts_in: Callable[[str], dict[str, segments.Parts]] = lambda _: {}) -> bool:
        """Fix how far the next read goes. Returns whether there is more than before."""
        before = self.unread
        if parts := parts_in(self._home).get(self._file):
            self._later += (block for lines in self._follower.read(parts) for block in _in_blocks(lines))
        with suppress(OSError):  # the rank has not started, or the folder was removed
            self.size = os.stat(self._name).st_size
        return self.unread > before

    def skip(self) -> None:
        self.measure(segments.parts_in)
        self.offset = self.size
        self._later.clear()

    def batches(self) -> Iterator[Batch]:
        ends, self.ends = self.ends, 0
        taken, self.taken = self.taken, []
        blocks = iter(self._next_block, b"")
        return chain(taken, map(decode, self._with_summary(blocks, ends) if ends else blocks))

    def first_and_last(self, most: int) -> tuple[Batch, Batch]:
        """Read about `most` bytes from each end of the first file, and pass over what is between."""
        size, self.size = self.size, max(min(most, self.size - most), 0)
        first = [event for batch in self.batches() for event in batch]
        self.size, is_apart = size, size - most > most
        self.offset = size - most if is_apart else self.offset
        return first, [event for batch in self.batches() for event in batch][is_apart:]  # it may begin mid-line

    def _with_summary(self, blocks: Iterator[bytes], ends: int) -> Iterator[bytes]:
        def until(unread: int) -> Iterator[bytes]:
            while self.unread > unread and (block := next(blocks, None)):
                yield block

        yield from (start := list(until(self.unread - ends)))
        yield summarize(start, until(ends + BLOCK), self.rank or 0, 2 * ends)
        yield from blocks

    def _next_block(self) -> bytes:
        """Return more whole lines, if there are any. A generator would hold on to a block for each of many ranks."""
        first = self._from_first_file()
        block = first or (self._later.popleft() if self._later else b"")
        self.has_hole |= b"\0" in block and _HOLE in block  # one byte is much quicker to look for
        return migrations.upgrade(block, self._format) if first else block

    def _from_first_file(self) -> bytes:
        length = BLOCK
        while self.offset < self.size:
            try:
                with open(self._name, "rb", buffering=0) as file:
                    data = os.pread(file.fileno(), min(length, self.size - self.offset), self.offset)
            except OSError:
                self.offset = self.size
                return DAMAGED
            whole = data.rfind(b"\n") + 1
            if whole or len(data) >= LONGEST_RECORD:
                self.offset += whole or len(data)
                return data[:whole] or DAMAGED
            if len(data) < length:  # a last line without its newline is torn, or still being written
                break
            length *= 4
        return b""


def _in_blocks(lines: bytes) -> Iterator[bytes]:
    file = io.BytesIO(lines)
    return iter(lambda: file.read(BLOCK) + file.readline(), b"")
