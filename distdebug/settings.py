"""Checks of the settings that launching, recording and loading share."""

import math
from numbers import Real
from typing import Any

from distdebug.errors import UsageError

SILENT_CHECKS = ("sampled", "off", "every-step")


def how_often(silent_checks: object) -> str:
    if silent_checks is not None and silent_checks not in SILENT_CHECKS:
        raise UsageError(f"silent_checks must be {' or '.join(map(repr, SILENT_CHECKS))}, not {silent_checks!r}.")
    return str(silent_checks or SILENT_CHECKS[0])


def seconds(name: str, value: Any, *, zero: bool = True) -> float | None:
    if value is None or value == math.inf:
        return None
    if not isinstance(value, Real) or not (float(value) > 0 or (zero and value == 0)):
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)
