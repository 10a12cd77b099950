"""The setting that launching and recording share."""

from distdebug.errors import UsageError

SILENT_CHECKS = ("sampled", "off", "every-step")


def how_often(silent_checks: object) -> str:
    if silent_checks is not None and silent_checks not in SILENT_CHECKS:
        raise UsageError(f"silent_checks must be {' or '.join(map(repr, SILENT_CHECKS))}, not {silent_checks!r}.")
    return str(silent_checks or SILENT_CHECKS[0])
