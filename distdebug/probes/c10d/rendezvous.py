"""The default process group: the one that functions and cells find ready, and where all of them meet."""

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.patches import Patches

LOOPBACK = "127.0.0.1"


class Rendezvous:
    def __init__(self, rank: int, nproc: int, port: int, backend: str | None) -> None:
        self._rank = rank
        self._nproc = nproc
        self._port = port
        self._backend = backend
        self._replaceable = False

    def install(self, patches: Patches) -> None:
        """This is no probe: a launched job cannot run without it."""
        patches.wrap(c10d, "init_process_group", self._init)
        patches.replace(dist, "init_process_group", c10d.init_process_group)
        # Programs often name a port of their own. On it, rank 0 would listen on every interface.
        module = sys.modules["torch.distributed.rendezvous"]
        patches.wrap(module, "_create_c10d_store", lambda _, *args, **kwargs: self.store(*args[4:5]))

    def store(self, timeout: timedelta = timedelta(minutes=30)) -> Any:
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
