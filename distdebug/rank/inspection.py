"""Looks inside a rank from its control thread, whatever the main thread is doing."""

import ast
import ctypes
import threading
from dataclasses import replace
from types import FrameType
from typing import Any

from distdebug.probes.base import Context
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.frames import entries, main_frame, other_threads, outwards, positions, variables
from distdebug.probes.pauses import Pauses
from distdebug.probes.recorder import Recorder
from distdebug.rank import shipping
from distdebug.rank.comparing import digests
from distdebug.rank.protocol import THREAD_PREFIX, Digest, Evaluate, Parcel, ThreadStack
from distdebug.text.syntax import parse_python


def thread_stacks(recorder: Recorder) -> list[ThreadStack]:
    frames = other_threads()
    return [
        ThreadStack(thread.name, recorder.files.stack(positions(top)))
        for thread in threading.enumerate()
        if (top := frames.get(thread.ident or 0)) and not thread.name.startswith(THREAD_PREFIX)
    ]


def scope(recorder: Recorder, failure: BaseException | None) -> dict[str, Any]:
    """Return the names that the user's innermost line sees, and behind them those of its callers."""
    return _Scope(_frames(recorder, failure, main_frame())).names


def _frames(recorder: Recorder, failure: BaseException | None, top: FrameType | None) -> list[FrameType]:
    stack = outwards(top) if failure is None else (entry.tb_frame for entry in reversed(entries(failure)))
    return list(filter(recorder.files.is_users_frame, stack))


class _Scope:
    """The variables of some frames, of which the first is the innermost."""

    def __init__(self, frames: list[FrameType]) -> None:
        self.names = dict(shipping.namespace())
        self.holders: dict[str, FrameType] = {}
        """For each local variable, the frame that it is from."""
        for frame in reversed(frames):
            if frame is frames[0]:
                self.names.update(frame.f_globals)
                self.holders = {name: it for name, it in self.holders.items() if name not in frame.f_globals}
            own = variables(frame)
            self.names.update(own)
            self.holders.update(dict.fromkeys(own, frame))

    def origins(self, expression: str, besides: FrameType | None) -> tuple[tuple[str, str], ...]:
        """Return each variable that an expression reads from a frame other than `besides`, with that frame's name."""
        nodes = [node for node in ast.walk(parse_python(expression, mode="eval")) if isinstance(node, ast.Name)]
        bound = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
        frames = {node.id: self.holders.get(node.id, besides) for node in nodes if node.id not in bound}
        return tuple((name, it.f_code.co_name) for name, it in frames.items() if it and it is not besides)


def _value(request: Evaluate, context: Context, failure: BaseException | None) -> Parcel | dict[str, Digest]:
    pauses, has_finished = context.get(Pauses), context.recorder.rank in request.finished
    frames = _frames(context.recorder, failure, pauses.paused_in or main_frame())
    frames = frames[min(request.depth, max(len(frames) - 1, 0)) :]
    if has_finished and pauses.outermost:
        frames = [pauses.outermost]
    seen = _Scope(frames)
    try:
        value = eval(request.expression, seen.names)
    except NameError as error:
        if not (has_finished and error.name):
            raise
        return Parcel(f"has finished, and has no `{error.name}` left", failed=True)
    if request.digest_budget:
        return digests(value, request.digest_budget, [module for module, _ in context.models.called()])
    if has_finished:
        return replace(shipping.wrap(value), remembered=seen.origins(request.expression, None))
    return replace(shipping.wrap(value), borrowed=seen.origins(request.expression, next(iter(frames), None)))


def evaluate(request: Evaluate, context: Context, failure: BaseException | None) -> Parcel | dict[str, Digest]:
    recorder = context.recorder
    answers: list[Parcel | dict[str, Digest]] = []

    def answer() -> None:
        recorder.thread.inspecting = True
        try:
            with context.get(Gpus).reading():
                answers.append(_value(request, context, failure))
        except BaseException as error:
            described = recorder.error(error)
            answers.append(Parcel(f"{described.type}: {described.message}", failed=True))

    thread = threading.Thread(target=answer, name=THREAD_PREFIX + "eval", daemon=True)
    thread.start()
    thread.join(request.seconds)
    if answers:
        return answers[0]
    # Stops a Python loop. A thread that is blocked in C stays until its call returns.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    return Parcel(f"no result within {request.seconds:g} s", failed=True)
