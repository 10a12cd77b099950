"""Describes an exception for the recording, while its frames are still there to be asked."""

import sys
import traceback
import types
from collections.abc import Sized
from typing import Any

import torch

from distdebug.probes.arguments import tensor_text
from distdebug.probes.frames import variables
from distdebug.probes.models import parameters_named_in
from distdebug.probes.suite import Probes
from distdebug.rank.holders import find_holders, is_out_of_memory
from distdebug.rank.misplacement import find_misplacement
from distdebug.rank.pickling import find_unpicklable
from distdebug.rank.sharding import find_sharded_use
from distdebug.rank.shipping import safe_repr
from distdebug.recording import events as ev
from distdebug.recording.sources import OWN_CODE, SourceFiles

_MOST_LOCALS = 10
_LONGEST_CHAIN = 5
_PLAIN = (bool, int, float, complex, str, bytes, range, type(None), torch.Size, torch.dtype, torch.device)
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


def user_frames_of(error: BaseException, files: SourceFiles) -> list[types.FrameType]:
    """Innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [frame for frame in reversed(frames) if files.is_users(frame.f_code.co_filename)]


def describe_safely(error: BaseException, probes: Probes) -> ev.Error:
    try:
        return describe(error, probes)
    except Exception:  # the details come from the user's objects, which may do anything
        return probes.recorder.error(error)


def describe(error: BaseException, probes: Probes, depth: int = 0) -> ev.Error:
    recorder = probes.recorder
    described = recorder.error(error)
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and depth < _LONGEST_CHAIN:
        described.cause = describe(cause, probes, depth + 1)
        described.explicit_cause = error.__cause__ is not None
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        described.stack += recorder.stack([(error.filename, error.lineno, "<module>")])
    elif depth == 0 and (frames := user_frames_of(error, recorder.files)):
        code = ev.user_frames(described.stack)[-1].code
        described.locals = _summarise_all(variables(frames[0]), code)
    ddp = probes.models.latest_ddp() if probes.models.latest_ddp else None
    described.parameters = parameters_named_in(described.message, ddp)
    described.misplacement = find_misplacement(error, probes) if depth == 0 else None
    described.sharded_use = find_sharded_use(error, probes) if depth == 0 else None
    if is_out_of_memory(error):
        described.holders = find_holders(error, user_frames_of(error, recorder.files), probes)
    if "in DataLoader worker process" in described.message:
        described.worker_stack = recorder.files.parse_traceback(described.message)
    elif depth == 0 and "DataLoader worker (pid" in described.message:
        described.worker_stack = probes.deaths.worker_stack()
    elif (loader := _loader_being_started(error)) is not None:
        described.unpicklable = find_unpicklable(loader, recorder)
    return described


def _loader_being_started(error: BaseException) -> Any:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not any(frame.f_code.co_filename.endswith("multiprocessing/reduction.py") for frame in frames):
        return None
    starts = (f for f in frames if f.f_code.co_filename.endswith("utils/data/dataloader.py"))
    return next((loader for f in starts if (loader := variables(f).get("loader")) is not None), None)


def _summarise_all(names: dict[str, Any], code: str) -> dict[str, str]:
    """The variables on the failing line first, then tensors, then the latest of the rest."""
    words = set("".join(c if c.isalnum() or c == "_" else " " for c in code).split())
    data = {k: v for k, v in reversed(names.items()) if k[:1] not in "_." and not isinstance(v, _DEFINITIONS)}
    order = sorted(data, key=lambda name: (name not in words, not isinstance(data[name], torch.Tensor)))
    return {name: summarise(data[name]) for name in order[:_MOST_LOCALS]}


def summarise(value: Any, depth: int = 0) -> str:
    """Calls no `__repr__` of the user's, which might block, and reads no tensor, which might wait on a GPU."""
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
