"""A session that follows a job diagnoses it rarely while it just trains, and at once when that changes."""

import math
import time
from contextlib import closing

import pytest
from made_up import write_recorded_rank

from distdebug.recording import events as ev
from distdebug.recording.writer import EventWriter
from distdebug.views import session as sessions

SITE = ev.Site(1, (ev.Frame("train.py", 1, "main", "", True),))


@pytest.fixture
def session(monkeypatch):
    """Two ranks that train. Rank 0 has taken a step since the diagnosis, which only a routine refresh has seen."""
    monkeypatch.setattr(sessions, "_ROUTINE_REST", math.inf)
    for rank in range(2):
        folder = write_recorded_rank("out", rank, SITE, ev.Step("forward", 1), t=time.time())
    session = sessions.Session(folder, live=True)
    session.refresh()
    verdict = session.verdict
    write(session, ev.Step("backward", 1))
    session.refresh(routine=True)
    assert session.verdict is verdict and len(session.recording.ranks[0].run.steps) == 2
    return session


def write(session, event):
    with closing(EventWriter(session.folder.events(0))) as writer:
        writer.write(event)


def test_whoever_asks_gets_a_verdict_on_all_that_was_read(session):
    before = session.verdict
    with session.read():
        assert session.verdict is not before


def test_a_routine_refresh_catches_up_after_its_rest(session, monkeypatch):
    before = session.verdict
    monkeypatch.setattr(sessions, "_ROUTINE_REST", 0)
    session.refresh(routine=True)
    assert session.verdict is not before


def test_a_routine_refresh_does_not_put_off_a_crash(session):
    write(session, ev.Failed(session.recording.run.run, ev.Error("ValueError", "bad batch", SITE.stack)))
    session.refresh(routine=True)
    assert [(finding.family, finding.ranks) for finding in session.verdict.findings] == [("crash", [0])]
