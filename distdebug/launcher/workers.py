"""The processes of a job, and the launcher's end of each rank's control channel."""

import itertools
import os
import queue
import signal
import socket
import sys
import tempfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from distdebug.launcher.lifelines import new_lifeline
from distdebug.launcher.output import Collector
from distdebug.launcher.spawning import Spawner
from distdebug.options import Options
from distdebug.rank import channel, entry
from distdebug.rank import protocol as p
from distdebug.recording.environment import STORE_PORT
from distdebug.recording.events import Event
from distdebug.recording.folder import Folder
from distdebug.recording.sources import LIBRARIES

_TORCHRUN_ONLY = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
"""How the variables begin that torchrun sets and `torch.multiprocessing.spawn` does not."""
_MOST_UNTAKEN_DISPLAYS = 10_000


class Child:
    """A process that leads its own process group. The group is killed when the launcher closes the lifeline."""

    def __init__(self) -> None:
        self._their_lifeline, self._lifeline = new_lifeline()
        self._process: BaseProcess | None = None
        self._lock = threading.Lock()
        self.ps: psutil.Process | None = None
        self.exit_code: int | None = None

    def start(self, spawner: Spawner, target: Callable[..., None], *args: Any) -> None:
        process = spawner.start(target, *args, self._their_lifeline)
        self._their_lifeline.close()
        with suppress(psutil.Error):
            self.ps = psutil.Process(process.pid)
        self._process = process

    def _status(self) -> str:
        with suppress(psutil.Error):
            if self.ps and self.ps.is_running():
                return self.ps.status()
        return psutil.STATUS_DEAD

    @property
    def is_suspended(self) -> bool:
        return self._status() == psutil.STATUS_STOPPED

    def poll(self, timeout: float = 0) -> int | None:
        """Return the exit code, or None while the process runs."""
        with self._lock:
            if self._process is not None:
                if timeout:
                    self._process.join(timeout)
                # If the fork server is killed, multiprocessing takes its children for dead too.
                if self._process.exitcode is not None and self._status() in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
                    self.exit_code = self._process.exitcode
                    # Kill its DataLoader workers now: later, the id of an empty group could be someone else's.
                    with suppress(OSError):
                        os.killpg(self._process.pid or 0, signal.SIGKILL)
                    self._process.close()
                    self._process = None
        return self.exit_code

    def descendants(self) -> list[psutil.Process]:
        """Return the descendants of the process, including those that have left its process group."""
        try:
            return self.ps.children(recursive=True) if self.ps and self.exit_code is None else []
        except psutil.Error:
            return []

    def kill(self) -> None:
        _kill([self.ps] if self.ps else [])
        self._lifeline.close()
        self._their_lifeline.close()


