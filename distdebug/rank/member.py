"""A process under a watched command joins the job as a rank, and stays for inspection when its program ends.

Nothing here imports torch before the program does, because the program may first set variables that torch reads.
"""

import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from inspect import signature
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from distdebug.rank import channel, endings
from distdebug.rank import protocol as p
from distdebug.rank.claims import Claim, socket_path
from distdebug.rank.entry import allow_py_spy
from distdebug.rank.import_hooks import after_import
from distdebug.rank.init_arguments import rendezvous_of
from distdebug.rank.output import RankOutput, take_over
from distdebug.recording import events as ev
from distdebug.recording.writer import EventWriter

if TYPE_CHECKING:
    from distdebug.rank.joined import JoinedServer


class Member:
    def __init__(self, meeting_place: str) -> None:
        self._meeting_place = meeting_place
        self._pid = os.getpid()
        self._claim: Claim | None = None
        """The claim that the job has accepted."""
        self._unserved: tuple[p.Admission, RankOutput] | None = None
        self._server: JoinedServer | None = None
        self._program: endings.Program | None = None
        self._exit: BaseException | None = None

    # Joining

    def join(self, claim: Claim) -> None:
        """Ask the job for a rank. If it refuses, the process goes on unwatched."""
        if getattr(sys.modules.get("distdebug.probes.suite"), "contexts", None):  # a rank already, or a fork of one
            return
        self._claim = self._server = self._unserved = None
        with self._connect() as connection:
            connection.send(claim)
            if (admission := channel.receive(connection)) is None:
                return
        os.set_inheritable(admission.control.fileno(), False)
        allow_py_spy(admission.launcher)
        self._claim = claim
        setup = admission.setup
        self._unserved = admission, take_over(setup.folder, setup.rank, admission.pipes, *setup.output)
        if self._program is None:
            self._program = endings.Program()
            self._hold_failed_scripts()
        after_import("torch", self._serve)

    def _connect(self) -> Connection:
        with socket.socket(socket.AF_UNIX) as client:
            client.setblocking(True)  # whatever default timeout the program has set
            client.connect(socket_path(self._meeting_place))
            return Connection(client.detach())

    def _serve(self, _torch: object) -> None:
        if self._unserved and self._claim and self._program and os.getpid() == self._pid:
            (admission, output), self._unserved = self._unserved, None
            self._program.find()
            try:
                from distdebug.rank.joined import JoinedServer

                server = JoinedServer(admission, output)
                # Probes cannot be taken out again, so they wait until it is certain which rank this is.
                server.follow(with_probes=self._claim.certain)
                self._server = server
            except Exception as error:  # it would come out of the program's `import torch`
                text = f"distdebug could not watch inside a rank, so this report may miss a fault ({error!r})."
                EventWriter(admission.setup.folder.events(admission.setup.rank)).write(ev.Notice(text))

    def begin_rendezvous(self, init: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            rendezvous = rendezvous_of(signature(init).bind(*args, **kwargs).arguments)
        except TypeError:  # torch is about to raise it too
            return
        if rendezvous and not (self._claim and self._claim.certain):
            self.join(self._claim_at(rendezvous)._replace(certain=True, initializing=True))
        if rendezvous and self._server:
            self._server.begin_rendezvous(rendezvous)

    def _claim_at(self, rendezvous: ev.RendezvousBegan) -> Claim:
        """Take the program's word for a larger world, unless nobody else can come. Then the program is wrong."""
        earlier = self._claim or Claim(0, 0)
        if rendezvous.world_size <= earlier.world_size or (earlier.complete and rendezvous.is_local):
            return earlier
        return earlier._replace(rank=rendezvous.rank, world_size=rendezvous.world_size)

    def end_rendezvous(self) -> None:
        if self._server:
            self._server.end_rendezvous()

    def report_child(self, pid: int, status: int) -> None:
        """Tell the job how a rank exited. The job keeps this process waiting while the other ranks are of interest."""
        with suppress(OSError, EOFError), self._connect() as connection:
            connection.send(p.ChildExited(pid, os.waitstatus_to_exitcode(status)))
            connection.recv()

    # Ending

    def _hold_failed_scripts(self) -> None:
        """Python's first step at exit is to wait for threads, which after a failure may take for ever."""
        shutdown = threading._shutdown  # type: ignore[attr-defined]

        def hold_then_shut_down() -> None:
            if self._program and not endings.is_success(ending := self._program.ending()):
                self._end_as_script(ending)
            shutdown()

        threading._shutdown = hold_then_shut_down  # type: ignore[attr-defined]

    def end_script(self) -> None:
        if self._program:
            self._end_as_script(self._program.ending())

    def _end_as_script(self, ending: BaseException | None) -> None:
        process = sys.modules.get("multiprocessing.process")
        if not (process and process.parent_process()):  # a child of multiprocessing ends in `end_child`
            self.end(ending)

    def end_child(self, error: BaseException) -> None:
        """An exception is leaving a child of multiprocessing, which has yet to print it."""
        if endings.is_success(error):
            self._exit = error
        elif self._server:
            self._server.print_uncaught(cause := endings.behind_spawn(error))
            self.end(cause)

    def end(self, ending: BaseException | None) -> None:
        """Record how the program ended, and keep the process until the job lets it go."""
        if self._claim is None or self._program is None or os.getpid() != self._pid:
            return
        if self._unserved and not isinstance(ending, endings.UnseenExit):
            with suppress(Exception):  # the exit code is still seen
                import_module("torch")
        server, self._server, self._claim = self._server, None, None
        if server:
            server.end(ending or self._exit)
        self._program.forget()
        self._exit = None
