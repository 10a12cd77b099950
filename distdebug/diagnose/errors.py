"""Recognises the errors by which a backend says that another rank did not take part."""

import re

from distdebug.recording.events import Error

_TIMEOUT = r"Timed out waiting \d+ms|Watchdog caught collective|failed to pass monitoredBarrier|wait timeout after"
_CLOSED = (
    r"Connection (closed|reset) by (remote )?peer|Read error \[|Broken pipe|pair closure|remote process exited|"
    r"connectFullMesh failed"
)
_GLOO_SOURCE = re.compile(r"gloo/[\w/]+\.(cc|h):\d+\]")
_BACKEND_FILES = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/", "torch/_ops.py", "torch/futures/")


def lost_peer(error: Error | None) -> bool:
    """Whether an error says only that another rank went away or never came."""
    return _backend_says(error, f"{_TIMEOUT}|{_CLOSED}")


def timed_out(error: Error | None) -> bool:
    """Whether the group's own timeout raised this error, and not a peer's going away."""
    return _backend_says(error, _TIMEOUT)


def _backend_says(error: Error | None, pattern: str) -> bool:
    if error is None:
        return False
    return (_is_from_backend(error) and bool(re.search(pattern, error.message))) or _backend_says(error.cause, pattern)


def _is_from_backend(error: Error) -> bool:
    """A database client says "Connection reset by peer" too, so the words alone prove nothing."""
    if not error.stack or error.worker_stack:
        return False
    raised_in_torch = not error.stack[-1].user and any(part in error.stack[-1].file for part in _BACKEND_FILES)
    # `work.wait()` has no Python frame, but gloo begins its messages with its own file and line.
    if error.type == "RuntimeError":
        return raised_in_torch or bool(_GLOO_SOURCE.search(error.message))
    return error.type in ("DistBackendError", "DistStoreError")
