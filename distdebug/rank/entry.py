"""Where the processes of a job begin. Nothing here imports torch until the process is safe to leave."""

import ctypes
import fcntl
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from distdebug.rank.output import capture
from distdebug.rank.protocol import Setup

_PR_SET_PTRACER = 0x59616D61


def run_rank(setup: Setup, control: Connection, signatures: Connection, lifeline: Connection) -> None:
    """`signatures` is a file. It comes as a Connection because multiprocessing knows how to hand those over."""
    _die_with_launcher(lifeline)
    output = capture(setup.folder, setup.rank, *setup.output)
    os.environ.clear()
    os.environ.update(setup.env)
    if launcher := multiprocessing.parent_process():
        allow_py_spy(launcher.pid or 0)
    _become_main_process()
    from distdebug.rank.server import Server

    Server(setup, control, signatures.fileno(), output).serve()


def run_store(listener: Connection, port: int, lifeline: Connection) -> None:
    """Host the job's store, as torchrun's agent does. On its own, TCPStore would listen on every interface."""
    _die_with_launcher(lifeline)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    from torch.distributed import TCPStore

    fd = listener.fileno()
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
    lifeline.poll(None)
    del store


def _die_with_launcher(lifeline: Connection) -> None:
    """End this process and its children once the launcher's end of the pipe closes."""
    os.setsid()
    fd = lifeline.fileno()
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends the signal, so it works with the GIL held. PR_SET_PDEATHSIG would follow the
        # fork server instead of the launcher.
        fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_ASYNC)
    else:
        threading.Thread(target=_kill_group_on_close, args=(lifeline, None), daemon=True).start()
    _kill_group_on_close(lifeline, 0)


def _kill_group_on_close(lifeline: Connection, timeout: float | None) -> None:
    if lifeline.poll(timeout):
        os.killpg(0, signal.SIGKILL)


def allow_py_spy(launcher: int) -> None:
    """Under Yama, a process has to name who may read it: here the launcher and its children."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(launcher), 0, 0, 0)


def _become_main_process() -> None:
    """Look to multiprocessing as a rank under torchrun does."""
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process().name = "MainProcess"
    multiprocessing.process._parent_process = None  # type: ignore[attr-defined]
    signal.signal(signal.SIGINT, signal.default_int_handler)
