"""The files in which a long stream of events goes on.

`rank0.jsonl` is the start, and is never shortened. `rank0.jsonl.7` and `rank0.jsonl.8` are the latest segments, and
`rank0.jsonl.1-6` is the summary of those before them. A summary appears under its name only once it is whole, and what
it replaces is deleted only then. So whenever a writer is killed, the newest summary and the segments after it are all
there is to read. Each file but the last is given an empty line when it is done, by which a cut one is known. A
segment also begins with one, by which an emptied one is known.
"""

import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from distdebug.recording.decoding import DAMAGED
from distdebug.recording.summary import summarize

END = b"\n"
_PART = re.compile(r"(.+\.jsonl)\.(1-)?([1-9]\d{0,11})")
_WHOLE_SEGMENTS = 2
_SHORT_BLOCK = 2**14
"""A rank's main thread waits for the GIL while a block is decoded."""
_TRIES = 5
_LONGEST_AFTER_END = 2**24


class Overtaken(Exception):
    """Segments that a follower had yet to read have been replaced by a summary."""


@dataclass
class Parts:
    """The files that follow the first one of a stream, by their numbers."""

    summaries: list[int] = field(default_factory=list)
    segments: list[int] = field(default_factory=list)

    @property
    def summarized(self) -> int:
        return max(self.summaries, default=0)

    @property
    def latest(self) -> int:
        return max([self.summarized, *self.segments])


def parts_in(folder: Path | str) -> dict[str, Parts]:
    """Return the parts of each stream that has any, by the name of its first file."""
    found: dict[str, Parts] = {}
    with suppress(OSError):  # the folder was removed
        for name in os.listdir(folder):
            if ".jsonl." in name and (match := _PART.fullmatch(name)):
                parts = found.setdefault(match[1], Parts())
                (parts.summaries if match[2] else parts.segments).append(int(match[3]))
    return found


def parts_of(first: Path) -> Parts:
    return parts_in(first.parent).get(first.name, Parts())


def segment(first: Path, number: int) -> Path:
    return Path(f"{first}.{number}") if number else first


def current(first: Path) -> Path:
    """Return the file that is being written to."""
    return segment(first, max(parts_of(first).segments, default=0))


def _summary(first: Path, last: int) -> Path:
    return Path(f"{first}.1-{last}")


def gap(first: Path, parts: Parts) -> Path | None:
    """Return a file before the last that is missing or cut short. What a summary replaces is no gap."""
    # A writer keeps only its latest segments, so if older ones are absent, it is their summary that is missing.
    summarized = parts.summarized or min(min(parts.segments, default=1) - 1, parts.latest - _WHOLE_SEGMENTS)
    paths = [first, *[_summary(first, summarized)] * (summarized > 0)]
    later = (segment(first, number) for number in range(parts.summarized + 1, parts.latest))
    broken = next((path for path in chain(paths, later) if not _is_done(path)), None) if parts.latest else None
    if broken and (now := parts_of(first)).summarized != parts.summarized:  # the writer has gone on
        return gap(first, now)
    return broken


def cut(first: Path, parts: Parts) -> Path | None:
    """Return the last file, if it is missing, emptied, or ends in half a record."""
    last = segment(first, parts.latest)
    end = _last_bytes(last, 2)
    if end == b"\n" + END or (parts.summaries and parts.latest < parts.summarized + _WHOLE_SEGMENTS):
        return segment(first, parts.latest + 1)
    return None if end.endswith(b"\n") or not (end or parts.latest) else last


def _is_done(path: Path) -> bool:
    # Another thread's events can follow the empty line.
    return any(b"\n" + END in _last_bytes(path, most) for most in (2, _LONGEST_AFTER_END))


def _last_bytes(path: Path, most: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - most, 0))
        return file.read(most)
    return b""


def whole_lines(first: Path) -> Iterator[bytes]:
    """Yield all that is left of a stream, in order."""
    parts = parts_of(first)
    later = Follower(first).read(parts) if parts.latest else []
    with first.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))  # any other is still being written
    for lines in later:
        yield from io.BytesIO(lines)


def shorten(first: Path, rank: int, budget: float) -> None:
    """Replace all but the latest segments by a summary."""
    parts = parts_of(first)
    old = [number for number in sorted(parts.segments) if parts.summarized < number <= parts.latest - _WHOLE_SEGMENTS]
    if not old:
        return
    sources = [_summary(first, parts.summarized)] if parts.summaries else []
    sources += (segment(first, number) for number in old)
    lost = DAMAGED * (old[-1] - parts.summarized > len(old) or not all(map(_is_done, sources)))
    draft = Path(f"{first}.draft")
    with draft.open("wb") as file:
        file.write((lost + summarize(_blocks([first]), _blocks(sources), rank, budget) or b"\n") + END)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(_summary(first, old[-1]))
    for number in parts.summaries:
        _summary(first, number).unlink()
    for number in (number for number in parts.segments if number <= old[-1]):
        segment(first, number).unlink()


def _blocks(paths: Iterable[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            yield from (block + file.readline() for block in iter(partial(file.read, _SHORT_BLOCK), b""))


class Follower:
    """Reads what follows the first file of a stream, while its writer may be adding files and deleting others."""

    def __init__(self, first: Path) -> None:
        self._first = first
        self._offsets: dict[int, int] = {}
        self._latest = 0
        """The latest segment that has been reached. All before it have been read to their ends."""

    def read(self, parts: Parts) -> list[bytes]:
        """Return the whole lines that are new, in blocks. Measure the first file after this, and read it before."""
        for _ in range(_TRIES):
            with suppress(OSError):
                return self._read(parts, strict=True)
            parts = parts_of(self._first)
        return self._read(parts, strict=False)

    def _read(self, parts: Parts, *, strict: bool) -> list[bytes]:
        """If it is `strict`, a missing file is taken for one that was replaced since the folder was listed."""
        summarized = parts.summarized
        if 0 < self._latest <= summarized:
            raise Overtaken
        paths = {number: segment(self._first, number) for number in sorted(parts.segments) if number > summarized}
        known = max([summarized, *self._offsets])
        is_whole = parts.latest <= known + sum(number > known for number in paths) and bool(paths or self._latest)
        if strict and not is_whole:
            raise FileNotFoundError
        if summarized and not self._latest:
            paths = {summarized: _summary(self._first, summarized), **paths}
        # The newest first, because a thread may still be writing to the one before.
        new = {number: self._new_lines(number, paths[number], strict) for number in reversed(paths)}
        self._offsets = {number: self._offsets.get(number, 0) + len(new[number] or b"") for number in paths}
        self._latest = max([self._latest, *(max(number, summarized + 1) for number in new if new[number])])
        return [DAMAGED] * (not is_whole) + [DAMAGED if it is None else it for it in reversed(new.values())]

    def _new_lines(self, number: int, path: Path, strict: bool) -> bytes | None:
        try:
            with path.open("rb") as file:
                file.seek(self._offsets.get(number, 0))
                data = file.read()
        except OSError:
            if strict:
                raise
            return None
        return data[: data.rfind(b"\n") + 1]
