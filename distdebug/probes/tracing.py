"""Stops at lines of code, with `sys.settrace`. Nothing is traced unless a line is wanted."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Literal

from distdebug.probes.frames import outwards
from distdebug.probes.patches import uncompiled
from distdebug.recording.sources import SourceFiles

Step = Literal["", "line", "call"]
"""Where a thread stops next: nowhere, at its next line, or also at the first line of a function that it calls."""
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class _ThreadState(threading.local):
    step: Step = ""
    earlier_tracer: Any = None


class Tracer:
    def __init__(self, files: SourceFiles, on_line: Callable[[str], None]) -> None:
        """`on_line` is given the place that was reached, or "" after a step."""
        self._files = files
        self._on_line = on_line
        self._thread = _ThreadState()
        self._places: frozenset[str] = frozenset()
        self._by_file: dict[str, dict[int, str]] = {}
        self._update_main = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._pending_call)

    def stop_at(self, places: Iterable[str]) -> None:
        """Choose the lines to stop at, each as a real path or a cell's label, a colon and a number."""
        places = frozenset(places)
        if places == self._places:
            return
        self._places, self._by_file = places, {}
        threading.settrace(self._on_call if places else None)
        if threading.current_thread() is threading.main_thread():
            self._update()
        else:  # only a thread itself can turn its tracing on
            ctypes.pythonapi.Py_AddPendingCall(self._update_main, None)

    def step(self, step: Step) -> None:
        """Say where the calling thread stops next."""
        self._thread.step = step
        self._update()

    def _pending_call(self, _argument: object) -> int:
        self._update()
        return 0

    def _update(self) -> None:
        """Trace the calling thread and the frames that it is in, or stop tracing them."""
        thread, is_on = self._thread, sys.gettrace() == self._on_call
        if thread.step or self._places:
            for frame in outwards(sys._getframe(1)):
                frame.f_trace = self._local_tracer(frame, steps=bool(thread.step))
            if not is_on:
                thread.earlier_tracer = sys.gettrace()
                sys.settrace(self._on_call)
        elif is_on:
            for frame in outwards(sys._getframe(1)):
                frame.f_trace = None
            sys.settrace(thread.earlier_tracer)

    def _places_in(self, filename: str) -> dict[int, str]:
        if (found := self._by_file.get(filename)) is None:
            name = self._files.labels.get(filename), os.path.realpath(filename)
            parts = ((place, *place.rsplit(":", 1)) for place in self._places)
            found = self._by_file[filename] = {int(line): place for place, file, line in parts if file in name}
            if found:  # a library's file counts as the user's once they have put a breakpoint in it
                self._files.labels.setdefault(filename, self._files.label(filename))
        return found

    def _local_tracer(self, frame: FrameType, *, steps: bool) -> Any:
        code = frame.f_code
        places = self._places_in(code.co_filename)
        if steps and self._files.is_users_frame(frame):
            return self._step_in_frame
        return self._look_for_place if places and any(line in places for _, _, line in code.co_lines()) else None

    @uncompiled
    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> None:
        step = self._thread.step
        if not (step or self._places):
            self._update()
        elif step or self._places_in(frame.f_code.co_filename):
            # A cell runs each of its statements in a new frame, with none of the user's below it.
            is_users = self._files.is_users_frame
            steps = (
                bool(step) and is_users(frame) and (step == "call" or not any(map(is_users, outwards(frame.f_back))))
            )
            frame.f_trace = self._local_tracer(frame, steps=steps and frame.f_code.co_name not in _COMPREHENSIONS)

    @uncompiled
    def _look_for_place(self, frame: FrameType, event: str, _argument: Any) -> None:
        code = frame.f_code
        repeats_line = code.co_name in _COMPREHENSIONS and frame.f_lineno == code.co_firstlineno
        if event == "line" and not repeats_line and (place := self._places_in(code.co_filename).get(frame.f_lineno)):
            self._on_line(place)

    @uncompiled
    def _step_in_frame(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "line" and self._thread.step and frame.f_lineno not in self._places_in(frame.f_code.co_filename):
            self._on_line("")
        else:
            self._look_for_place(frame, event, argument)
