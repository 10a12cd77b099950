"""Looks inside a rank from its control thread, whatever the main thread is doing."""

import ctypes
import threading
from types import FrameType
from typing import Any

from distdebug.probes.frames import main_frame, other_threads, outwards, position, variables
from distdebug.probes.recorder import Recorder
from distdebug.probes.suite import Probes
from distdebug.rank import shipping
from distdebug.rank.comparing import digests
from distdebug.rank.failures import user_frames_of
from distdebug.rank.protocol import THREAD_PREFIX, Digest, Evaluate, Parcel, ThreadStack


def thread_stacks(recorder: Recorder) -> list[ThreadStack]:
    frames = other_threads()
    return [
        ThreadStack(thread.name, recorder.files.stack([position(f) for f in outwards(top)][::-1]))
        for thread in threading.enumerate()
        if (top := frames.get(thread.ident or 0)) and not thread.name.startswith(THREAD_PREFIX)
    ]


def scope(recorder: Recorder, failure: BaseException | None, depth: int = 0) -> dict[str, Any]:
    """The names that the user's innermost line sees, and behind them those of its callers."""
    frames: list[FrameType]
    if failure is not None:
        frames = user_frames_of(failure, recorder.files)
    else:
        frames = [f for f in outwards(main_frame()) if recorder.files.is_users(f.f_code.co_filename)]
    frames = frames[min(depth, max(len(frames) - 1, 0)) :]
    names = dict(shipping.namespace())
    for frame in reversed(frames):
        if frame is frames[0]:
            names.update(frame.f_globals)
        names.update(variables(frame))
    return names


def evaluate(request: Evaluate, probes: Probes, failure: BaseException | None) -> Parcel | dict[str, Digest]:
    recorder = probes.recorder
    answers: list[Parcel | dict[str, Digest]] = []

    def answer() -> None:
        recorder.thread.inspecting = True
        try:
            probes.devices.share_current_device()
            value = eval(request.expression, scope(recorder, failure, request.depth))
            answers.append(digests(value, request.digest_budget) if request.digest_budget else shipping.wrap(value))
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
