"""Runs the user's code on the main thread, records how it ended, and can be made to stop."""

import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

import torch.distributed as dist

from distdebug.probes import recovery
from distdebug.probes.rendezvous import Rendezvous
from distdebug.probes.suite import Probes
from distdebug.rank import failures, inspection, shipping, targets
from distdebug.rank.displays import Displays
from distdebug.rank.protocol import Bundle, Cell, Function, Outcome, Parcel, Run, Script
from distdebug.recording import events as ev
from distdebug.text.words import shorten

_SIGNAL_AGAIN_AFTER = 0.4
_LONGEST_RECORDED_RESULT = 1_000


class Runner:
    def __init__(self, probes: Probes, rendezvous: Rendezvous, port: int) -> None:
        self._probes = probes
        self._recorder = probes.recorder
        self._rendezvous = rendezvous
        self._port = port
        self._interruptible = False
        self.failure: BaseException | None = None
        """Kept with its frames, for `job.eval`."""
        self.idle = threading.Event()
        self.idle.set()

    def run(self, command: Run) -> Outcome:
        self.failure = None
        self._probes.pauses.begin(command.pause_on)
        self._probes.fsdp.begin(command.run)
        self._probes.silent.begin()
        self._probes.groups.wait_for_ever(bool(command.pause_on))
        displays = Displays(command.target.source if isinstance(command.target, Cell) else "")
        signal.signal(signal.SIGINT, self._on_interrupt)
        ending: ev.Finished | ev.Failed
        result: Parcel | None = None
        shown: list[Bundle] = []
        try:
            try:
                self._interruptible = True
                if self._recorder.unwinding.is_set():
                    raise KeyboardInterrupt
                result, exit_stack = self._execute(command, displays)
                shown = displays.finish() if isinstance(command.target, Cell) else []
            finally:
                self._interruptible = False
                self._probes.pauses.begin(frozenset())
            self._probes.flights.sweep(devices=False)
            ending = ev.Finished(command.run, shorten(result.text, _LONGEST_RECORDED_RESULT), exit_stack)
        except BaseException as error:
            if not self._recorder.in_rank:  # a child from os.fork must not go on as a second rank
                raise
            if self._recorder.unwinding.is_set():
                return Outcome(has_group=False)
            self.failure = error
            ending = ev.Failed(command.run, failures.describe_safely(error, self._probes))
            if command.last:
                with suppress(Exception):  # the program may have closed stderr
                    failures.print_uncaught(error)
        self._recorder.harmless(self._probes.modules.look)
        with suppress(Exception):  # the user's models, or CUDA itself, may be broken by now
            self._probes.silent.end()
            self._probes.devices.record_memory()
            self._probes.devices.record_use()
            if command.last:
                self._probes.devices.survey(inspection.scope(self._recorder, self.failure))
        self._recorder.write(ending)
        return Outcome(dist.is_initialized(), ending, result, shown)

    def _execute(self, command: Run, displays: Displays) -> tuple[Parcel, ev.Stack]:
        target, files = command.target, self._recorder.files
        value: Any = None
        exit_stack: ev.Stack = ()
        try:
            if isinstance(target, Script):
                targets.run_script(target, self._recorder)
            else:
                shipping.ship_definitions_to_workers()
                self._rendezvous.provide_group()
                if isinstance(target, Function):
                    value = targets.run_function(target, files)
                elif (value := targets.run_cell(target, files)) is not None:
                    displays.show(value)
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
            exit_stack = self._recorder.error(exit).stack
        copy = not isinstance(target, Cell) or target.copy_result
        result = shipping.wrap(value) if copy else Parcel(shipping.safe_repr(value))
        if command.last:
            targets.end_program()
        return result, exit_stack

    def _on_interrupt(self, _signal: int, _frame: FrameType | None) -> None:
        if self._interruptible:
            raise KeyboardInterrupt

    def unwind(self, seconds: float) -> bool:
        """From the control thread: stop the running code. Returns whether it stopped in time."""
        deadline = time.monotonic() + seconds
        if not self._recorder.unwinding.is_set():
            self.signal()
        recovery.break_connections(self._probes)
        # The code may catch KeyboardInterrupt, or be waiting on the store instead of on a peer.
        while not self.idle.wait(min(_SIGNAL_AGAIN_AFTER, max(deadline - time.monotonic(), 0))):
            if time.monotonic() >= deadline:
                return False
            self.signal()
            recovery.cut_store(self._port)
        return True

    def signal(self) -> None:
        self._recorder.unwinding.set()
        if self._interruptible:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
