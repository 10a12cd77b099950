"""Works out how a program ended. Python tells an exit handler neither the exception nor the exit code."""

import builtins
import dis
import sys
import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from types import FrameType, TracebackType
from typing import Any

from distdebug.probes.frames import entries, main_frame, outwards


class UnseenExit(SystemExit):
    """Stands for a `raise SystemExit`, which leaves no trace of its code."""


class Program:
    """The code that the main thread runs. Make it early, so that it sees every call of `sys.exit`."""

    def __init__(self) -> None:
        self._outermost: FrameType | None = None
        self._exit: SystemExit | None = None
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if original := getattr(owner, name, None):
                setattr(owner, name, update_wrapper(partial(self._on_exit, original), original))

    def find(self) -> None:
        """Take hold of the outermost frame while the program runs. Later it shows whether the program returned."""
        self._outermost = [self._outermost, *outwards(main_frame())][-1]

    def _on_exit(self, original: Callable[..., None], code: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._exit = _raised_in(SystemExit(code), sys._getframe(1))
            self._exit.__context__ = sys.exc_info()[1]
        original(code)

    def ending(self) -> BaseException | None:
        """Return the exception that ended the program, or None if it returned."""
        frame = self._outermost
        if frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return None
        return getattr(sys, "last_value", None) or self._exit or _raised_in(UnseenExit(), frame)

    def forget(self) -> None:
        """Let go of the frames, so that the program's variables end in the usual order."""
        self._outermost = self._exit = None


def _raised_in(exit: SystemExit, innermost: FrameType | None) -> SystemExit:
    trace = None
    for frame in outwards(innermost):
        trace = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno or 0)
    return exit.with_traceback(trace)


def is_success(ending: BaseException | None) -> bool:
    return ending is None or (isinstance(ending, SystemExit) and ending.code in (None, 0))


def behind_spawn(error: BaseException) -> BaseException:
    """mp.spawn turns a rank's exception into `sys.exit(1)`. Return that exception, or else `error` itself."""
    raisers = [entry.tb_frame.f_globals.get("__name__") for entry in entries(error)[-1:]]
    return (error.__context__ or error) if raisers == ["torch.multiprocessing.spawn"] else error
