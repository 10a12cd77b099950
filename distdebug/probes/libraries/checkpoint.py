"""torch.distributed.checkpoint: where each rank saves and loads, what fails there, and who shares a save's group."""

import hashlib
import inspect
import os
from collections import Counter
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.process.threads import Threads
from distdebug.probes.training.resumes import Resumes
from distdebug.recording import events as ev
from distdebug.recording.signatures import TRANSFERS
from distdebug.text.words import group_ranks, printable

_MOST_ERRORS = 4


class _BackgroundSave(NamedTuple):
    site: int
    group: str
    future: "Future[Any]"


class Checkpoints(Probe):
    name = "checkpoint"
    module = "torch.distributed.checkpoint"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counts: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._saving: list[_BackgroundSave] = []
        self._overlapped = False

    def install(self) -> None:
        from torch.distributed.checkpoint import _async_thread_executor, state_dict_loader, state_dict_saver

        for module, action in ((state_dict_saver, "save"), (state_dict_loader, "load")):
            name = f"_{action}_state_dict"
            self.observe(module, name, partial(self._checkpoint, action, inspect.signature(getattr(module, name))))
        self.observe(_async_thread_executor._ThreadBasedAsyncCheckpointExecutor, "execute_save", self._async_save)

    def on_run_start(self, run: int) -> None:
        self._counts.clear()
        self._overlapped = False

    def on_op(self, call: ev.Call, tensors: Any) -> None:
        if not self._saving or self._overlapped or call.op in TRANSFERS:
            return
        saves = [save for save in self._saving if save.group == call.group and not save.future.done()]
        is_own = call.issuer is ev.Issuer.CHECKPOINT and call.thread is not None
        if len(saves) > is_own:
            self._overlapped = True
            self.recorder.write(ev.SaveOverlapped(saves[0].site, call.id))

    def _async_save(self, *_args: Any, process_group: Any = None, no_dist: bool = False, **kwargs: Any) -> Observation:
        self.context.get(Resumes).saved(_identity(kwargs.get("checkpoint_id") or _path(kwargs.get("storage_writer"))))
        future, _ = yield None
        if future and not no_dist and (group := self.context.get(Groups).find(process_group or dist.group.WORLD)):
            save = _BackgroundSave(self.recorder.here(), group.event.id, future)
            self._saving.append(save)
            future.add_done_callback(lambda _: self._saving.remove(save))

    def _checkpoint(self, action: Any, signature: inspect.Signature, *args: Any, **kwargs: Any) -> Observation:
        given = signature.bind(*args, **kwargs).arguments
        handle = given.get("process_group") or dist.group.WORLD
        alone = given.get("no_dist") or not isinstance(handle, dist.ProcessGroup)
        group = (self.recorder.rank,) if alone else tuple(dist.get_process_group_ranks(handle))
        path = _path(given.get("storage_writer") or given.get("storage_reader"))
        self._counts[action, group] += 1
        began = ev.Checkpointing(
            self.recorder.here(),
            action,
            self._counts[action, group],
            group,
            printable(path),
            _identity(path),
            coordinated=given.get("use_collectives", True),
            thread=self.context.get(Threads).current.identity,
        )
        self.recorder.write(began)
        _, error = yield None
        if error is None:
            resumes = self.context.get(Resumes)
            resumes.saved(_identity(path)) if action == "save" else resumes.restored("checkpoint", _identity(path))
        if failures := getattr(error, "failures", None):
            # torch keys them by the rank within the group.
            errors = {group[0 if alone else rank]: self._error(*failure) for rank, failure in failures.items()}
            kinds = group_ranks(errors, lambda each: (each.type, each.stack))[:_MOST_ERRORS]
            self.recorder.write(ev.CheckpointFailed(began, tuple((tuple(ranks), each) for ranks, each in kinds)))

    def _error(self, exception: BaseException, frames: Any) -> ev.Error:
        """Describe an exception that came from another rank, with a summary in place of its traceback."""
        error = self.recorder.error(exception)
        error.stack = self.recorder.stack((frame.filename, frame.lineno or 0, frame.name) for frame in frames)
        return error


def _path(storage: Any) -> str:
    return str(getattr(storage, "checkpoint_id", ""))


def _identity(checkpoint_id: Any) -> str:
    path = str(checkpoint_id)
    return hashlib.sha256(os.fsencode(path if "://" in path else os.path.realpath(path))).hexdigest()[:16]
