"""The default process group: the one that functions and cells find ready, and where all of them meet."""

import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.base import Context
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.patches import Patches
from distdebug.recording import events as ev
from distdebug.text.words import printable

LOOPBACK = "127.0.0.1"
_PORTS_DIFFER = (
    "The ranks named different ports for their rendezvous: {first} and {second}. They met only because distdebug "
    "connects them all to its own store. Without it they would wait for ever, so choose the port once for all ranks."
)
_OTHER_HOST = (
    "The rendezvous address {host} does not look like this machine's. distdebug did not try it, and connected the "
    "ranks to its own store instead."
)


class Rendezvous:
    def __init__(self, context: Context, port: int, backend: str | None) -> None:
        self._context = context
        self._rank = context.recorder.rank
        self._nproc = context.settings.nproc
        self._port = port
        self._backend = backend
        self._replaceable = False
        self.file = ""
        """Where the ranks of a watched command meet after an interrupt, since they have no store of the job's."""

    def install(self, patches: Patches) -> None:
        """This is no probe: a launched job cannot run without it."""
        patches.wrap(c10d, "init_process_group", self._init)
        patches.replace(dist, "init_process_group", c10d.init_process_group)
        # Programs often name a port of their own. On it, rank 0 would listen on every interface.
        module = sys.modules["torch.distributed.rendezvous"]
        patches.wrap(module, "_create_c10d_store", self._redirect)

    def store(self, timeout: timedelta = timedelta(minutes=30)) -> Any:
        if self.file:
            store = dist.FileStore(self.file, -1)
            store.set_timeout(timeout)
            return store
        return dist.TCPStore(LOOPBACK, self._port, is_master=False, timeout=timeout)

    def provide_group(self) -> None:
        """Select this rank's GPU, and make the default group if there is none."""
        if not dist.is_initialized():
            gpus = torch.cuda.device_count()
            if gpus:
                torch.cuda.set_device(self._rank % gpus)
            backend = self._backend or ("nccl" if gpus >= self._nproc and dist.is_nccl_available() else "gloo")
            dist.init_process_group(backend, store=self.store(), rank=self._rank, world_size=self._nproc)
        self._replaceable = True

    def _init(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._replaceable and dist.is_initialized():
            dist.destroy_process_group()
        self._replaceable = False
        return original(*args, **kwargs)

    def _redirect(
        self,
        _original: Any,
        hostname: str,
        port: int,
        rank: int,
        world_size: int,
        timeout: timedelta,
        use_libuv: bool = True,
    ) -> Any:
        """Connect to the job's store in place of the one that the program named, and say what that hides."""
        if not 0 <= port < 2**16:
            raise ValueError(f"port must have value from 0 to 65535 but was {port}.")
        store, write = self.store(timeout), self._context.recorder.write
        if not is_local(hostname):
            write(ev.Notice(_OTHER_HOST.format(host=printable(hostname))))
        if world_size == self._nproc:
            # The first rank to arrive posts its port, and the first one that disagrees writes the note.
            key = f"distdebug/{self._context.get(Groups).prefix}/port"
            first = store.compare_set(key, "", f"{port} on rank {self._rank}").decode()
            if int(first.split()[0]) != port and store.add(f"{key}/noted", 1) == 1:
                write(ev.Notice(_PORTS_DIFFER.format(first=first, second=f"{port} on rank {self._rank}")))
        return store


def is_local(host: str) -> bool:
    """Tell whether a name or an address is this machine's, without asking DNS."""
    names = ("127", "localhost", socket.gethostname().lower().partition(".")[0])
    if host.lower().partition(".")[0] in names or host in ("0.0.0.0", "::", "::1"):
        return True
    return any(host == each.address for addresses in psutil.net_if_addrs().values() for each in addresses)
