"""Starts processes with multiprocessing, without touching the notebook's own use of it.

The global fork server would fix the notebook's start method and run its `__main__` again in each child,
so there are private ones, and children are told only what they need.
"""

import atexit
import copy
import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import context, forkserver, popen_forkserver, reduction, resource_tracker, util
from multiprocessing.process import BaseProcess
from typing import Any

from distdebug.launcher.temporary import Janitor

# Read when the interpreter starts or torch is imported, so a warm server serves only the values it began with.
_READ_AT_IMPORT = (
    *("PYTHON", "LD_", "MALLOC_", "LANG", "LC_", "TZ"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "CUDA_"),
    *("TORCH_", "PYTORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "FSDP_"),
)
_MOST_ENVIRONMENTS = 2
_lock = threading.RLock()
_servers: dict[frozenset[tuple[str, str]], list[Any]] = {}
"""The warm servers, by their import-time variables. The latest used come last."""


@contextmanager
def _as_launcher(env: Mapping[str, str]) -> Iterator[None]:
    """Set variables in `os.environ`, which is all that children inherit, then restore them and the start method."""
    before, method = dict(os.environ), multiprocessing.get_start_method(allow_none=True)
    changed = {name: value for name, value in env.items() if before.get(name) != value}
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]
        multiprocessing.set_start_method(method, force=True)


def _import_time(env: Mapping[str, str]) -> dict[str, str]:
    # Importing torch._dynamo in the notebook sets the last of these to its default.
    return {k: v for k, v in env.items() if k.startswith(_READ_AT_IMPORT) and k != "TORCHINDUCTOR_CACHE_DIR"}


def _servers_for(env: Mapping[str, str], nproc: int) -> list[Any]:
    """Return running servers. A server's forks share its hash seed, so there are two unless the seed is fixed."""
    key = frozenset(_import_time(env).items())
    servers = _servers[key] = _servers.pop(key, [])
    servers.reverse()  # so that a rank's seed also changes from one launch to the next
    wanted = 2 if nproc > 1 and env.get("PYTHONHASHSEED", "") in ("", "random") else 1
    servers += [forkserver.ForkServer() for _ in range(wanted - len(servers))]
    with _as_launcher(dict(key)):
        for server in servers:
            # The last two are what a rank unpickles its start from. Imported once, they save each rank half a MB.
            server.set_forkserver_preload(["distdebug.rank.preload", "distdebug.rank.entry", __name__])
            server.ensure_running()  # does not wait for the import, so the servers start in parallel
    if len(_servers) > _MOST_ENVIRONMENTS:
        for oldest in _servers.pop(next(iter(_servers))):
            # The server ends by itself once its last rank has.
            os.close(oldest._forkserver_alive_fd)
            threading.Thread(target=_reap, args=(oldest._forkserver_pid,), daemon=True).start()
    return servers


def _make_temporary_folder() -> None:
    """multiprocessing keeps the servers' and the ranks' sockets in a folder, which it removes only at a normal exit."""
    if not multiprocessing.current_process()._config.get("tempdir"):  # type: ignore[attr-defined]
        janitor = Janitor(util.get_temp_dir())
        util.Finalize(None, janitor.remove, exitpriority=-101)  # after multiprocessing's own removal


def _reap(pid: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _pop_servers() -> Iterator[Any]:
    while _servers:
        yield from _servers.popitem()[1]


def stop_servers() -> None:
    for server in _pop_servers():
        with suppress(OSError, TypeError):
            os.kill(server._forkserver_pid, signal.SIGKILL)
            os.waitpid(server._forkserver_pid, 0)


def _forget_servers() -> None:
    """Drop the servers in a fork of the notebook, which must neither keep them alive nor end them."""
    for server in _pop_servers():
        with suppress(OSError, TypeError):
            os.close(server._forkserver_alive_fd)


atexit.register(stop_servers)
os.register_at_fork(after_in_child=_forget_servers)


class _Popen(popen_forkserver.Popen):
    """Starts a process from our own fork server, and does not send it the notebook's `__main__`."""

    _fds: list[int]

    def _launch(self, process: "_ForkedProcess") -> None:
        payload = io.BytesIO()
        context.set_spawning_popen(self)
        try:
            reduction.dump(process.preparation, payload)
            reduction.dump(process, payload)
        finally:
            context.set_spawning_popen(None)
        self.sentinel, pipe = process.server.connect_to_new_process(self._fds)
        self.finalizer = util.Finalize(self, os.close, (self.sentinel,))
        with open(pipe, "wb") as file:
            file.write(payload.getbuffer())
        self.pid = forkserver.read_signed(self.sentinel)


class _ForkedProcess(BaseProcess):
    _Popen = _Popen
    _start_method = None
    server: Any
    preparation: dict[str, Any]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("server", "preparation")}


class Spawner:
    """Starts processes with the working folder and import path that it was made with. `start` may take seconds."""

    def __init__(self, method: str, env: Mapping[str, str], nproc: int = 1) -> None:
        self._env = env
        self._preparation = {
            "dir": os.getcwd(),
            "sys_path": list(sys.path),
            "sys_argv": [""],
            "authkey": multiprocessing.current_process().authkey,
        }
        with _lock:
            _make_temporary_folder()
            # The tracker removes the semaphores of killed ranks, which is its job and needs no warning.
            with _as_launcher({"PYTHONWARNINGS": "ignore:resource_tracker"}):
                resource_tracker.ensure_running()
            self._servers = list(_servers_for(env, nproc)) if method == "forkserver" else []

    def for_rank(self, rank: int) -> "Spawner":
        """Return a spawner that forks from the rank's server.

        Ranks whose numbers differ in one bit get different servers. Unlike odd and even, that puts both hash seeds in
        every group of a mesh whose sizes are powers of two.
        """
        spawner = copy.copy(self)
        if rank.bit_count() % 2:
            spawner._servers = self._servers[::-1]
        return spawner

    def start(self, target: Callable[..., None], *args: Any) -> BaseProcess:
        with _lock:
            process: BaseProcess
            if not self._servers:
                process = context.SpawnProcess(target=target, args=args)
                with _as_launcher(_import_time(self._env)), _main_hidden():
                    process.start()
            else:
                process = forked = _ForkedProcess(target=target, args=args)
                forked.server, forked.preparation = self._servers[0], self._preparation
                process.start()
            # Otherwise multiprocessing would poll it from other threads, and wait for it at exit.
            multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
        return process


@contextmanager
def _main_hidden() -> Iterator[None]:
    """Keep a spawned child from running the caller's script."""
    names = vars(sys.modules["__main__"])
    saved: dict[str, Any] = {name: names[name] for name in ("__spec__", "__file__") if name in names}
    names.update(dict.fromkeys(saved))
    try:
        yield
    finally:
        names.update(saved)
