"""Keeps a job's text from acting on a terminal or reordering a page. All that shows such text calls this module."""

import re
from typing import Any

# All of C0 but tab and newline, DEL, C1, the line separators, Unicode's bidi controls, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")
SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\([0B]")
"""A whole command to a terminal, such as a colour, a move of the cursor, a window's title or a link."""
_RESET = "\x1b[0m"
_FOR_LOGS = re.compile(r"(\x1b\[[0-9;]*m|\x1b\[A|\r)")


def escaped(text: str) -> str:
    r"""Write each control character as Python would, such as `\x1b`. In a string literal, it means the same."""
    return text if text.isprintable() else _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def visible(text: str) -> str:
    """Drop colours, and escape the other control characters, so that the reader sees all that the text holds."""
    return text if text.isprintable() else escaped(_COLOUR.sub("", text).replace("\r\n", "\n"))


def coloured(text: str) -> str:
    """Keep the colours of a program's output, drop its other commands to a terminal, and escape what is left."""
    return _keeping(_COLOUR, text)


def for_terminal(line: bytes) -> bytes:
    """Return the last redraw of a line of output, `coloured`. Its colours end with it, so they cannot hide the next."""
    text = coloured(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="backslashreplace"))
    return (text + _RESET if "\x1b" in text and not text.endswith(_RESET) else text).encode()


def as_logged(text: str) -> str:
    """Return what `coloured` does, but keep the returns and upward moves with which progress bars redraw."""
    return _keeping(_FOR_LOGS, text)


def _keeping(kept: re.Pattern[str], text: str) -> str:
    pieces = kept.split(text)
    pieces[::2] = [escaped(SEQUENCE.sub("", piece).replace("\0", "")) for piece in pieces[::2]]
    return "".join(pieces)


def all_visible(data: Any) -> Any:
    """Make every string in some JSON data `visible`."""
    if isinstance(data, str):
        return visible(data)
    if isinstance(data, dict):
        return {all_visible(key): all_visible(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(all_visible, data))
    return tuple(map(all_visible, data)) if isinstance(data, tuple) else data


def in_json(text: str) -> str:
    """Escape the control characters that a JSON encoder leaves as they are. The data stays the same."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
