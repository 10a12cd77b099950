"""What a pipeline's stage is computing, for the probes that follow a forward to its backward."""

from collections.abc import Sequence
from typing import Any

from distdebug.probes.base import Context
from distdebug.recording import events as ev


class CurrentMicrobatch:
    def __init__(self, context: Context) -> None:
        self.running: ev.Microbatch | None = None
        self.received: Sequence[Any] = ()
        """In a backward, the gradients that the next stage sent."""
