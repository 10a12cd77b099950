"""NCCL queues its ops on CUDA streams, so the host runs ahead of them."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distdebug.probes.c10d.backend import Backend
from distdebug.probes.c10d.pending import PendingOp
from distdebug.probes.tensors import is_capturing


class Nccl(Backend):
    name = "nccl"
    class_name = "ProcessGroupNCCL"
    on_host = False
    uses_tags = False

    def follow(self, op: PendingOp, work: Any) -> None:
        if is_capturing():  # nothing runs until the graph is replayed
            return
        # A synchronous op runs on the current stream, and has no Work.
        op.is_complete = work.is_completed if work else torch.cuda.current_stream(op.call.device).record_event().query

    def free_waits(self, backends: list[Any]) -> None:
        for backend in backends:
            with suppress(RuntimeError):
                backend.abort()

    def reconnect(self, old: Any, store: Any, timeout: timedelta) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(store, old.rank(), old.size(), options)
