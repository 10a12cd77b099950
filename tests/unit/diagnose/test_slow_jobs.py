"""Stragglers and starved ranks, on made-up recordings whose times are exact."""

import random

import pytest
from made_up import USUAL, MadeUpJob

from distdebug.recording import events as ev


def findings(job):
    verdict = job.finish().assess()
    assert verdict.status == "ok"
    return verdict.findings


@pytest.mark.parametrize(
    ("phase", "span", "words"),
    [
        ("data", "", "data loading at train.py:1"),
        ("backward", "", "backward at train.py:3"),
        ("backward", "step", "backward at train.py:3"),
        ("other", "step", "the span 'step' at train.py:6"),
        ("other", "", "other code"),
    ],
)
def test_a_straggler_is_named_with_its_phase(phase, span, words):
    job = MadeUpJob(4, now=1.0).train(40, lambda rank, step: {phase: USUAL[phase] + 0.07 * (rank == 2)}, span)
    (finding,) = findings(job)
    assert (finding.family, finding.rule, finding.severity, finding.ranks) == ("slow", "straggler", "info", [2])
    assert "waited 2.8 s" in finding.summary
    assert f"longer in {words}." in finding.summary


def slower(seconds, phase="other"):
    """Make some ranks, given with their seconds, slower in a phase."""
    return lambda rank, step: {phase: USUAL[phase] + seconds.get(rank, 0)}


def test_time_outside_the_phases_has_a_row_and_the_line_on_which_the_rank_was_seen():
    job = MadeUpJob(2, now=1.0)
    for _ in range(10):
        job.add(1, ev.Lingered(job.site(1, 9)), job.now + 0.3)
        job.train(1, slower({1: 0.4}))
    (running,) = job.assess().findings
    assert "longer in other code at train.py:9." in running.summary
    assert "other code 4.0 s 0.0 s" in " ".join(running.evidence.split())
    assert "job.profile(5) now" in running.hint
    assert "run it again" in findings(job)[0].hint


@pytest.mark.parametrize(("nproc", "seconds"), [(4, {1: 0.4, 3: 0.4}), (4, {0: 0.2, 2: 0.4}), (3, {1: 0.3, 2: 0.3})])
def test_two_stragglers_are_named_while_the_job_runs(nproc, seconds):
    assert MadeUpJob(nproc, now=1.0).train(10, slower(seconds)).verdict() == ("running", [("straggler", [*seconds])])


def test_each_straggler_has_its_own_cause():
    job = MadeUpJob(4, now=1.0).train(10, lambda rank, step: {1: {"forward": 0.4}, 2: {"other": 0.4}}.get(rank, {}))
    (finding,) = findings(job)
    assert "rank 1 spends longer in forward at train.py:2; rank 2 spends longer in other code" in finding.summary


def test_a_rank_that_turns_slow_late_in_a_long_run_is_named():
    job = MadeUpJob(2, now=1.0).train(300, slower({0: 2, 1: 2})).train(60, slower({1: 1}))
    (finding,) = job.assess().findings
    assert (finding.ranks, "of the last" in finding.summary) == ([1], True)


def test_a_rank_that_is_late_only_for_want_of_a_cpu_core_is_no_straggler():
    job = MadeUpJob(2, now=1.0)
    for _ in range(10):
        job.add(1, ev.Descheduled(0.35), job.now + 0.45)
        job.train(1, slower({1: 0.4}, "forward"))
    assert findings(job) == []


def test_a_rank_that_the_user_paused_is_no_straggler():
    job = MadeUpJob(2, now=1.0)
    for _ in range(10):
        job.add(1, ev.Paused("breakpoint", "", job.site(1, 9)), job.now + 0.1)
        job.add(1, ev.Unpaused(), job.now + 2)
        job.train(1, slower({1: 2}))
    assert findings(job) == []


def test_ranks_starved_by_their_loader_are_named():
    (finding,) = findings(MadeUpJob(2, now=1.0).train(20, lambda rank, step: {"data": 0.27}))
    assert (finding.rule, finding.ranks) == ("starved", [0, 1])
    assert "75% of the time waiting for the DataLoader at train.py:1" in finding.summary


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(lambda rank, step: {}, id="even"),
        pytest.param(lambda rank, step: {"forward": random.Random(f"{rank} {step}").uniform(0, 0.3)}, id="jitter"),
        pytest.param(lambda rank, step: {"forward": 0.5 * (rank == step % 4)}, id="taking turns"),
        pytest.param(lambda rank, step: {"other": 30 * (rank == 0 and step == 50)}, id="one checkpoint"),
        pytest.param(lambda rank, step: {"data": 30 if step == 0 else 0.01}, id="workers starting"),
        pytest.param(lambda rank, step: {"other": 0.015 * (rank == 0)}, id="a little logging"),
    ],
)
def test_a_job_without_a_lasting_loss_stays_quiet(changes):
    assert findings(MadeUpJob(4, now=1.0).train(100, changes)) == []
