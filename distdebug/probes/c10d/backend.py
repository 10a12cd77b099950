"""What differs between communication backends."""

from datetime import timedelta
from typing import Any, ClassVar

from distdebug.probes.base import Probe
from distdebug.probes.c10d.pending import PendingOp


class Backend(Probe):
    """By itself, this stands for a backend that has no file in `backends/`. Its ops are seen, but cannot be freed."""

    class_name: ClassVar[str] = ""
    """The name of torch's class for the backend."""
    on_host: ClassVar[bool] = True
    """Whether a wait blocks the calling thread. Otherwise it only orders streams, and the host runs ahead."""
    uses_tags: ClassVar[bool] = True

    def connects_on_creation(self) -> bool:
        """Whether making a group blocks until all its members have come."""
        return False

    def follow(self, op: PendingOp, work: Any) -> None:
        """Arrange to notice when an op that has just been issued completes. `work` is None for a synchronous op."""
        if work is not None:
            op.is_complete = work.is_completed

    def free_waits(self, backends: list[Any]) -> None:
        """Make every wait on these backends fail. Called from another thread."""

    def reconnect(self, old: Any, store: Any, timeout: timedelta) -> Any:
        """Return a new backend with the same members."""
        raise RuntimeError(f"distdebug cannot rebuild a {type(old).__name__}")
