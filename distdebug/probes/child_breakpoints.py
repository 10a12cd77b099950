"""A breakpoint in a rank's child process, which has no control channel and so cannot pause.

A DataLoader worker that is spawned and not forked has no probes. It finds `ignore` through `PYTHONBREAKPOINT`.
"""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from distdebug.probes.frames import positions
from distdebug.recording import events as ev
from distdebug.recording.sources import SourceFiles, in_worker
from distdebug.recording.writer import EventWriter

_EVENTS = "DISTDEBUG_PARENT_EVENTS"


def environment(events: Path) -> dict[str, str]:
    """Return the variables under which a new Python explains its breakpoints in this file of events."""
    return {"PYTHONBREAKPOINT": f"{__name__}.ignore", _EVENTS: str(events)}


def ignore(*_args: Any, **_kwargs: Any) -> None:
    explain(Path(os.environ[_EVENTS]), SourceFiles(os.getcwd()))


def explain(events: Path, files: SourceFiles) -> None:
    stack = files.stack(positions(sys._getframe(1)))
    text = f"The breakpoint at {(ev.user_frames(stack) or stack)[-1].place} was ignored, because "
    if in_worker(stack):
        text += "a DataLoader worker is a separate process, which cannot pause. To stop there, pass num_workers=0."
    else:
        text += "it is in a process that a rank started, and only ranks can pause."
    _say_once(events, text)


@cache
def _say_once(events: Path, text: str) -> None:
    print(f"[distdebug] {text}", file=sys.stderr)
    EventWriter(events).write(ev.Notice(text))
