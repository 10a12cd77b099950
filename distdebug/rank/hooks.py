"""The hooks in every Python process under a watched command, which notice when it becomes a rank.

Most of these processes are launchers and helpers. So that they pay nearly nothing, this module imports only the
standard library, and the rest of distdebug is loaded once a process has a reason to speak to the job.
"""

import atexit
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from distdebug.rank.claims import SIMULATED_GPUS, Claim, claim_from_environment, rank_marker
from distdebug.rank.import_hooks import after_import, wrap

if TYPE_CHECKING:
    from distdebug.rank.member import Member


class _Hooks:
    def __init__(self, meeting_place: str) -> None:
        self._meeting_place = meeting_place
        self._member: Member | None = None
        self._spawning: Claim | None = None
        """What the children of the latest mp.spawn will claim, apart from their ranks."""

    def install(self) -> None:
        if simulated := os.environ.get(SIMULATED_GPUS):
            after_import("torch", partial(_simulate, *map(int, simulated.split())))
        after_import("multiprocessing.process", self._follow_processes)
        after_import("torch.multiprocessing.spawn", lambda it: wrap(it, "start_processes", self._start_processes))
        after_import("torch.distributed.distributed_c10d", lambda it: wrap(it, "init_process_group", self._init))
        wrap(os, "waitpid", self._waitpid)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_member", None))
        # The first handler to be registered runs last, so the program's own count as part of its run.
        atexit.register(self._at_exit)
        if claim := claim_from_environment():
            self._as_member(lambda member: member.join(claim))

    def _as_member(self, action: Callable[["Member"], None]) -> None:
        """Load the rest of distdebug and act. If that fails, the program goes on, and the job is told why."""
        try:
            from distdebug.rank.member import Member

            self._member = self._member or Member(self._meeting_place)
            action(self._member)
        except Exception as error:
            self._member = None
            if os.path.isdir(self._meeting_place):
                with open(os.path.join(self._meeting_place, "problems"), "a") as file:
                    file.write(f"{sys.executable} cannot run distdebug ({type(error).__name__}: {error}).\n")

    def _at_exit(self) -> None:
        if self._member:
            self._member.end_script()

    def _init(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._as_member(lambda member: member.begin_rendezvous(original, args, kwargs))
        try:
            return original(*args, **kwargs)
        finally:
            if self._member:
                self._member.end_rendezvous()

    # multiprocessing

    def _follow_processes(self, module: Any) -> None:
        wrap(module.BaseProcess, "start", self._start)
        wrap(module.BaseProcess, "_bootstrap", self._bootstrap)

    def _start_processes(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("fn", "args", "nprocs", "join"), args, strict=False), **kwargs)
        joins = bool(given.get("join", True))
        # The command leads its session. While it waits for these children, nothing else can start a rank.
        complete = joins and os.getsid(0) == os.getpid()
        self._spawning = Claim(0, given.get("nprocs", 1), os.urandom(8).hex(), joined_together=joins, complete=complete)
        return original(*args, **kwargs)

    def _start(self, original: Callable[..., None], process: Any) -> None:
        if self._spawning and getattr(process._target, "__module__", "") == "torch.multiprocessing.spawn":
            process._distdebug_claim = self._spawning._replace(rank=process._args[1])
        original(process)

    def _bootstrap(self, original: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
        """Run a child of multiprocessing, which reports its own exceptions and may skip exit handlers."""
        claim = vars(process).pop("_distdebug_claim", None)
        wrap(process, "run", partial(self._run, claim))
        try:
            code = original(process, *args, **kwargs)
        except KeyboardInterrupt as error:  # while multiprocessing waited for the child's threads
            if self._member:
                self._member.end(error)
            raise
        if self._member:
            self._member.end(None)
        return code

    def _run(self, claim: Claim | None, original: Callable[[], None]) -> None:
        if claim:
            self._as_member(lambda member: member.join(claim))
        try:
            original()
        except BaseException as error:
            if self._member:
                self._member.end_child(error)
            raise

    def _waitpid(self, original: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
        """Only a rank's parent is told its exit code. Pass it on, before a launcher can kill the other ranks."""
        pid, status = original(*args)
        if pid and not os.WIFSTOPPED(status) and os.path.exists(rank_marker(self._meeting_place, pid)):
            self._as_member(lambda member: member.report_child(pid, status))
        return pid, status


def install(meeting_place: str) -> None:
    _Hooks(meeting_place).install()


_simulators: list[Any] = []
"""Kept, since a simulator holds the libraries of its kernels."""


def _simulate(count: int, capacity: int, _torch: Any) -> None:
    """Every process gets the simulated GPUs, because a parent counts them and a rank uses them before it joins."""
    from multiprocessing import spawn

    from distdebug import simulate
    from distdebug.probes.patches import Patches

    preparation = spawn.get_preparation_data
    _simulators.append(Patches())
    simulate.install(_simulators[0], count, capacity or None)
    spawn.get_preparation_data = preparation  # spawned children run these hooks, and need no second simulator
