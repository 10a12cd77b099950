"""Turns lines of JSON into events."""

from contextlib import suppress
from functools import reduce
from operator import or_

import msgspec

from distdebug.recording.events import Event

DAMAGED = b"(damaged)\n"
"""A line that stands for records that were lost."""
_DECODER: msgspec.json.Decoder[Event] = msgspec.json.Decoder(reduce(or_, Event.__subclasses__()))
_BAD_RECORD = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_KNOWN = frozenset(each.__name__ for each in Event.__subclasses__())


class Unknown(msgspec.Struct):
    """An event of a type that a later release added."""

    event: str


Record = Event | Unknown | None
"""None stands for a damaged record."""
Batch = list[Record]


def decode(lines: bytes) -> Batch:
    with suppress(*_BAD_RECORD):
        return _DECODER.decode_lines(lines)  # type: ignore[return-value]
    return [_decode_line(line) for line in lines.splitlines() if line]


def _decode_line(line: bytes) -> Record:
    with suppress(*_BAD_RECORD):
        return _DECODER.decode(line)
    with suppress(*_BAD_RECORD):
        unknown = msgspec.json.decode(line, type=Unknown)
        return unknown if unknown.event.isidentifier() and unknown.event not in _KNOWN else None
    return None