class Worker(Child):
    """A rank's process and control channel. A thread each sends and receives, so a frozen rank blocks nobody."""

    def __init__(self, on_reply: Callable[[], None]) -> None:
        super().__init__()
        self._control, self.their_control = Pipe()
        self._on_reply = on_reply
        self._ids = itertools.count()
        self._outbox: queue.SimpleQueue[tuple[int, p.Command] | None] = queue.SimpleQueue()
        self._asked: dict[int, Future[Any]] = {}
        self._gone = False
        self.shown: deque[p.Shown | p.Cleared] = deque(maxlen=_MOST_UNTAKEN_DISPLAYS)
        """What the latest run has displayed, and its cell has yet to take."""
        self.claimed: tuple[str, ...] = ()
        self.unwritten: deque[Event] = deque()
        """The events that the rank could not write, and the session has yet to take."""
        self.cannot_write = False
        self._threads = [threading.Thread(target=loop, daemon=True) for loop in (self._send, self._receive)]
        for thread in self._threads:
            thread.start()
        self.up = self.ask(p.Look())
        """A future that is done once the rank answers, or has ended."""
        self.outcome: Future[Any] | None = None
        """The reply to the latest `Run`."""

    def ask(self, command: p.Command) -> Future[Any]:
        """Send a command. The future gets the reply, or a Refusal if the rank ends first."""
        id = next(self._ids)
        reply = self._asked[id] = Future[Any]()
        self._outbox.put((id, command))
        if self._gone:
            self._refuse_all()
        return reply

    def _send(self) -> None:
        with suppress(OSError):
            while request := self._outbox.get():
                channel.send(self._control, request)

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                id, value = self._control.recv()
                if id is not None:
                    self._asked.pop(id).set_result(value)
                    self._on_reply()
                elif isinstance(value, p.Claimed):
                    self.claimed = value.paths
                elif isinstance(value, Event):
                    self.cannot_write = True
                    self.unwritten.append(value)
                else:
                    self.shown.append(value)
        self._gone = True
        self._refuse_all()
        self._on_reply()

    def _refuse_all(self) -> None:
        with suppress(KeyError):
            while True:
                self._asked.popitem()[1].set_result(p.Refusal("the rank's process has ended"))

    def hang_up(self) -> None:
        self._outbox.put(None)
        self.their_control.close()
        with suppress(OSError), socket.socket(fileno=os.dup(self._control.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)  # wakes both threads, where close() would not
        for thread in self._threads:
            thread.join()
        self._control.close()


class WorkerGroup(ABC):
    """The processes of a job's ranks, whoever starts them."""

    ranks: Sequence[Worker]

    def __init__(self) -> None:
        self.root = os.getcwd()
        self.activity = threading.Event()
        """Set whenever a rank replies or ends."""
        self.started = threading.Event()
        self.start_error: Exception | None = None
        self.outputs: list[Collector] = []

    def processes(self) -> dict[int, psutil.Process]:
        """Return the ranks' processes that have started and are not known to have ended."""
        return {rank: worker.ps for rank, worker in enumerate(self.ranks) if worker.ps and worker.exit_code is None}

    def ask(self, command: p.Command, ranks: Iterable[int], timeout: float | None) -> dict[int, Any]:
        """Send a command to some ranks, and return the replies that came in time."""
        return gather({rank: self.ranks[rank].ask(command) for rank in ranks}, timeout)

    def outcomes(self, ranks: Iterable[int], timeout: float) -> dict[int, p.Outcome]:
        replies = gather({rank: reply for rank in ranks if (reply := self.ranks[rank].outcome)}, timeout)
        return {rank: reply for rank, reply in replies.items() if isinstance(reply, p.Outcome)}

    @abstractmethod
    def end(self, grace: float = 0) -> None:
        """Kill every process. With `grace`, the ranks first get that many seconds to exit by themselves."""


class LaunchedWorkers(WorkerGroup):
    """The ranks' processes and the one that hosts their store. Commands can be sent while they are still starting."""

    def __init__(self, options: Options, folder: Folder, epoch: int, shared_gpus: int, spawned: bool = False) -> None:
        env = _environment(options, spawned)
        self._spawned = spawned
        self._shared_gpus = shared_gpus
        spawner = Spawner(options.start_method, env, options.nproc)
        super().__init__()
        self.ranks = [Worker(self.activity.set) for _ in range(options.nproc)]
        self._store = Child()
        self._ending = False
        threading.Thread(target=self._start, args=(spawner, options, folder, env, epoch), daemon=True).start()

    def _start(self, spawner: Spawner, options: Options, folder: Folder, env: dict[str, str], epoch: int) -> None:
        try:
            with ExitStack() as stack:
                # Bound here and handed over, so that no other job can take the port in between.
                address = ("127.0.0.1", int(dict(options.env).get(STORE_PORT, 0)))
                listener = stack.enter_context(socket.create_server(address, backlog=512))
                port = listener.getsockname()[1]
                signatures = stack.enter_context(_passable(stack.enter_context(tempfile.TemporaryFile())))
                self._start_one(self._store, spawner, entry.run_store, stack.enter_context(_passable(listener)), port)
                for number, rank in enumerate(self.ranks):
                    own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(number)) | {"MASTER_PORT": str(port)}
                    own |= _sharing(number, self._shared_gpus) if self._shared_gpus else {}
                    if self._spawned:
                        own = {name: value for name, value in own.items() if not name.startswith(_TORCHRUN_ONLY)}
                    self.outputs.append(output := Collector(folder, number))
                    setup = p.Setup(number, options, folder, env | own, port, epoch, (output.reader, output.writer))
                    with output.writer:
                        self._start_one(
                            rank, spawner.for_rank(number), entry.run_rank, setup, rank.their_control, signatures
                        )
        except Exception as error:
            self.start_error = None if self._ending else error
        finally:
            for rank in self.ranks:
                rank.their_control.close()
            self.started.set()

    def _start_one(self, child: Child, spawner: Spawner, target: Callable[..., None], *args: Any) -> None:
        if not self._ending:
            child.start(spawner, target, *args)

    def end(self, grace: float = 0) -> None:
        self._ending = True
        self.started.wait()
        strays = [process for rank in self.ranks for process in rank.descendants()]  # while they have a parent
        if grace:
            deadline = time.monotonic() + grace
            self.ask(p.Exit(), range(len(self.ranks)), grace)
            for rank in self.ranks:
                rank.poll(max(deadline - time.monotonic(), 0))
        children = (*self.ranks, self._store)
        for child in children:
            child.kill()
        _kill(strays)
        for child in children:
            child.poll(timeout=3)
        for rank in self.ranks:
            rank.hang_up()
        for output in self.outputs:
            output.finish()


