"""Stragglers and starved ranks, on made-up recordings whose times are exact."""

import random

import pytest
from made_up import USUAL, MadeUpJob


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
