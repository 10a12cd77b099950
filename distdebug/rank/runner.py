"""Runs the user's code on the main thread, records how it ended, and can be made to stop."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch.distributed as dist

from distdebug.probes import suite
from distdebug.probes.base import Context, Probe
from distdebug.probes.c10d import recovery
from distdebug.probes.c10d.backend import backends_in
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.c10d.rendezvous import Rendezvous
from distdebug.probes.devices.placement import Placement
from distdebug.probes.pauses import Pauses
from distdebug.rank import differences, failures, inspection, shipping, targets
from distdebug.rank.edits import Edits
from distdebug.rank.endings import is_success
from distdebug.rank.protocol import Cell, Function, News, Outcome, Parcel, Run, Script, is_spawned
from distdebug.recording import events as ev
from distdebug.text.words import shorten

_SIGNAL_AGAIN_AFTER = 0.4
_LONGEST_RECORDED_RESULT = 1_000


class Runner:
    def __init__(self, context: Context, rendezvous: Rendezvous, port: int, send: Callable[[News], None]) -> None:
        self._context = context
        self._recorder = context.recorder
        self._rendezvous = rendezvous
        self.store_port = port
        self._send = send
        self.edits = Edits(self._recorder)
        self._lost_locals = failures.LostLocals(self._recorder)
        self.interruptible = False
        """Whether the user's code is running."""
        self.failure: BaseException | None = None
        """The exception that ended the latest run, kept with its frames for `job.eval`."""
        self.idle = threading.Event()
        self.idle.set()

    def run(self, command: Run) -> Outcome:
        self._begin(command.run, command.pause_on)
        signal.signal(signal.SIGINT, self._on_interrupt)
        ending: ev.Finished | ev.Failed
        result: Parcel | None = None
        try:
            try:
                self.interruptible = True
                if self._recorder.interrupted.is_set():
                    raise KeyboardInterrupt
                result, exit_stack = self._execute(command)
            finally:
                self.interruptible = False
                self._context.get(Pauses).end()
            ending = ev.Finished(command.run, shorten(result.text, _LONGEST_RECORDED_RESULT), exit_stack)
        except BaseException as error:
            if not self._recorder.in_rank:  # a child from os.fork must not go on as a second rank
                raise
            self._lost_locals.note(error)
            if self._recorder.interrupted.is_set():
                return Outcome(has_group=False)
            self.failure = error
            ending = ev.Failed(command.run, failures.describe(error, self._context))
            if command.last:
                with suppress(Exception):  # the program may have closed stderr
                    failures.print_uncaught(error)
        self._record_end(ending, last=command.last)
        return Outcome(dist.is_initialized(), ending, result)

    def follow(self, run: int, pause_on: frozenset[str]) -> None:
        """Take the program that the main thread is running already for this run."""
        self._begin(run, pause_on)
        self.interruptible = True
        self.idle.clear()

    def end_followed(self, run: int, error: BaseException | None) -> None:
        """Record how that program has ended."""
        self.interruptible = False  # an interrupt is repeated until the rank is idle, and would now end the process
        signal.signal(signal.SIGINT, self._on_interrupt)
        targets.flush_files()
        exit_stack: ev.Stack = ()
        if error is None or is_success(error):
            exit_stack, error = self._recorder.error(error).stack if error else (), None
            try:
                try:
                    self.interruptible = True
                    self._wait_for_backends()
                finally:
                    self.interruptible = False
            except BaseException as late:
                error = late
        self._context.get(Pauses).end()
        if not self._recorder.interrupted.is_set():
            self.failure = error
            failed = None if error is None else ev.Failed(run, failures.describe(error, self._context))
            self._record_end(failed or ev.Finished(run, "None", exit_stack), last=True)
        self.idle.set()

    def _begin(self, run: int, pause_on: frozenset[str]) -> None:
        self.failure = None
        self._recorder.write(ev.RunBegan())
        self._context.get(Pauses).begin(pause_on)
        self._context.get(Groups).suspend_timeouts(bool(pause_on))
        suite.begin_run(self._context, run)

    def _wait_for_backends(self) -> None:
        for backend in backends_in(self._context):
            backend.finish()

    def _record_end(self, ending: ev.Finished | ev.Failed, *, last: bool) -> None:
        self._context.call(Probe.on_run_end)
        if last:
            with suppress(Exception):  # the user's models may be broken by now
                self._context.get(Placement).survey(inspection.scope(self._recorder, self.failure))
        self._recorder.write(ending)

    def _execute(self, command: Run) -> tuple[Parcel, ev.Stack]:
        target, files = command.target, self._recorder.files
        value: Any = None
        exit_stack: ev.Stack = ()
        if not isinstance(target, Cell) and target.plan:
            from distdebug.rank.verify import reference  # here, because other jobs need none of it

            reference.install(self._context, target.plan)
        try:
            if isinstance(target, Script):
                with differences.noted(self._recorder, targets.script_path(target)):
                    targets.run_script(target, files, self._recorder)
            else:
                shipping.ship_definitions_to_workers()
                with self.edits.checked(command.redefined, autoreload=command.autoreload):
                    if not is_spawned(target):
                        self._rendezvous.provide_group()
                    if isinstance(target, Function):
                        value = targets.run_function(target, files, self._recorder.rank)
                    else:
                        value = targets.run_cell(target, files, self._send)
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
            exit_stack = self._recorder.error(exit).stack
        self._wait_for_backends()
        displayed = isinstance(target, Cell) and target.ipython
        result = Parcel(shipping.safe_repr(value)) if displayed else shipping.wrap(value)
        if command.last:
            targets.end_program()
        return result, exit_stack

    def _on_interrupt(self, _signal: int, _frame: FrameType | None) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def unwind(self, seconds: float) -> bool:
        """Stop the running code, from the control thread. Returns whether it stopped in time."""
        if not self._recorder.interrupted.is_set():
            self.signal()
        recovery.free_waits(self._context)
        deadline = time.monotonic() + seconds
        # The code may catch KeyboardInterrupt, or be waiting on the store instead of on a peer.
        while not self.idle.wait(min(_SIGNAL_AGAIN_AFTER, max(deadline - time.monotonic(), 0))):
            if time.monotonic() >= deadline:
                return False
            self.signal()
            recovery.cut_store(self.store_port)
        return True

    def signal(self) -> None:
        self._recorder.interrupted.set()
        if self.interruptible:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