def _environment(options: Options, spawned: bool) -> dict[str, str]:
    """Return the variables that all ranks share. Later ones win: defaults, inherited, torchrun's, the user's."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"OMP_NUM_THREADS": "1"} if options.nproc > 1 and not spawned else {}
    ours = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(options.nproc)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if spawned:
        ours = {name: value for name, value in ours.items() if not name.startswith(_TORCHRUN_ONLY)}
    return {**defaults, **environment_under_debugger(options), **ours, **dict(options.env)}


def environment_under_debugger(options: Options) -> dict[str, str]:
    """Return this process's variables, with the changes that any rank needs in order to be inspected."""
    ours = {
        "PYTHONUNBUFFERED": "1",
        # NCCL's watchdog and its monitor would end a rank that the user is inspecting.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    }
    if "inline" in os.environ.get("MPLBACKEND", ""):  # the notebook's backend needs a kernel
        ours["MPLBACKEND"] = "Agg"
    if options.libraries:
        ours[LIBRARIES] = options.libraries
    inherited = {k: v for k, v in os.environ.items() if not (options.simulate_gpus and k == "CUDA_VISIBLE_DEVICES")}
    return inherited | ours


def _sharing(rank: int, gpus: int) -> dict[str, str]:
    """NCCL accepts ranks on one GPU if it takes them for different hosts, which then talk through sockets."""
    return {
        "LOCAL_RANK": str(rank % gpus),
        "LOCAL_WORLD_SIZE": str(gpus),
        "NCCL_HOSTID": f"distdebug-rank-{rank}",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_MNNVL_ENABLE": "0",
    }


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # psutil checks that the id has not been reused
            process.kill()


def gather(asked: Mapping[int, Future[Any]], timeout: float | None) -> dict[int, Any]:
    if timeout != 0 and (pending := [reply for reply in asked.values() if not reply.done()]):
        futures.wait(pending, timeout)
    return {rank: reply.result() for rank, reply in asked.items() if reply.done()}


def _passable(file: Any) -> Connection:
    """Wrap any file descriptor in a Connection, which multiprocessing knows how to hand to a child."""
    return Connection(os.dup(file.fileno()))
