"""Reading live Python frames without disturbing them."""

import inspect
import linecache
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from distdebug.recording.sources import OWN_CODE, Position, SourceFiles


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def other_threads() -> dict[int, FrameType]:
    """Return the other threads' top frames. The caller's own would make a cycle that keeps tensors alive."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def position(frame: FrameType, line: int | None = None) -> Position:
    return frame.f_code.co_filename, line or frame.f_lineno or 0, frame.f_code.co_name


def positions(frame: FrameType | None) -> list[Position]:
    """Return the positions of a frame and its callers, outermost first."""
    return [position(each) for each in outwards(frame)][::-1]


def entries(exception: BaseException) -> list[TracebackType]:
    """Return the entries of a traceback that are not distdebug's own, outermost first."""
    found, entry = [], exception.__traceback__
    while entry is not None:
        found += [] if entry.tb_frame.f_code.co_filename.startswith(OWN_CODE) else [entry]
        entry = entry.tb_next
    return found


def without_our_frames(error: BaseException) -> TracebackType | None:
    """Give an exception the traceback that it would have had without distdebug."""
    traces, trace, kept, ours = [], error.__traceback__, None, False
    while trace is not None:
        code = trace.tb_frame.f_code
        ours = code.co_filename.startswith(OWN_CODE) or (ours and code.co_name == "redispatch")
        traces += [] if ours else [trace]
        trace = trace.tb_next
    for trace in reversed(traces):
        kept = TracebackType(kept, trace.tb_frame, trace.tb_lasti, trace.tb_lineno)
    return error.with_traceback(kept).__traceback__


def user_variables(exception: BaseException, files: SourceFiles) -> dict[str, Any]:
    """Return the variables of the user's frames in a traceback. Inner frames hide outer ones."""
    frames = filter(files.is_users_frame, (entry.tb_frame for entry in entries(exception)))
    return {name: value for frame in frames for name, value in variables(frame).items()}


def is_from_signal_handler(exception: BaseException) -> bool:
    """Whether a signal handler raised it, as torch's does when a DataLoader worker dies."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(entry.tb_frame.f_code in codes for entry in entries(exception))


def is_self(frame: FrameType, name: str, value: Any) -> bool:
    """Whether a variable is the object whose method a frame runs."""
    code = frame.f_code
    is_function = getattr(frame.f_globals.get(code.co_name), "__code__", None) is code  # as in `def train(model)`
    return code.co_varnames[:1] == (name,) and hasattr(type(value), code.co_name) and not is_function


def source_of(filename: str) -> str:
    return "".join(linecache.getlines(filename))


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's locals."""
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
