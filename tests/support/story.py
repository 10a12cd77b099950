"""Made-up recordings."""

import itertools

from distdebug.diagnose import assess
from distdebug.recording import events as ev
from distdebug.recording.folder import Manifest
from distdebug.recording.model import Recording


class Story:
    def __init__(self, nproc, backend="gloo"):
        self.recording = Recording(Manifest(1, nproc, "made up", 0.0))
        self.ids = itertools.count(1)
        self.device = "cpu" if backend == "gloo" else "cuda:0"
        self.tell(None, ev.RunStarted(1, tuple(range(nproc))))
        for rank in range(nproc):
            for name in ("a", "b"):
                self.tell(rank, ev.Group(name, name, tuple(range(nproc)), backend, name == "a"))

    def tell(self, rank, event, t=0.0):
        event.t = t
        self.recording.apply(rank, event)

    def issue(self, rank, op="barrier", group="a", *, seq=1, line=1, wait="blocked", **fields):
        id = next(self.ids)
        self.tell(rank, ev.Site(id, (ev.Frame("train.py", line, "main", "", True),)))
        self.tell(rank, ev.Call(id, id, group, op, device=self.device, **fields))
        self.tell(rank, ev.Issued(id, id, seq), t=id / 1e6)
        if wait:
            self.tell(rank, ev.Waiting((id,), wait, 0.0))

    def verdict(self, now=0.0):
        verdict = assess(self.recording, now)
        return verdict.status, [(finding.rule, finding.ranks) for finding in verdict.findings]
