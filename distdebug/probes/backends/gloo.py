"""gloo runs its ops on the host, and connects all members when a group is made."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distdebug.probes.c10d.backend import Backend, LiveGroup
from distdebug.recording import events as ev

_UNUSED_TAG = 0x7D15_DEB6


class Gloo(Backend):
    name = "gloo"
    class_name = "ProcessGroupGloo"

    def connects_on_creation(self, arguments: dict[str, Any]) -> bool:
        return os.environ.get("TORCH_GLOO_LAZY_INIT") != "1"

    def may_block(self, call: ev.Call) -> bool:
        return call.op == "monitored_barrier" or not self.connects_on_creation({})

    def free_waits(self, backends: list[Any]) -> None:
        # gloo ignores abort(), destroy_process_group() and signals, but a timeout closes its sockets.
        for backend in backends:
            for peer in set(range(backend.size())) - {backend.rank()}:
                with suppress(RuntimeError):
                    backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def reconnect(self, group: LiveGroup, old: Any, store: Any) -> Any:
        return dist.ProcessGroupGloo(store, old.rank(), old.size(), group.timeout)
