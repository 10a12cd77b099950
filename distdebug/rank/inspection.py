"""Looks inside a rank from its control thread, whatever the main thread is doing."""

import ctypes
import threading
from typing import Any

from distdebug.probes.base import Context
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.frames import entries, main_frame, other_threads, outwards, positions, variables
from distdebug.probes.recorder import Recorder
from distdebug.rank import shipping
from distdebug.rank.comparing import digests
from distdebug.rank.protocol import THREAD_PREFIX, Digest, Evaluate, Parcel, ThreadStack


def thread_stacks(recorder: Recorder) -> list[ThreadStack]:
    frames = other_threads()
    return [
        ThreadStack(thread.name, recorder.files.stack(positions(top)))
        for thread in threading.enumerate()
        if (top := frames.get(thread.ident or 0)) and not thread.name.startswith(THREAD_PREFIX)
    ]


def scope(recorder: Recorder, failure: BaseException | None, depth: int = 0) -> dict[str, Any]:
    """Return the names that the user's innermost line sees, and behind them those of its callers."""
    stack = outwards(main_frame()) if failure is None else (entry.tb_frame for entry in reversed(entries(failure)))
    frames = list(filter(recorder.files.is_users_frame, stack))
    frames = frames[min(depth, max(len(frames) - 1, 0)) :]
    names = dict(shipping.namespace())
    for frame in reversed(frames):
        if frame is frames[0]:
            names.update(frame.f_globals)
        names.update(variables(frame))
    return names


def evaluate(request: Evaluate, context: Context, failure: BaseException | None) -> Parcel | dict[str, Digest]:
    recorder = context.recorder
    answers: list[Parcel | dict[str, Digest]] = []

    def answer() -> None:
        recorder.thread.inspecting = True
        try:
            with context.get(Gpus).reading():
                value = eval(request.expression, scope(recorder, failure, request.depth))
                budget = request.digest_budget
                answers.append(digests(value, budget) if budget else shipping.wrap(value))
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
