"""Notices saves and loads of checkpoints, and chooses by them the updates that get a fingerprint."""

import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO

import torch
from torch import serialization

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.frames import outwards
from distdebug.recording import events as ev
from distdebug.text.words import printable

_DENSE = 16
"""This many updates in a row get a fingerprint after a start, a save or a load. Then come the 24th, 32nd, 48th, ..."""
_MOST_CREDIT, _UPDATES_A_CREDIT = 256, 32
"""Each fingerprint costs a credit, which bounds their share in a job that saves all the time."""
_URGENT, _RESERVE = 2, 16
"""The last credits are kept for the first updates after a save."""
_EARLY, _ROUND, _EPOCH, _SLOW = 64, 50, 16, 1.0
"""A rank is alert in its first 64 updates, after every 50th, after an epoch of 16 or more, and if batches take 1 s."""
_MOST_SAVES, _MOST_RESTORES, _MOST_KEYS = 4, 64, 8
_ANNOUNCEMENT = struct.Struct("<dq")
"""The time of the job's latest save, and the number of updates before it."""


class Resumes(Probe):
    name = "resumes"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.updates = 0
        self.is_due = True
        """Whether the coming update gets a fingerprint."""
        self.is_alert = False
        """Whether to watch the coming forwards, in case that update turns out to be due.

        While rank 0 saves, the others are already in the next step. Watching all steps would cost too much.
        """
        self.loaded_at: dict[int, int] = {}
        """By the id of a tensor or an optimizer, the site of the load_state_dict that restored it."""
        self.on_checkpoint: Callable[[bool], None] = lambda loaded: None
        self._anchor, self._pass_began, self._credit = 0, 0, float(_MOST_CREDIT)
        self._saves: set[str] = set()
        self._restores: dict[int, ev.Restored] = {}
        self._thread: int | None = None
        self._announcements: BinaryIO | None = None
        self._heard, self._began, self._updated = b"", time.time(), time.monotonic()

    def install(self) -> None:
        for writer in (serialization._open_zipfile_writer_file, serialization._open_zipfile_writer_buffer):
            self.observe(writer, "__exit__", self._written)
        self.observe(serialization, "_load", self._read)
        self.observe(torch.optim.Optimizer, "state_dict", self._optimizer_saved)
        self.observe(torch.optim.Optimizer, "load_state_dict", self._optimizer_loaded)
        self.observe(torch.nn.Module, "load_state_dict", self._weights_loaded)

    @property
    def since_checkpoint(self) -> int:
        """The number of the coming update, counted from the latest start, save or load."""
        return self.updates + 1 - self._anchor

    def on_run_start(self, run: int) -> None:
        self._restart_window(self.updates)

    def count_update(self, backwards: int) -> None:
        if not self.updates:
            for event in self._restores.values():
                self.recorder.write(event)
            with suppress(OSError):
                self._announcements = open(self.context.settings.folder.saves, "r+b", 0, opener=_creating)  # noqa: SIM115
                self.patches.callback(self._announcements.close)
        self.updates, self._thread = self.updates + 1, threading.get_ident()
        self._credit = min(self._credit + 1 / _UPDATES_A_CREDIT - self.is_due, _MOST_CREDIT)
        self._saves.clear()
        self.is_due = self._is_next_due()
        previous, self._updated = self._updated, time.monotonic()
        is_slow = self._updated - previous > _SLOW * max(backwards, 1)
        is_likely = self.updates < _EARLY or self.updates % _ROUND == 0
        self.is_alert = (is_slow or is_likely) and self.context.settings.nproc > 1

    def begin_pass(self) -> None:
        """Note that a pass over a DataLoader begins. Many jobs save between two."""
        self.is_alert |= self.updates - self._pass_began >= _EPOCH and self.context.settings.nproc > 1
        self._pass_began = self.updates

    def listen(self) -> None:
        """Learn of another rank's save. Often only rank 0 saves, and the ranks must not communicate on our account."""
        try:
            heard = os.pread(self._announcements.fileno(), _ANNOUNCEMENT.size, 0) if self._announcements else b""
        except OSError:
            return
        if heard != self._heard and len(heard) == _ANNOUNCEMENT.size:
            self._heard, (t, updates) = heard, _ANNOUNCEMENT.unpack(heard)
            if t > self._began and updates > self._anchor:
                self._restart_window(updates)

    def saved(self, checkpoint: str = "") -> None:
        if not (self.updates and self._is_watching()) or checkpoint in self._saves or len(self._saves) >= _MOST_SAVES:
            return
        self._saves.add(checkpoint)
        self.recorder.write(ev.Saved(self.recorder.here(), self.updates, checkpoint))
        if self._announcements:
            with suppress(OSError):
                os.pwrite(self._announcements.fileno(), _ANNOUNCEMENT.pack(time.time(), self.updates), 0)
        self._restart_window(self.updates)
        self.on_checkpoint(False)

    def restored(
        self, what: ev.Restorable, checkpoint: str = "", missing: tuple[str, ...] = (), into: Iterable[Any] = ()
    ) -> None:
        if not self._is_watching():
            return
        if not self.updates and len(self._restores) < _MOST_RESTORES:
            site = self.recorder.here()
            self._restores[site] = ev.Restored(site, what, checkpoint, missing)
            self.loaded_at |= dict.fromkeys(map(id, into), site)
        self._restart_window(self.updates)
        self.on_checkpoint(True)

    def _is_watching(self) -> bool:
        """A save in a background thread writes an earlier state, and says nothing of where training is."""
        return self in self.context.probes and self._thread in (None, threading.get_ident())

    def _restart_window(self, updates: int) -> None:
        self._anchor = updates
        self.is_due |= self._is_next_due()

    def _is_next_due(self) -> bool:
        """Counting from the latest checkpoint makes a run and its resumption choose the same updates."""
        since = self.since_checkpoint
        is_chosen = 0 < since <= _DENSE or (since > _DENSE and since % (1 << since.bit_length() - 2) == 0)
        return is_chosen and self._credit >= (1 if since <= _URGENT else _RESERVE)

    def _written(self, writer: Any, *_exception: Any) -> Observation:
        _, error = yield None
        if error is None and not _is_within_torch():
            self.saved(writer.file_like.serialization_id())  # a hash of the contents, which survives a copy

    def _read(self, reader: Any, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is None and not (self.updates or _is_within_torch()):  # later ones are usually a dataset's
            self.restored("checkpoint", reader.serialization_id())

    def _optimizer_saved(self, optimizer: Any) -> Observation:
        self.saved()
        yield None

    def _optimizer_loaded(self, optimizer: Any, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is None:
            self.restored("optimizer", into=[optimizer])

    def _weights_loaded(self, module: Any, *_args: Any, **_kwargs: Any) -> Observation:
        result, error = yield None
        if error is None:
            missing = tuple(map(printable, result.missing_keys[:_MOST_KEYS]))
            self.restored("weights", missing=missing, into=chain(module.parameters(), module.buffers()))


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _is_within_torch() -> bool:
    """Whether torch.distributed called torch.save or torch.load, as it does for each tensor of a checkpoint."""
    modules = (frame.f_globals.get("__name__", "") for frame in outwards(sys._getframe(1)))
    callers = (name for name in modules if not name.startswith(("distdebug.", "torch.serialization")))
    return next(callers, "").startswith("torch.distributed.")
