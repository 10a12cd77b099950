"""A rank's three threads: the main one runs code, one answers the launcher, and one watches for waits.

They are separate so that a hung rank can still answer.
"""

import gc
import itertools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from distdebug.probes import suite
from distdebug.probes.base import Context, Probe, Settings
from distdebug.probes.c10d import recovery
from distdebug.probes.c10d.collectives import Collectives
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.c10d.rendezvous import Rendezvous
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.devices.peaks import MemoryPeaks
from distdebug.probes.devices.placement import Placement
from distdebug.probes.patches import Patches
from distdebug.probes.pauses import Pauses
from distdebug.probes.recorder import Recorder
from distdebug.rank import channel, inspection, own_ranks, shards, shipping, targets
from distdebug.rank import protocol as p
from distdebug.rank.output import RankOutput
from distdebug.rank.runner import Runner
from distdebug.rank.unwritten import RelayingWriter
from distdebug.recording import events as ev
from distdebug.recording.sources import SourceFiles

_TICK = 0.08
_TICKS_FOR_EACH_SAMPLE = 6


class Server:
    def __init__(
        self, setup: p.Setup, control: Connection, signatures_fd: int, output: RankOutput, root: str = ""
    ) -> None:
        self._setup = setup
        self._control = control
        self._output = output
        self._sending = threading.RLock()  # a signal handler may record an event
        self._for_main: queue.SimpleQueue[tuple[int, p.Command]] = queue.SimpleQueue()
        self._running = threading.Event()
        self._writer = RelayingWriter(setup.folder, setup.rank, setup.options.bytes_for_each_rank, self._tell)
        self._recorder = Recorder(setup.rank, self._writer, SourceFiles(root or os.getcwd()))
        self._recorder.write(ev.Started(os.getpid(), str(torch.__version__)))
        options = setup.options
        settings = Settings(options.nproc, setup.folder, options.silent_checks, setup.rank, setup.epoch, signatures_fd)
        self._context = Context(self._recorder, settings)
        self._rendezvous = Rendezvous(self._context, setup.port, options.backend)
        self._runner = Runner(self._context, self._rendezvous, setup.port, self._tell)
        self._recorder.files.on_claim = lambda paths: self._tell(p.Claimed(paths))

    def serve(self) -> None:
        _reseed()
        targets.new_main_module()
        self._runner.edits.watch_imports()
        if self._setup.options.simulate_gpus:
            self._simulate()
        suite.install(self._context)
        self._rendezvous.install(Patches())
        self._mark_children()
        targets.spare_library_finalizers()
        self._start_threads()
        self._answer_until_exit()
        # Files that the program left open are closed here, as they would be at exit.
        shipping.namespace().clear()
        gc.collect()
        os._exit(0)  # torch's own teardown can deadlock or abort

    def _mark_children(self) -> None:
        groups, events = self._context.get(Groups), str(self._setup.folder.events(self._setup.rank))
        own_ranks.mark_children(events, lambda: groups.generation > 0, lambda it: self._recorder.write(ev.Notice(it)))

    def _simulate(self) -> None:
        """The simulator goes below the probes, which then see what they would see of real GPUs."""
        from distdebug import simulate

        options = self._setup.options
        self._simulator = Patches()  # kept, since it holds the libraries of kernels
        simulate.install(self._simulator, options.simulate_gpus, options.simulate_gpu_memory, self._recorder.files)
        self._connect_simulator()

    def _connect_simulator(self) -> None:
        from distdebug import simulate

        simulate.gpus.GPUS.files = self._recorder.files
        self._context.get(Groups).simulated = True
        self._context.get(Collectives).refuse = simulate.nccl.refuse
        self._context.get(Gpus).first_uses = simulate.gpus.GPUS.contexts
        self._context.get(MemoryPeaks).take_exact_peak = simulate.gpus.GPUS.take_recent_peak

    def _start_threads(self) -> None:
        _start("control", self._listen)
        _start("watch", self._watch)

    def _answer_until_exit(self) -> None:
        while not isinstance((request := self._next_request())[1], p.Exit):
            self._answer(*request)

    def _next_request(self) -> tuple[int, p.Command]:
        while True:
            # A DataLoader's SIGCHLD handler raises in whatever the main thread is doing.
            with suppress(RuntimeError, KeyboardInterrupt):
                return self._for_main.get()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                id, command = channel.receive(self._control)
                if isinstance(command, p.Run):
                    self._runner.idle.clear()
                    self._running.set()
                if isinstance(command, (p.Run, p.Rebuild, p.Exit)):
                    self._for_main.put((id, command))
                else:
                    _start("request", self._answer, id, command)

    def _watch(self) -> None:
        for tick in itertools.count():
            self._running.wait()
            time.sleep(_TICK)
            self._output.relieve()
            self._context.call(Probe.on_tick)
            if tick % _TICKS_FOR_EACH_SAMPLE == 0 and not self._context.get(Pauses).paused:
                self._writer.check_file()
                self._context.call(Probe.on_sample)

    def _answer(self, id: int, command: p.Command) -> None:
        try:
            reply = self._carry_out(command)
        except Exception as error:
            if not self._recorder.in_rank:
                raise
            reply = p.Refusal(f"{type(error).__name__}: {error}")
        if not self._recorder.in_rank:  # a child from os.fork ran to the end of the script
            os._exit(0)
        self._send(id, reply)

    def _send(self, id: int | None, value: Any) -> None:
        with self._sending, suppress(OSError):  # the launcher may have hung up
            self._control.send((id, value))

    def _tell(self, news: p.News) -> None:
        if self._recorder.in_rank:
            # An interrupt in the middle of a message would leave the channel unreadable.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                self._send(None, news)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _carry_out(self, command: p.Command) -> Any:
        context, recorder, runner = self._context, self._recorder, self._runner
        match command:
            case p.Run():
                try:
                    self._writer.check_file()
                    return runner.run(command)
                finally:
                    self._running.clear()
                    runner.idle.set()
            case p.Push():
                return shipping.define(targets.receive(command.names, recorder.files))
            case p.Evaluate():
                return inspection.evaluate(command, context, runner.failure)
            case p.Look():
                return inspection.thread_stacks(recorder)
            case p.Survey():
                return context.get(Placement).survey(inspection.scope(recorder, runner.failure))
            case p.ListShards():
                with context.get(Gpus).reading():
                    return shards.local_shards(context, command.pattern)
            case p.Go():
                return context.get(Pauses).go(command.order)
            case p.BreakAt():
                if command.places:
                    context.get(Groups).suspend_timeouts(True)
                return context.get(Pauses).break_at(command.places)
            case p.SendNothing():
                return recovery.send_nothing(context, command.group, command.destination, command.tag)
            case p.Signal():
                return runner.signal()
            case p.Unwind():
                if runner.unwind(command.seconds):
                    return p.Holdings(*recovery.inventory(context))
                return None if runner.interruptible else p.CleaningUp()
            case p.Rebuild():
                runner.failure = None
                notes = recovery.rebuild(context, self._rendezvous.store(), **vars(command))
                recorder.interrupted.clear()
                return notes


def _start(name: str, function: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=function, args=args, name=p.THREAD_PREFIX + name, daemon=True).start()


def _reseed() -> None:
    """Forked ranks would all draw the same numbers, where torchrun's do not."""
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
