"""Says so when ops run where the collectives probe cannot see them, so that the report is never a plain "ok"."""

import sys
from typing import Any

import torch

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.frames import positions
from distdebug.recording import events as ev

_OPS = (
    "allreduce",
    "allgather",
    "all_gather",
    "_allgather",
    "alltoall",
    "all_to_all",
    "reduce",
    "_reduce_scatter",
    "broadcast",
    "gather",
    "scatter",
    "send",
    "recv",
    "barrier",
)


class Unwatched(Probe):
    name = "unwatched ops"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.has_seen_any = False
        self._told = False

    def install(self) -> None:
        backend = torch._C._distributed_c10d.Backend
        for name in [name for name in vars(backend) if name.startswith(_OPS)]:
            self.observe(backend, name, self._on_backend)

    def on_run_start(self, run: int) -> None:
        self._told = False

    def _on_backend(self, backend: Any, *_args: Any, **_kwargs: Any) -> Observation:
        self.tell(backend, "directly on a backend object")
        yield None

    def tell(self, group: Any, where: str) -> None:
        if not self._told and group.size() > 1 and not self.recorder.interrupted.is_set():
            self._told = self.has_seen_any = True
            lines = ev.user_frames(self.recorder.stack(positions(sys._getframe(1))))
            at = f", first at {lines[-1].place}" if lines else ""
            text = (
                f"Some ops ran {where}{at}. distdebug cannot see those, so a hang or a mismatch in them would not show."
            )
            self.recorder.write(ev.Notice(text))
