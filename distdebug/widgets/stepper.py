"""The data behind the FSDP tab."""

from itertools import groupby

from distdebug.text.words import size
from distdebug.views.fsdp import CYCLES, Cell, Fsdp, grid, histories, labels, parting_of
from distdebug.views.report import blocked_by_pauses
from distdebug.views.session import Session
from distdebug.views.stepping import at_breakpoint
from distdebug.widgets.summary import Data


def stepper(session: Session, query: Data) -> Data:
    """Return the grid of units after the transition with the number `position`, or by default as it is now."""
    with session.read() as recording:
        ranks, status, parted = histories(recording), session.verdict.status, parting_of(recording)
        frame = grid(ranks, parted, query.get("position"))
        notes = blocked_by_pauses(recording) if status == "paused" else []
        if status == "paused" and at_breakpoint(recording):
            notes.append("At a breakpoint, Step runs one line. Run until goes on to a transition.")
    # One scale for all bars, which does not change from step to step.
    scale = max((unit.shard_bytes + unit.full_bytes for unit in frame.units), default=0) or 1
    units = [
        {"label": label, "cells": [cell and _cell(cell, scale) for cell in row]}
        for label, row in zip(labels(frame.units), frame.cells, strict=True)
    ]
    return {
        "status": status,
        "length": max(history.length + history.lag * (history.length > history.start) for history in ranks),
        "sentences": [*frame.sentences, *notes] if units else [str(session.view(Fsdp))],
        "parting": parted and {"text": f"{parted.headline}.", "number": parted.number},
        "cycle": CYCLES[frame.units[0].library] if units else (),
        "latest": frame.latest and [frame.latest.unit.path, frame.latest.before, frame.latest.after],
        "ranks": session.nproc,
        "units": units,
        "totals": [[size(total), len(list(same))] for total, same in groupby(frame.totals)],
    }


def _cell(cell: Cell, scale: int) -> Data:
    return {**vars(cell), "held": size(cell.bytes), "share": cell.bytes / scale}
