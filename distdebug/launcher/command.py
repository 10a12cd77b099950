"""A watched command's processes, and the socket on which they speak to the job."""

import os
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from distdebug.errors import UsageError
from distdebug.launcher.lifelines import new_lifeline
from distdebug.launcher.output import Collector
from distdebug.launcher.temporary import Janitor
from distdebug.launcher.workers import environment_under_debugger
from distdebug.options import Options
from distdebug.rank import claims
from distdebug.recording.folder import COMMAND, Folder

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_LONGEST_TEMPORARY_FOLDER = 70
"""A socket's whole path has to fit in about a hundred bytes."""


def words_of(command: Any, options: Options) -> tuple[str, ...]:
    """Check the user's command, and return its words."""
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise UsageError(f"Cannot split the command into words: {str(error).lower()}.") from None
    plain = (str, os.PathLike, int, float)
    if not (isinstance(words, (list, tuple)) and words and all(isinstance(word, plain) for word in words)):
        raise UsageError(f'The command must be a list of words or a string, as in "python train.py", not {command!r}.')
    program, *arguments = map(str, words)
    if "\0" in "".join([program, *arguments]):
        raise UsageError("A command cannot hold a null character.")
    program = os.path.expanduser(program)
    if not shutil.which(program, path=dict(options.env).get("PATH")):
        raise UsageError(f"The command {program!r} was not found{_advice_on(program)}.")
    return program, *arguments


def _advice_on(program: str) -> str:
    if os.path.isfile(program):
        return f" as a program: run it with `{'python' if program.endswith('.py') else 'bash'} {program}`"
    return ": no shell runs it, so set variables with `env NAME=VALUE ...`" if "=" in program else ""


class Command:
    """Runs a command under a supervisor. Each process that connects is given to `serve`, in a thread of its own."""

    def __init__(
        self,
        words: Sequence[str],
        options: Options,
        folder: Folder,
        serve: Callable[[Connection, psutil.Process], None],
        on_exit: Callable[[], None],
    ) -> None:
        self.exit_codes: dict[int, int] = {}
        """By process id, as the supervisor or a rank's parent has reported them."""
        self.is_gone = False
        """Whether every process under the command has ended."""
        output = Collector(folder, COMMAND)
        self.outputs = [output]
        """The command's own, and then one for each process that has been given a rank."""
        self._pid: int | None = None
        self._serve = serve
        # Only its owner can enter this folder, and so reach the socket.
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
        self.meeting_place = tempfile.mkdtemp(prefix="distdebug-", dir=None if fits else "/tmp")
        self._janitor = Janitor(self.meeting_place)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(True)
        self._listener.bind(claims.socket_path(self.meeting_place))
        self._listener.listen(512)
        their_lifeline, self._lifeline = new_lifeline()
        reports, their_reports = os.pipe()
        pipes = (their_lifeline.fileno(), their_reports)
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", _SUPERVISOR, *map(str, pipes), Path(psutil.__file__).parents[1], *words],
            env=self._environment(options),
            stdin=subprocess.DEVNULL,
            stdout=output.writer.fileno(),
            stderr=output.writer.fileno(),
            pass_fds=pipes,
            start_new_session=True,  # out of reach of Ctrl-C and Jupyter's stop button
        )
        their_lifeline.close()
        output.writer.close()
        os.close(their_reports)
        threading.Thread(target=self._read_reports, args=(reports, on_exit), daemon=True).start()
        threading.Thread(target=self._accept, daemon=True).start()

    def _environment(self, options: Options) -> dict[str, str]:
        env = environment_under_debugger(options) | dict(options.env)
        env["PYTHONPATH"] = claims.with_startup_hook(env.get("PYTHONPATH"))
        env[claims.MEETING_PLACE] = self.meeting_place
        if options.simulate_gpus:
            env[claims.SIMULATED_GPUS] = f"{options.simulate_gpus} {options.simulate_gpu_memory or 0}"
        return env

    @property
    def exit_code(self) -> int | None:
        if self._pid in self.exit_codes:
            return self.exit_codes[self._pid]
        return self._supervisor.poll() if self.is_gone else None  # somebody killed the supervisor

    def problems(self) -> tuple[str, ...]:
        """Return what the Pythons that could not load distdebug have said."""
        with suppress(OSError):
            return tuple(dict.fromkeys(Path(self.meeting_place, "problems").read_text(errors="replace").splitlines()))
        return ()

    def _read_reports(self, fd: int, on_exit: Callable[[], None]) -> None:
        with open(fd) as reports:
            self._pid = int(reports.readline() or 0)
            while line := reports.readline().strip():
                pid, code = map(int, line.split())
                self.exit_codes[pid] = code
                on_exit()
        self.is_gone = True
        on_exit()

    def _accept(self) -> None:
        with suppress(OSError), self._listener:
            while True:
                threading.Thread(target=self._check_and_serve, args=self._listener.accept()[:1], daemon=True).start()

    def _check_and_serve(self, client: socket.socket) -> None:
        """Nothing is read from a stranger, because the messages are pickles."""
        with suppress(OSError, EOFError, psutil.Error), client:
            process = psutil.Process(_peer_pid(client))
            is_ours = any(ancestor.pid == self._supervisor.pid for ancestor in process.parents())
            if is_ours and process.uids().effective == os.geteuid():
                client.setblocking(True)
                with Connection(client.detach()) as connection:
                    self._serve(connection, process)

    def kill(self) -> None:
        """End every process under the command."""
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(10)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that accepts, where close() would not
        for output in self.outputs:
            output.finish()
        self._janitor.remove()


def _peer_pid(client: socket.socket) -> int:
    if sys.platform == "darwin":
        return client.getsockopt(0, 2)  # SOL_LOCAL, LOCAL_PEERPID
    return struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
