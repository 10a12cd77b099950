"""Reading live Python frames without disturbing them."""

import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def other_threads() -> dict[int, FrameType]:
    """Their top frames. With the caller's own among them, a cycle would keep them all, and their tensors, alive."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def position(frame: FrameType, line: int | None = None) -> tuple[str, int, str]:
    return frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's locals."""
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, which would keep the user's tensors alive after
    # their `del`. A fourth reference means that the program holds `locals()` itself, and a traced frame
    # copies the snapshot back.
    code = frame.f_code
    is_snapshot = type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and frame.f_trace is None and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return copy
