"""A rank that another launcher started. Nobody watches it from outside, so it records its own stalls and ending."""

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
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
import torch

from distdebug.options import Options
from distdebug.probes import suite
from distdebug.probes.base import Context, Probe, Settings
from distdebug.probes.frames import main_frame, outwards, position, positions, without_our_frames
from distdebug.probes.patches import Patches
from distdebug.probes.recorder import Recorder
from distdebug.rank import failures
from distdebug.rank.output import copy_python_output
from distdebug.rank.protocol import THREAD_PREFIX
from distdebug.rank.unwritten import RelayingWriter
from distdebug.recording import attempts, environment, nvml
from distdebug.recording import events as ev
from distdebug.recording.folder import node_id
from distdebug.recording.model import SAMPLE_PERIOD
from distdebug.recording.sources import SourceFiles
from distdebug.text.controls import visible
from distdebug.text.words import printable

_TICK = 0.1
_STALLED_AFTER = 1.0
_CLOSELY_FOR = 60.0
"""For so many seconds of a stall, a sample is taken every second."""
_WARN_AFTER = 10.0
"""A rank that can no longer write its recording names a stall of so many seconds on stderr."""
_EXITS = ("SystemExit", "SIGTERMException")
"""The second is the subclass with which Lightning ends after a SIGTERM."""
_UNSEEN_CODE = (
    "The program ended with `raise SystemExit`, whose exit code is not recorded: see the launcher's output. "
    "That of sys.exit() is."
)


def _warn(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"distdebug: {visible(text)}\n".encode())


@cache
def _warn_of_loss(rank: int) -> None:
    _warn(f"rank {rank} can no longer write its recording, and goes on without it.")


def _warn_of_stall(seen: ev.StackSample, seconds: float) -> None:
    for frame in (ev.user_frames(seen.stack) or seen.stack)[-1:]:
        stall = f"rank {seen.rank} has run no op or step for {seconds:.0f} s"
        _warn(f"{stall}, and is {seen.state} at {frame.place}  {frame.code}")


def _program() -> FrameType | None:
    """Return the frame of the function that mp.spawn runs, or else the outermost."""
    frames = list(outwards(main_frame()))
    return next(filter(_is_spawned, frames), frames[-1] if frames else None)


def _is_spawned(frame: FrameType) -> bool:
    code = frame.f_back and frame.f_back.f_code
    return code is not None and code.co_name == "_wrap" and code.co_filename.endswith("multiprocessing/spawn.py")


class Observer:
    def __init__(self, out: Path, rank: int, options: Options, recipe: ev.Recipe | None, files: SourceFiles) -> None:
        nproc, silent_checks = options.nproc, options.silent_checks
        target = recipe.name if recipe else printable(os.path.basename(sys.argv[0]))
        folder = attempts.claim(out, rank, nproc, target)
        self._writer = RelayingWriter(folder, rank, options.bytes_for_each_rank, lambda _event: _warn_of_loss(rank))
        self.recorder = recorder = Recorder(rank, self._writer, files)
        local_rank = int(given) if (given := os.environ.get("LOCAL_RANK", "")).isdecimal() else None
        recorder.write(ev.Started(os.getpid(), str(torch.__version__), node_id(), printable(os.getcwd()), local_rank))
        if rank == 0:
            recorder.write(environment.configured({"silent_checks": silent_checks}, {}))
            if recipe:
                recorder.write(ev.RecipeAdded(recipe))
        copy_python_output(folder, rank)
        self._context = Context(
            recorder, Settings(nproc, folder, silent_checks, rank if local_rank is None else local_rank)
        )
        dumping = faulthandler.is_enabled()
        suite.install(self._context)
        if dumping:  # it has one destination, and the program's wish comes first
            faulthandler.enable(2)
        self._fault, self._signalled = folder.fault(rank), False
        self._sigterm: ev.Stopped | None = None
        self._program = _program()
        self._spawned = self._program is not None and _is_spawned(self._program)
        patches = Patches()
        patches.wrap(sys, "excepthook", self._uncaught)
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            if hasattr(owner, name):
                patches.wrap(owner, name, self._exit)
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
                stack = self.recorder.stack(positions(sys._getframe()))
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
        return ev.Failed(0, failures.describe(error, self._context))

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
            self._look_for_sigterm()
            if self._sigterm and (not isinstance(ending, ev.Failed) or ending.error.type in _EXITS):
                ending = self._sigterm  # a program that was told to stop has not finished, however neatly it leaves
            self._context.call(Probe.on_run_end)
            ending.t = time.time()
            self.recorder.write(ending)
        self._program = None
        self._context.call(Probe.on_exit)

    def _watch(self) -> None:
        with ExitStack() as cleanup:
            gpus = 0
            with suppress(Exception):
                gpus = cleanup.enter_context(nvml.session())
            self._sample_until_end(gpus)

    def _sample_until_end(self, gpus: int) -> None:
        recorder, process = self.recorder, psutil.Process()
        latest, still_since, sampled, seen = recorder.latest, time.time(), 0.0, None
        has_warned = False
        while not self._ended.wait(_TICK):
            now = time.time()
            if recorder.latest is not latest:
                still_since, seen, has_warned = now, None, False
                # The program caught the SystemExit.
                self._ending = self._ending if self._ending and now - self._ending.t < _CLOSELY_FOR else None
            self._context.call(Probe.on_tick)
            stalled = now - still_since
            if now - sampled >= (1.0 if _STALLED_AFTER <= stalled < _CLOSELY_FOR else SAMPLE_PERIOD):
                sampled = now
                with suppress(Exception):
                    self._forget_survived_signal()
                    cpu = process.cpu_percent()
                    recorder.write(ev.Alive(cpu, process.memory_info().rss, self._read_gpus(gpus, process)))
                    seen = self._sample_stack(cpu, seen) if stalled >= _STALLED_AFTER else seen
                self._context.call(Probe.on_sample)
            if self._writer.error and seen and stalled >= _WARN_AFTER and not has_warned:
                has_warned = True
                _warn_of_stall(seen, stalled)
            latest = recorder.latest

    def _read_gpus(self, gpus: int, process: psutil.Process) -> tuple[ev.GpuReading, ...]:
        readings = nvml.read_all(gpus, {self.recorder.rank: process})
        return tuple(gpu for gpu in readings if gpu.processes or self._context.settings.local_rank == 0)

    def _look_for_sigterm(self) -> bool:
        """SIGTERM leaves a stack in the fault file even if the program handles it. Returns whether one is there."""
        with suppress(OSError):
            if self._fault.stat().st_size and "Fatal Python error" not in (text := self._fault.read_text("utf-8")):
                self._sigterm = ev.Stopped("SIGTERM", self.recorder.files.parse_fault(text), handled=True)
                return True
        return False

    def _forget_survived_signal(self) -> None:
        """Empty the fault file, or the reader would go on taking the rank for dead."""
        if self._look_for_sigterm():
            if self._signalled:
                os.truncate(self._fault, 0)
            self._signalled = not self._signalled

    def _sample_stack(self, cpu: float, before: ev.StackSample | None) -> ev.StackSample:
        """Record where a stalled rank is, since no launcher will ask it."""
        stack = self.recorder.stack(positions(main_frame()))
        seen = ev.StackSample(self.recorder.rank, stack, "busy" if cpu > 15 else "idle")
        if before is None or (before.stack, before.state) != (seen.stack, seen.state):
            self.recorder.write(seen)
        return seen
