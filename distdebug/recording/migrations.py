"""Upgrades the records of older formats as they are read, so that nothing else has to know about them."""

import re
from typing import Any

import msgspec

_RENAMED = {
    "Commanded": "RecipeAdded",
    "Fed": "InputChecksum",
    "Fingerprints": "StepChecksums",
    "Seen": "StackSample",
    "Unfreed": "InterruptFailed",
    "Unreduced": "UnusedParameters",
    "Untrained": "StaleOptimizer",
    "Watched": "OptimizerParameters",
}
_CHANGED = re.compile(rf'^{{"event": ?"(?:{"|".join(_RENAMED)})".*'.encode(), re.MULTILINE)


def upgrade(lines: bytes, format: int) -> bytes:
    """Rewrite whole lines of JSON in the current format. Most events have not changed, and are not decoded."""
    return _CHANGED.sub(_upgrade_line, lines) if format == 1 else lines


def _upgrade_line(line: re.Match[bytes]) -> bytes:
    try:
        return msgspec.json.encode(_from_format_1(msgspec.json.decode(line[0])))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError):
        return b"(damaged)"


def _from_format_1(event: dict[str, Any]) -> dict[str, Any]:
    event["event"] = _RENAMED.get(event["event"], event["event"])
    return event
