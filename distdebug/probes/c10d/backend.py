"""A process group as the probes see it, and what differs between communication backends."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from types import FrameType
from typing import Any, ClassVar

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from distdebug.probes.base import Context, Probe
from distdebug.probes.c10d.arguments import Arguments
from distdebug.probes.c10d.pending import Block, PendingOp, PendingOps
from distdebug.recording import events as ev


@dataclass(eq=False)
class LiveGroup:
    event: ev.Group
    handle: Any
    """The ProcessGroup that the user's code holds.

    Keeping it keeps its sockets open after `destroy_process_group`, so that peers which still need
    this rank wait where they can be inspected instead of dying of a closed connection.
    """
    timeout: timedelta
    backends: dict[str, "Backend"]
    """The backend for each type of device. The key "" stands for any other type."""
    replacement: Any = None
    """After a recovery, the new ProcessGroup that carries the handle's ops."""
    counts: Counter[str] = field(default_factory=Counter)
    """The ops issued so far, by channel."""
    any_source_tags: set[int] = field(default_factory=set)
    batch: list[PendingOp] | None = None
    """Between `_start_coalescing` and `_end_coalescing`, the ops that have been noted."""

    def backend_for(self, device: str) -> "Backend":
        return self.backends.get(device.partition(":")[0]) or self.backends[""]

    @property
    def current(self) -> Any:
        """The ProcessGroup that carries the ops now."""
        return self.handle if self.replacement is None else self.replacement

    @property
    def destroyed(self) -> bool:
        return self.handle not in c10d._world.pg_map


_IS_COMPLETED = dist.Work.is_completed
"""Taken before it is patched, since our own polling is not the program's."""


class Backend(Probe):
    """By itself, this stands for a backend that has no file in `backends/`. Its ops are seen, but cannot be freed."""

    class_name: ClassVar[str] = ""
    """The name of torch's class for the backend."""
    has_watchdog: ClassVar[bool] = False
    """Whether a timeout ends the process, and not just the call."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.pending = context.get(PendingOps)

    def connects_on_creation(self, arguments: dict[str, Any]) -> bool:
        """Whether making a group with these arguments blocks until all its members have come."""
        return False

    def before_creation(self, arguments: dict[str, Any]) -> None:
        """The default group is about to be made."""

    def interpret(self, group: LiveGroup, arguments: Arguments) -> Arguments:
        """Return an op's arguments as this backend takes them."""
        return arguments

    def may_block(self, call: ev.Call) -> bool:
        """Whether issuing an op can take long. If not, `before_issue` is not called."""
        return True

    def before_issue(self, group: LiveGroup, op: PendingOp) -> None:
        """An op has been recorded, and is about to be issued. This has to begin the thread's block."""
        self.pending.block([op], "soft")  # monitored_barrier runs to its timeout

    def after_issue(self, group: LiveGroup, op: PendingOp, work: Any) -> None:
        """Arrange to notice when the op completes. `work` is None for a synchronous op."""
        if work is None:
            self.pending.complete(op)
        else:
            op.is_complete = partial(_IS_COMPLETED, work)

    def before_wait(self, ops: list[PendingOp]) -> None:
        """A thread is about to wait for these ops, which may be any backend's."""

    def after_wait(self, ops: list[PendingOp]) -> None: ...

    def device_wait(self, frame: FrameType, block: Block | None) -> Block | None:
        """Say what a rank whose main thread stands still in this frame is waiting for on its device, if anything."""
        return None

    def finish(self) -> None:
        """The user's code has returned. Wait for the ops that it left running on a device."""

    def free_waits(self, backends: list[Any]) -> None:
        """Make every wait on these backends fail. Called from another thread."""

    def reconnect(self, group: LiveGroup, old: Any, store: Any) -> Any:
        """Return a new backend with the same members."""
        raise RuntimeError(f"distdebug cannot rebuild a {type(old).__name__}")


def backends_in(context: Context) -> list[Backend]:
    return [probe for probe in context.probes if isinstance(probe, Backend)]
