"""A rank that another launcher started. It is only observed, and has to tell its whole story by itself."""

import atexit
import builtins
import dis
import faulthandler
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import psutil
import torch

from distdebug.probes.frames import main_frame, outwards, position
from distdebug.probes.recorder import Recorder
from distdebug.probes.suite import Probes
from distdebug.rank import failures
from distdebug.rank.output import copy_python_output
from distdebug.rank.protocol import THREAD_PREFIX
from distdebug.recording import attempts, environment
from distdebug.recording import events as ev
from distdebug.recording.folder import node_id
from distdebug.recording.model import SAMPLE_PERIOD
from distdebug.recording.sources import OWN_CODE, SourceFiles
from distdebug.recording.writer import EventWriter
from distdebug.text.words import printable

_LOOK_EVERY = 0.1
_STALLED_AFTER = 1.0
_CLOSELY_FOR = 60.0
"""Seconds of a stall in which it is recorded every second."""
_UNSEEN_CODE = (
    "The program ended with `raise SystemExit`, whose exit code is not recorded: see the launcher's output. "
    "That of sys.exit() is."
)


def without_our_frames(error: BaseException) -> TracebackType | None:
    """Makes its traceback the one that it would have had without distdebug."""
    traces, trace, kept, ours = [], error.__traceback__, None, False
    while trace is not None:
        code = trace.tb_frame.f_code
        ours = code.co_filename.startswith(OWN_CODE) or (ours and code.co_name == "redispatch")
        traces += [] if ours else [trace]
        trace = trace.tb_next
    for trace in reversed(traces):
        kept = TracebackType(kept, trace.tb_frame, trace.tb_lasti, trace.tb_lineno)
    return error.with_traceback(kept).__traceback__


def _program() -> FrameType | None:
    """The frame of the function that mp.spawn runs, or else the outermost."""
    frames = list(outwards(main_frame()))
    return next(filter(_is_spawned, frames), frames[-1] if frames else None)


def _is_spawned(frame: FrameType) -> bool:
    code = frame.f_back and frame.f_back.f_code
    return code is not None and code.co_name == "_wrap" and code.co_filename.endswith("multiprocessing/spawn.py")


