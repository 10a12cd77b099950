"""Records whether a rank that trains without torch.distributed has any other way to its peers."""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from distdebug.probes.base import Context, Probe
from distdebug.probes.c10d.collectives import Collectives
from distdebug.probes.c10d.unwatched import Unwatched
from distdebug.probes.frames import outwards, variables
from distdebug.probes.training.parameters import of_optimizer
from distdebug.recording import events as ev

_CHANNELS = tuple(
    f"multiprocessing.{name}"
    for name in ("queues", "connection", "managers", "sharedctypes", "shared_memory", "synchronize")
)
_MOST_ITEMS = 64


class Isolation(Probe):
    name = "isolation"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._event: ev.Trained | None = None

    def on_run_start(self, run: int) -> None:
        self._event = None

    def on_optimizer_end(self, optimizer: Any) -> None:
        if self._event is None and self.context.settings.nproc > 1:
            self._look(optimizer)

    def _look(self, optimizer: Any) -> None:
        if self.context.get(Collectives).has_seen_any:
            self._event = ev.Trained(0, shares=True)
            return
        frames = list(filter(self.recorder.files.is_users_frame, outwards(sys._getframe(1))))
        rpc = sys.modules.get("torch.distributed.rpc.api")
        shares = (
            any(map(_is_shared, of_optimizer(optimizer)))
            or any(map(_leads_to_peers, _values(frames)))
            # Only among the first arguments: elsewhere, a shared tensor is likely a batch from a DataLoader's worker.
            or any(map(_is_shared, _arguments(frames[-1]) if frames else ()))
            or bool(rpc and rpc._is_current_rpc_agent_set())
        )
        self._event = ev.Trained(self.recorder.here(), shares or self._has_unseen_ops(), _lone_accelerate())
        self.recorder.write(self._event)

    def on_run_end(self) -> None:
        if self._event and not self._event.shares and self._has_unseen_ops():
            self.recorder.write(ev.Trained(self._event.site, shares=True))

    def _has_unseen_ops(self) -> bool:
        return self.context.get(Unwatched).has_seen_any or bool(self.context.failures)


def _values(frames: list[FrameType]) -> Iterator[Any]:
    """Yield the user's variables, and the first things that each holds."""
    for frame in frames:
        for value in [*variables(frame).values(), *frame.f_globals.values()]:
            yield from _with_contents(value, depth=2)


def _arguments(frame: FrameType) -> Iterator[Any]:
    code, names = frame.f_code, variables(frame)
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        yield from _with_contents(names.get(name), depth=2)


def _with_contents(value: Any, depth: int) -> Iterator[Any]:
    """Only built-in containers and plain attributes are read, so that none of the user's code runs."""
    yield value
    kind = type(value)
    # A DataLoader's queues lead only to its own workers.
    if (
        not depth
        or issubclass(kind, (type, type(sys), torch.Tensor))
        or str(kind.__module__).startswith("torch.utils.data")
    ):
        return
    if kind not in (list, tuple, dict):
        value = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else ()
    for each in list(islice(value.values() if type(value) is dict else value, _MOST_ITEMS)):
        yield from _with_contents(each, depth - 1)


def _leads_to_peers(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return any(map(_is_shared, islice(torch.nn.Module.parameters(value), 1)))
    return issubclass(kind, dist.Store) or str(kind.__module__).startswith(_CHANNELS)


def _is_shared(value: Any) -> bool:
    """`is_shared` is true of any tensor on a GPU."""
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return plain and value.device.type == "cpu" and value.layout is torch.strided and value.is_shared()


def _lone_accelerate() -> str:
    state = getattr(getattr(sys.modules.get("accelerate.state"), "PartialState", None), "_shared_state", {})
    return state["device"].type if state.get("num_processes") == 1 else ""
