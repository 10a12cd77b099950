"""Describes an exception for the recording, while its frames are still there to be asked."""

import sys
import traceback
import types
from collections.abc import Sized
from contextlib import suppress
from typing import Any

import torch

from distdebug.probes.base import Context, Probe
from distdebug.probes.frames import entries, variables
from distdebug.probes.recorder import Recorder
from distdebug.probes.tensors import tensor_text
from distdebug.rank.shipping import safe_repr
from distdebug.recording import events as ev
from distdebug.recording.sources import OWN_CODE

_MOST_LOCALS = 10
_LONGEST_CHAIN = 5
_PLAIN = (bool, int, float, complex, str, bytes, range, type(None), torch.Size, torch.dtype, torch.device)
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


def describe(exception: BaseException, context: Context) -> ev.Error:
    recorder = context.recorder
    error = _with_causes(exception, recorder)
    frames = list(filter(recorder.files.is_users_frame, (entry.tb_frame for entry in entries(exception))))
    if frames and not isinstance(exception, SyntaxError):
        with suppress(Exception):  # the user's objects may do anything
            error.locals = _summarise_all(variables(frames[-1]), ev.user_frames(error.stack)[-1].code)
    context.call(Probe.on_error, exception, error)
    return error


def _with_causes(exception: BaseException, recorder: Recorder, depth: int = 0) -> ev.Error:
    error = recorder.error(exception)
    cause = exception.__cause__ or (None if exception.__suppress_context__ else exception.__context__)
    if cause is not None and depth < _LONGEST_CHAIN:
        error.cause, error.explicit_cause = _with_causes(cause, recorder, depth + 1), exception.__cause__ is not None
    if isinstance(exception, SyntaxError) and exception.filename and exception.lineno:
        error.stack += recorder.stack([(exception.filename, exception.lineno, "<module>")])
    return error


def _summarise_all(names: dict[str, Any], code: str) -> dict[str, str]:
    """Summarise the variables on the failing line first, then tensors, then the latest of the rest."""
    words = set("".join(c if c.isalnum() or c == "_" else " " for c in code).split())
    data = {k: v for k, v in reversed(names.items()) if k[:1] not in "_." and not isinstance(v, _DEFINITIONS)}
    order = sorted(data, key=lambda name: (name not in words, not isinstance(data[name], torch.Tensor)))
    return {name: summarise(data[name]) for name in order[:_MOST_LOCALS]}


def summarise(value: Any, depth: int = 0) -> str:
    """Describe a value without calling the user's `__repr__` or reading a tensor, since either might block."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        shape = "nested" if value.is_nested else tensor_text(value)
        return f"{'DTensor ' if kind.__name__ == 'DTensor' else ''}{shape} on {value.device}"
    if kind in _PLAIN or kind.__module__.startswith("pathlib"):
        return safe_repr(value[:100] if kind in (str, bytes) else value, 80)
    if kind.__name__ == "ndarray":
        return f"ndarray {tensor_text(value)}"
    if kind is dict and len(value) <= 4 and depth == 0:
        return "{" + ", ".join(f"{summarise(k, 1)}: {summarise(v, 1)}" for k, v in value.items()) + "}"
    if kind in (list, tuple) and len(value) <= 4 and depth == 0:
        items = ", ".join(summarise(item, 1) for item in value)
        return f"[{items}]" if kind is list else f"({items})"
    if kind.__module__ in ("builtins", "collections") and isinstance(value, Sized):
        return f"{kind.__name__} of {len(value)}"
    return kind.__name__


class LostLocals:
    """Explains the NameError of a cell that looks for a local variable of a function that failed or hung."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._functions: dict[str, str] = {}
        """The function that had each variable. The values are not kept, so that their tensors are freed."""

    def note(self, error: BaseException) -> None:
        """Take in the exception that ended a run."""
        codes = [it.tb_frame.f_code for it in entries(error) if self._recorder.files.is_users_frame(it.tb_frame)]
        if functions := [code for code in codes if code.co_name != "<module>"]:
            self._functions = {name: it.co_name for it in functions for name in (*it.co_varnames, *it.co_cellvars)}
        elif isinstance(error, NameError) and (name := error.name) in self._functions:
            text = (
                f"`{name}` was a local variable of {self._functions[name]}(). A cell sees only globals, and frees the "
                f'locals of the run before it. Run that code again, and then use job.eval("{name}") before any cell.'
            )
            self._recorder.write(ev.Notice(text))


def print_uncaught(error: BaseException) -> None:
    """Leave in the log what Python would have printed."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        return
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(OWN_CODE):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)