class Observer:
    def __init__(
        self, out: Path, rank: int, nproc: int, silent_checks: str, recipe: ev.Recipe | None, files: SourceFiles
    ) -> None:
        target = recipe.name if recipe else printable(os.path.basename(sys.argv[0]))
        folder = attempts.claim(out, rank, nproc, target)
        self.recorder = recorder = Recorder(rank, EventWriter(folder.events(rank)), files)
        recorder.write(ev.Started(os.getpid(), str(torch.__version__), node_id(), printable(os.getcwd())))
        if rank == 0:
            recorder.write(environment.configured({"silent_checks": silent_checks}, {}))
            if recipe:
                recorder.write(ev.RecipeAdded(recipe))
        copy_python_output(folder, rank)
        self._probes = Probes(recorder, folder, None, nproc, 0, silent_checks)
        dumping = faulthandler.is_enabled()
        self._patches = self._probes.install()
        if dumping:  # it has one destination, and the program's wish comes first
            faulthandler.enable(2)
        self._fault, self._signalled = folder.fault(rank), False
        self._program = _program()
        self._spawned = self._program is not None and _is_spawned(self._program)
        self._patches.wrap(sys, "excepthook", self._uncaught)
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(owner, name):
                self._patches.wrap(owner, name, self._exit)
        self._ending: ev.Event | None = None
        self._ended = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name=THREAD_PREFIX + "watch", daemon=True)
        self._watcher.start()
        atexit.register(lambda: self.end(getattr(sys, "last_value", None)))  # the program may replace excepthook
        if multiprocessing.parent_process() is not None:  # which may leave without calling exit handlers
            multiprocessing.util.Finalize(None, lambda: self.end(sys.exc_info()[1]), exitpriority=0)

    def _uncaught(self, original: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
        self.end(error)
        original(kind, error, without_our_frames(error) if trace is error.__traceback__ else trace)

    def _exit(self, original: Callable[..., None], code: Any = None) -> None:
        """An exit handler is not told the code. mp.spawn also ends this way, while it handles the rank's exception."""
        if threading.current_thread() is threading.main_thread():
            with suppress(Exception):
                stack = self.recorder.stack(position(frame) for frame in reversed(list(outwards(sys._getframe()))))
                error = sys.exc_info()[1]
                if code in (None, 0):
                    self._ending = ev.Finished(0, exit_stack=stack)
                elif error is not None and not any(frame.user for frame in stack[-1:]):
                    self._ending = self._ending_of(error)
                else:
                    cause = None if error is None else self.recorder.error(error)
                    self._ending = ev.Failed(0, ev.Error("SystemExit", printable(str(code)), stack, cause=cause))
        original(code)

    def _ending_of(self, error: BaseException | None) -> ev.Event:
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            return ev.Finished(0)
        if isinstance(error, KeyboardInterrupt):
            return ev.Stopped("SIGINT", self.recorder.error(error).stack)
        return ev.Failed(0, failures.describe_safely(error, self._probes))

    def _quiet_ending(self) -> ev.Event:
        """No exception was reported. Whether the program's outermost frame returned shows if there was one."""
        frame = self._program
        if frame is None or dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            return ev.Finished(0)
        if self._ending:
            return self._ending
        if self._spawned:  # mp.spawn swallows only KeyboardInterrupt
            return ev.Stopped("SIGINT", self.recorder.stack([position(frame)]))
        if multiprocessing.parent_process() is None:
            self.recorder.write(ev.Notice(_UNSEEN_CODE))
        return ev.Finished(0)

    def end(self, error: BaseException | None = None) -> None:
        if self._ended.is_set() or not self.recorder.in_rank:
            return
        self._ended.set()
        self._watcher.join(1)
        with suppress(Exception):
            told = self._ending if isinstance(error, SystemExit) else None
            ending = self._quiet_ending() if error is None else told or self._ending_of(error)
            with suppress(Exception):  # CUDA itself may be broken by now
                if isinstance(ending, ev.Finished):
                    self._probes.flights.sweep(devices=False)
                self._probes.modules.look()
                self._probes.silent.end()
                self._probes.devices.record_use()
            ending.t = time.time()
            self.recorder.write(ending)
        # Nothing of ours may keep a group alive, or run, while the interpreter is taken apart.
        self._program = None
        self._probes.groups.live.clear()
        self._probes.flights.pending.clear()

    def _watch(self) -> None:
        recorder, process = self.recorder, psutil.Process()
        latest, still_since, sampled, seen = recorder.latest, time.time(), 0.0, None
        while not self._ended.wait(_LOOK_EVERY):
            now = time.time()
            if recorder.latest is not latest:
                still_since, seen = now, None
                # The program caught the SystemExit.
                self._ending = self._ending if self._ending and now - self._ending.t < _CLOSELY_FOR else None
            recorder.harmless(self._probes.waits.look)
            stalled = now - still_since
            if now - sampled >= (1.0 if _STALLED_AFTER <= stalled < _CLOSELY_FOR else SAMPLE_PERIOD):
                sampled = now
                with suppress(Exception):
                    self._forget_survived_signal()
                    cpu = process.cpu_percent()
                    recorder.write(ev.Alive(cpu, process.memory_info().rss))
                    seen = self._see(cpu, seen) if stalled >= _STALLED_AFTER else seen
                recorder.harmless(self._probes.modules.look)
                recorder.harmless(self._probes.devices.record_memory)
            latest = recorder.latest

    def _forget_survived_signal(self) -> None:
        """SIGTERM leaves a stack in the fault file even if the program handles it and goes on."""
        with suppress(OSError):
            if self._fault.stat().st_size and b"Fatal Python error" not in self._fault.read_bytes():
                if self._signalled:
                    os.truncate(self._fault, 0)
                self._signalled = not self._signalled

    def _see(self, cpu: float, before: ev.StackSample | None) -> ev.StackSample:
        """There is nobody to ask a rank that has stalled where it is, so it says so itself."""
        stack = self.recorder.stack(position(frame) for frame in reversed(list(outwards(main_frame()))))
        seen = ev.StackSample(self.recorder.rank, stack, "busy" if cpu > 15 else "idle")
        if before is None or (before.stack, before.state) != (seen.stack, seen.state):
            self.recorder.write(seen)
        return seen
