"""Reads a rank's raw output. Only the part that is asked for is loaded, so a log may be of any size."""

import os
import struct
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from distdebug.recording.folder import COMMAND, Folder
from distdebug.text.controls import SEQUENCE, coloured
from distdebug.text.words import spans

STAMP = struct.Struct("<Qd")
"""A record of the times file: the log's bytes from this offset on were written at this time or later."""

LONGEST_LINE = 2_000
_CONTEXT = 200
_BLOCK = 1 << 16
_CURSOR_UP = b"\x1b[A"


@dataclass(frozen=True, slots=True)
class Line:
    rank: int
    offset: int
    t: float
    text: str


def label(ranks: Collection[int]) -> str:
    """Name the writers of a line, as in "0-2" or "command"."""
    return "command" if COMMAND in ranks else spans(ranks)


def without_escapes(text: str) -> str:
    return SEQUENCE.sub("", text)


def as_shown(raw: bytes, wanted: str = "") -> str:
    """What a terminal would be left showing of a line: the last redraw, with colours as its only escapes.

    A line that is too long is cut so that it keeps `wanted`, which is in folded case.
    """
    redraws = raw.replace(_CURSOR_UP, b"").rstrip(b"\r")
    last = redraws[redraws.rfind(b"\r") + 1 :]
    text = coloured(last[: LONGEST_LINE * 4].decode(errors="replace"))
    if wanted and len(last) > LONGEST_LINE:
        text = without_escapes(coloured(last.decode(errors="replace")))
        skipped = text.casefold().find(wanted) - _CONTEXT
        text = f"… {text[skipped:]}" if skipped > 0 else text
    return text if len(text) <= LONGEST_LINE else coloured(text[:LONGEST_LINE]) + " … (cut; see job.logs)"


class Log:
    def __init__(self, folder: Folder, rank: int, clock: float = 0.0) -> None:
        self.rank = rank
        self._clock = clock
        self._path = folder.log(rank)
        self._times = folder.log_times(rank)

    def size(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    def is_cut(self) -> bool:
        """Whether the times file knows of output beyond the log's end."""
        with suppress(OSError), self._times.open("rb") as file:
            if total := os.fstat(file.fileno()).st_size // STAMP.size:
                return STAMP.unpack(os.pread(file.fileno(), STAMP.size, (total - 1) * STAMP.size))[0] > self.size()
        return False

    def read(self, start: int = 0, most: int = -1) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(start)
                return file.read(most)
        except OSError:
            return b""

    def tail(self, count: int, *, start: int = 0, end: int | None = None, search: str = "") -> list[Line]:
        """The last `count` lines between two offsets that contain `search`, in any case."""
        wanted = search.casefold()
        found: list[tuple[int, str]] = []
        for offset, raw in _redrawn(self._backwards(start, self.size() if end is None else end, wanted)):
            text = as_shown(raw, wanted)
            if not wanted or wanted in without_escapes(text).casefold():
                found.append((offset, text))
                if len(found) == count:
                    break
        found.reverse()
        times = self.times([offset for offset, _ in found])
        return [Line(self.rank, offset, t, text) for (offset, text), t in zip(found, times, strict=True)]

    def times(self, offsets: list[int]) -> list[float]:
        """When the bytes at these rising offsets were written."""
        with suppress(OSError), self._times.open("rb") as file:
            return [t - self._clock for t in _times_at(file, offsets)]
        return [0.0] * len(offsets)

    def _backwards(self, start: int, end: int, wanted: str) -> Iterator[tuple[int, bytes]]:
        """Lines with their offsets, last first. Blocks that cannot hold `wanted` are skipped whole."""
        rest = b""  # the end of a line that begins in an earlier block
        position = end
        while position > start:
            length = min(_BLOCK, position - start)
            position -= length
            block = self.read(position, length)
            data = block + rest
            if position + length == end:
                data = data.removesuffix(b"\n")
            pieces = data.split(b"\n")
            rest = pieces.pop(0) if position > start else b""
            offset = position + len(rest) + 1 if position > start else position
            if len(rest) > _BLOCK:  # keep the last redraw of a bar, or the start or match of a very long line
                redraw = rest.rstrip(b"\r").rfind(b"\r")
                match = rest.lower().find(wanted.encode(), max(redraw, 0))
                rest = rest[max(redraw, match - _CONTEXT * 4, 0) :][:_BLOCK]
            if wanted and wanted not in without_escapes(data.decode(errors="replace")).casefold():
                continue
            located = []
            for piece in pieces:
                located.append((offset, piece))
                offset += len(piece) + 1
            yield from reversed(located)


def _redrawn(lines: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """Replay cursor-up escapes, with which stacked progress bars overwrite earlier lines. Last first."""
    stack: list[tuple[int, bytes]] = []
    plain = 0
    for line in lines:
        stack.append(line)
        plain = 0 if _CURSOR_UP in line[1] else plain + 1
        if plain > 8 or len(stack) > 2_000:  # no stack of bars is taller; older redraws can wait
            yield from reversed(_replay(stack[::-1]))
            stack, plain = [], 0
    yield from reversed(_replay(stack[::-1]))


def _replay(lines: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    screen: list[tuple[int, bytes]] = []
    row = 0
    for offset, raw in lines:
        for moves, piece in enumerate(raw.split(_CURSOR_UP)):
            row = max(row - bool(moves), 0)
            if row == len(screen):
                screen.append((offset, piece))
            elif piece.strip(b"\r"):
                screen[row] = (screen[row][0], piece)
        row += 1
    return screen


def _times_at(file: BinaryIO, offsets: list[int]) -> list[float]:
    def stamp(index: int) -> tuple[int, float]:
        file.seek(index * STAMP.size)
        return STAMP.unpack(file.read(STAMP.size))

    total = os.fstat(file.fileno()).st_size // STAMP.size
    times = []
    after = 0
    for offset in offsets:
        if after < total and stamp(after)[0] <= offset:
            after = bisect_right(range(total), offset, after, key=lambda index: stamp(index)[0])
        times.append(stamp(after - 1)[1] if after else 0.0)
    return times
