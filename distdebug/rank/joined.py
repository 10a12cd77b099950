"""The server of a rank that a watched command started. Its main thread runs the program, as it would without us."""

import os
import signal
import sys
from contextlib import suppress

from distdebug.probes import suite
from distdebug.probes.base import Probe
from distdebug.probes.c10d.groups import Groups
from distdebug.rank import failures, targets
from distdebug.rank import protocol as p
from distdebug.rank.endings import UnseenExit
from distdebug.rank.output import RankOutput
from distdebug.rank.server import Server
from distdebug.recording import events as ev


class JoinedServer(Server):
    def __init__(self, admission: p.Admission, output: RankOutput) -> None:
        signatures = os.open(admission.signatures, os.O_RDWR | os.O_CREAT, 0o600)
        super().__init__(admission.setup, admission.control, signatures, output, admission.root)
        self._rendezvous.file = admission.store
        self._run = admission.run
        self._is_meeting = False
        self._script: str | None = getattr(sys.modules["__main__"], "__file__", None)

    def follow(self, *, with_probes: bool) -> None:
        """Begin to record the running program, and to answer the job."""
        self._claim_program()
        if with_probes:
            if self._setup.options.simulate_gpus:
                self._connect_simulator()
            self._context.get(Groups).store_is_new = True
            suite.install(self._context)
            targets.spare_library_finalizers("torch.library")
        self._runner.follow(self._run, self._setup.options.pause_on)
        self._running.set()
        self._start_threads()

    def _claim_program(self) -> None:
        """Count the script or package as the user's wherever it is installed, and record the script's source."""
        main = vars(sys.modules["__main__"])
        if path := self._script:
            package = sys.modules.get((main.get("__package__") or "").partition(".")[0])
            self._recorder.files.claim(*getattr(package, "__path__", [os.path.abspath(path)]))
            self._recorder.stack([(os.path.abspath(path), 0, "")])

    def _listen(self) -> None:
        super()._listen()
        # The job has given this rank to another process, or to this one's next server.
        self._writer.close()
        self._running.clear()
        self._for_main.put((0, p.Exit()))

    def begin_rendezvous(self, rendezvous: ev.RendezvousBegan) -> None:
        rendezvous.site, self._runner.store_port = self._recorder.here(), rendezvous.port
        self._recorder.write(rendezvous)
        self._is_meeting = True

    def end_rendezvous(self) -> None:
        if self._is_meeting:
            self._is_meeting = False
            self._recorder.write(ev.RendezvousEnded())

    def print_uncaught(self, error: BaseException) -> None:
        if not self._recorder.interrupted.is_set():
            with suppress(Exception):  # the program may have closed stderr
                failures.print_uncaught(error)

    def end(self, ending: BaseException | None) -> None:
        """Record the program's end, and then serve the job until it lets the process exit."""
        if isinstance(ending, UnseenExit):  # only the parent will learn the code, so the process has to exit
            self._context.call(Probe.on_run_end)
            self._recorder.write(ev.Exiting(self._recorder.error(ending).stack, raised=True))
        else:
            if self._script:  # Python has removed it by now, and without it the script's classes look like a cell's
                vars(sys.modules["__main__"]).setdefault("__file__", self._script)
            handler = signal.getsignal(signal.SIGINT)
            self._runner.end_followed(self._run, ending)
            self._running.clear()
            self._answer_until_exit()
            signal.signal(signal.SIGINT, handler or signal.SIG_DFL)
        self._runner.failure = None
        self._context.call(Probe.on_exit)
