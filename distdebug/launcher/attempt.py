"""The ranks of one attempt of a watched command: one call of mp.spawn, say, or one start of torchrun's workers."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from distdebug.launcher.command import Command
from distdebug.launcher.workers import Worker, WorkerGroup
from distdebug.rank import protocol as p
from distdebug.rank.claims import Claim

_WAIT_FOR_PARENT, _WAIT_FOR_PYTHON = 0.5, 3.0
"""Seconds that a rank's parent is given to report its exit code. Python will, though on a busy machine it is late."""
_EXIT_CODE_FIELD = 49
"""In /proc/PID/stat, counted from the state."""


class JoinedWorker(Worker):
    """The place of one rank. It is empty until a process joins, which is not a child of ours."""

    def __init__(self, command: Command, on_reply: Callable[[], None], infer_exit: Callable[[], int]) -> None:
        super().__init__(on_reply)
        self._command = command
        self._infer_exit = infer_exit
        self._gone_since: float | None = None
        self._patience = _WAIT_FOR_PARENT
        self.claim: Claim | None = None
        self.released = False

    def take(self, process: psutil.Process, claim: Claim) -> None:
        self.ps, self.claim = process, claim
        with suppress(psutil.Error):
            if (parent := process.parent()) and parent.exe() == process.exe():
                self._patience = _WAIT_FOR_PYTHON

    @property
    def has_gone(self) -> bool:
        return self.ps is not None and self._status() in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)

    def poll(self, timeout: float = 0) -> int | None:
        if self.ps and self.exit_code is None and self.has_gone:
            self._gone_since = self._gone_since or time.monotonic()
            self.exit_code = self._command.exit_codes.get(self.ps.pid, _zombies_code(self.ps.pid))
            if self.exit_code is None and time.monotonic() - self._gone_since > self._patience:
                self.exit_code = self._infer_exit()  # its parent is a shell, or has yet to look
        return self.exit_code

    def release(self) -> None:
        """Let a rank whose program has ended go on to exit."""
        if not self.released:
            self.released = True
            self.ask(p.Exit())


def _zombies_code(pid: int) -> int | None:
    with suppress(OSError, IndexError, ValueError):
        status = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[_EXIT_CODE_FIELD])
        killer = status & 0x7F
        return (-signal.Signals(killer) if killer else status >> 8) or None  # it also reads 0 where it is hidden
    return None


class Attempt(WorkerGroup):
    """`first` is the claim that began the attempt, and gives its size. Before there is any, it has one empty place."""

    ranks: list[JoinedWorker]

    def __init__(self, command: Command, first: Claim | None, infer_exit: Callable[[int], int]) -> None:
        super().__init__()
        self.first = first
        self.outputs = command.outputs
        self._command = command
        self._infer_exit = infer_exit
        self.ranks = [self._place(rank) for rank in range(first.world_size if first else 1)]
        self.started.set()

    def _place(self, rank: int) -> JoinedWorker:
        return JoinedWorker(self._command, self.activity.set, lambda: self._infer_exit(rank))

    @property
    def joined(self) -> dict[int, JoinedWorker]:
        return {rank: worker for rank, worker in enumerate(self.ranks) if worker.ps}

    def rank_of(self, pid: int) -> int | None:
        return next((rank for rank, worker in self.joined.items() if worker.ps and worker.ps.pid == pid), None)

    def seat(self, rank: int, process: psutil.Process, claim: Claim) -> JoinedWorker:
        """Give a rank to a process. If it had the rank before, it gets a new control channel."""
        if (earlier := self.ranks[rank]).ps:
            self.ranks[rank] = self._place(rank)
            earlier.hang_up()
        worker = self.ranks[rank]
        worker.take(process, claim)
        return worker

    def dismiss(self) -> None:
        """Stop following the processes. Any that still run go on without a rank."""
        for worker in self.ranks:
            worker.hang_up()

    def end(self, grace: float = 0) -> None:
        self._command.kill()
        self.dismiss()
