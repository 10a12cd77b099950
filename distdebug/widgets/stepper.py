"""The widget that `job.fsdp()` displays as: units by ranks, the state diagram, a slider and the step buttons."""

from dataclasses import astuple
from typing import TYPE_CHECKING

import traitlets

from distdebug.views import status
from distdebug.views.fsdp import CYCLES, Fsdp, labels
from distdebug.views.report import blocked_by_pauses
from distdebug.widgets.live import LivePanel, source
from distdebug.words import size

if TYPE_CHECKING:
    from distdebug.recorded import RecordedJob


class Stepper(LivePanel):
    _esm = source("stepper.js")
    _css = source("stepper.css")

    frame = traitlets.Dict().tag(sync=True)
    position = traitlets.Int(None, allow_none=True).tag(sync=True)
    """Set by the slider: how many transitions into the history, or None for the present."""

    def __init__(self, job: "RecordedJob") -> None:
        super().__init__(job)
        self.observe(self.keep_updated, "position")

    def _as_text(self) -> str:
        return str(self._job.fsdp())

    def _update(self) -> None:
        with self._job._view() as recording:
            history, verdict = Fsdp(recording), self._job._verdict()
            frame = history._frame(self.position)
            title = status.title(recording)
            notes = blocked_by_pauses(recording) if verdict.status == "paused" else []
        notes += [finding.summary for finding in verdict.findings[:1]]
        held = [max(cell.bytes for cell in row if cell) for row in frame.cells]
        self.frame = {
            "title": title,
            "status": verdict.status,
            "length": history._length,
            "sentences": frame.sentences,
            "notes": [*notes, *filter(None, [self._problem])],
            "cycle": CYCLES.get(frame.units[0].library, ()) if frame.units else (),
            "latest": frame.latest and [frame.latest.unit.path, frame.latest.before, frame.latest.after],
            "ranks": self._job.nproc,
            "units": [
                {
                    "path": unit.path,
                    "label": label,
                    "held": size(now),
                    "share": now / (unit.shard_bytes + unit.full_bytes or 1),
                    "cells": [cell and astuple(cell) for cell in row],
                }
                for unit, label, now, row in zip(frame.units, labels(frame.units), held, frame.cells, strict=True)
            ],
        }
