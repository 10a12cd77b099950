"""Builds made-up recordings, so that a test chooses every event and every time without starting a process.

This is the only test code that constructs `ev.Call`.
"""

import itertools
import os
from contextlib import closing
from pathlib import Path

from distdebug.diagnose import assess
from distdebug.recording import attempts
from distdebug.recording import events as ev
from distdebug.recording.applying import apply
from distdebug.recording.folder import FORMAT, Folder, Manifest, node_id
from distdebug.recording.logs import STAMP, Log
from distdebug.recording.model import Recording
from distdebug.recording.writer import EventWriter
from distdebug.views.timeline import window

LAUNCHER = None
"""Stands in place of a rank for the events that the launcher writes."""
LINES = {"data": 1, "forward": 2, "backward": 3, "optimizer": 4, "other": 5, "span": 6}
"""The line of train.py on which each phase of a made-up training step runs."""
USUAL = {"data": 0.01, "forward": 0.03, "backward": 0.05, "optimizer": 0.01, "other": 0.0}
"""The seconds that each phase takes, unless a test says otherwise."""


class MadeUpJob:
    """A recording in memory. All ranks start at `now`, and are in the default group "a" and in a second group "b"."""

    def __init__(self, nproc, backend="gloo", now=0.0):
        self.recording = Recording(Manifest(FORMAT, nproc, "made up", 0.0))
        self.ranks, self.now = range(nproc), now
        self._device = "cpu" if backend == "gloo" else "cuda:0"
        self._ids = itertools.count(1)
        self._sites, self._calls = set(), {}
        self._steps = 0
        self.add(LAUNCHER, ev.RunStarted(1, tuple(self.ranks)), t=0.0)
        for rank in self.ranks:
            self.add(rank, ev.Started(1, ""))
            for name in ("a", "b"):
                self.add(rank, ev.Group(name, name, tuple(self.ranks), backend, name == "a"))

    def add(self, rank, event, t=None):
        event.t = self.now if t is None else t
        apply(self.recording, rank, event)

    def site(self, rank, line):
        """Return the id of a stack that ends on this line of train.py."""
        if (rank, line) not in self._sites:
            self._sites.add((rank, line))
            self.add(rank, ev.Site(line, (ev.Frame("train.py", line, "main", "", True),)))
        return line

    def issue(self, rank, op="barrier", group="a", *, seq=1, line=1, wait="blocked", t=None, **fields):
        """Issue an op and return its id. The rank then waits for it, unless `wait` is None."""
        key = (rank, op, group, line, *sorted(fields.items()))
        if key not in self._calls:
            self._calls[key] = next(self._ids)
            self.add(rank, ev.Call(self._calls[key], self.site(rank, line), group, op, device=self._device, **fields))
        id = next(self._ids)
        t = self.now + id / 1e6 if t is None else t
        self.add(rank, ev.Issued(id, self._calls[key], seq), t)
        if wait:
            self.add(rank, ev.Waiting((id,), wait, t), t)
        return id

    def begin(self, rank, phase, t=None, name=""):
        """Begin a forward, a backward or a span."""
        self.add(rank, ev.Step(phase, self.site(rank, LINES[phase]), name), t)

    def train(self, steps, seconds=lambda rank, step: {}, span=""):
        """Run training steps that each end in an all_reduce. `seconds` gives the phases that differ from `USUAL`."""
        for step in range(steps):
            self._steps += 1
            arrivals = [self._step(rank, USUAL | seconds(rank, step), span) for rank in self.ranks]
            self.now = max(t for _, t in arrivals) + 0.001
            for rank, (op, t) in enumerate(arrivals):
                self.add(rank, ev.Completed(op, since=t))
        return self

    def _step(self, rank, seconds, span):
        if span:
            self.begin(rank, "span", name=span)
        t = self.now + seconds["data"]
        self.add(rank, ev.Step("batch", self.site(rank, LINES["data"]), since=self.now), t)
        for phase in ("forward", "backward"):
            self.begin(rank, phase, t)
            t += seconds[phase]
            self.add(rank, ev.Ended(phase), t)
        self.add(rank, ev.Step("optimizer", self.site(rank, LINES["optimizer"]), since=t), t + seconds["optimizer"])
        t += seconds["optimizer"] + seconds["other"]
        if span:
            self.add(rank, ev.Ended("span"), t)
        tensor = {"shapes": ((256,),), "dtype": "float32", "sizes": (256,)}
        return self.issue(rank, "all_reduce", seq=self._steps, line=LINES["other"], wait=None, t=t, **tensor), t

    def finish(self):
        for rank in self.ranks:
            self.add(rank, ev.Finished(1))
        return self

    def assess(self, now=None):
        return assess(self.recording, self.now if now is None else now)

    def verdict(self, now=None):
        """Return the status, and each finding's rule and ranks."""
        verdict = self.assess(now)
        return verdict.status, [(finding.rule, finding.ranks) for finding in verdict.findings]

    def timeline_window(self, bounds=None):
        return window(self.recording, self.assess().findings, bounds)

    def track(self, title):
        """Return the values of each line in the timeline's track whose title starts with `title`."""
        (track,) = (track for track in self.timeline_window().tracks if track.title.startswith(title))
        return {series.name: [value for _, value in series.points] for series in track.series}


def write_logs(*ranks):
    """Write each rank's log into the current folder, from its (time, bytes) pairs, and return the logs."""
    folder = Folder(Path.cwd())
    for rank, writes in enumerate(ranks):
        data = stamps = b""
        for t, written in writes:
            stamps += STAMP.pack(len(data), t)
            data += written
        folder.log(rank).write_bytes(data)
        folder.log_times(rank).write_bytes(stamps)
    return [Log(folder, rank) for rank in range(len(ranks))]


def write_recorded_rank(out, rank, *events, t=1.0):
    """Write what `distdebug record` would have left of one rank of two, which started at `t`. Return its folder."""
    folder = attempts.claim(Path(out), rank, 2, "train.py")
    with closing(EventWriter(folder.events(rank))) as writer:
        for event in (ev.Started(os.getpid(), "", node_id(), t=t), *events):
            writer.write(event)
    return folder
