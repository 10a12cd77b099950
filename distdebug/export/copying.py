"""Makes the scrubbed copy of a recording."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import msgspec

from distdebug.recording import segments
from distdebug.recording.folder import COMMAND, Folder, Manifest
from distdebug.recording.logs import STAMP, Log
from distdebug.text import controls
from distdebug.views.scrubbing import Scrubber

_BLOCK = 1 << 20
# The most common events, which hold only numbers and fixed words.
_WORDLESS = tuple(f'{{"event":"{name}",'.encode() for name in ("Completed", "Ended", "Transition", "UnitAction"))


def copy(source: Folder, manifest: Manifest, target: Folder, scrubber: Scrubber, log_bytes: int | None) -> bool:
    """Copy a recording, keeping only the last `log_bytes` of each log. Returns whether any log was cut."""
    cut = _copy_once(source, manifest, target, scrubber, log_bytes)
    # A secret that one place gave away may also stand in the places before it.
    return _copy_once(source, manifest, target, scrubber, log_bytes) if scrubber.start_over() else cut


def _copy_once(source: Folder, manifest: Manifest, target: Folder, scrubber: Scrubber, log_bytes: int | None) -> bool:
    name = controls.visible(scrubber.text(manifest.target))
    anonymous = msgspec.structs.replace(manifest, host="", pid=0, target=name)
    target.manifest.write_bytes(msgspec.json.encode(anonymous) + b"\n")
    _copy_events(source.journal, target.journal, scrubber)
    _copy_events(source.notes, target.notes, scrubber)
    cut = False
    for rank in range(manifest.nproc):
        _copy_events(source.events(rank), target.events(rank), scrubber)
        with suppress(OSError):
            if fault := source.fault(rank).read_text(errors="replace"):
                target.fault(rank).write_text(controls.visible(scrubber.text(fault)))
    for rank in (*range(manifest.nproc), COMMAND):
        log = Log(source, rank)
        start = 0 if log_bytes is None else max(log.size() - log_bytes, 0)
        cut |= start > 0
        if log.size():
            _copy_log(log, start, target, scrubber)
    return cut


def _copy_events(source: Path, target: Path, scrubber: Scrubber) -> None:
    if not source.is_file():
        return
    with target.open("wb") as copied:
        for line in segments.whole_lines(source):
            copied.write(line if line.startswith(_WORDLESS) or line.isspace() else _event(line, scrubber))


def _event(line: bytes, scrubber: Scrubber) -> bytes:
    try:
        clean = msgspec.json.encode(scrubber.event(msgspec.json.decode(line, type=dict)))
        return controls.in_json(clean.decode()).encode() + b"\n"
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return b"(damaged)\n"


def _blocks(log: Log, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines, so that no secret is cut in two. A first line that is not whole is left out."""
    end, pending, partial = log.size(), b"", start > 0
    while start + len(pending) < end and (block := log.read(start + len(pending), max(_BLOCK, len(pending)))):
        pending += block
        whole = len(pending) if start + len(pending) >= end else pending.rfind(b"\n") + 1
        skip = (pending.find(b"\n", 0, whole) + 1 or whole) if partial else 0
        if whole:
            yield start + skip, pending[skip:whole]
            start, pending, partial = start + whole, pending[whole:], False


def _copy_log(log: Log, start: int, target: Folder, scrubber: Scrubber) -> None:
    def offsets(data: bytes, first: int) -> list[int]:
        return list(accumulate((len(line) + 1 for line in data.split(b"\n")[:-1]), initial=first))

    latest = None
    with target.log(log.rank).open("wb") as text, target.log_times(log.rank).open("wb") as times:
        for offset, data in _blocks(log, start):
            clean = controls.as_logged(scrubber.text(data.decode(errors="backslashreplace"))).encode()
            for new, t in zip(offsets(clean, text.tell()), log.times(offsets(data, offset)), strict=False):
                if t != latest:
                    times.write(STAMP.pack(new, latest := t))
            text.write(clean)
