"""A rule that raises costs only its own finding."""

from dataclasses import replace

import pytest
from made_up import MadeUpJob

from distdebug.diagnose import pipeline
from distdebug.diagnose.registry import RULES
from distdebug.recording import events as ev


@pytest.fixture
def break_rules(monkeypatch):
    def broken(_subject):
        raise KeyError("oops")

    def apply(*ids):
        rules = [replace(rule, check=broken) if rule.id in ids or not ids else rule for rule in RULES]
        monkeypatch.setattr(pipeline, "RULES", rules)

    return apply


def abandoned():
    job = MadeUpJob(2)
    job.issue(0)
    job.add(1, ev.Finished(1))
    return job


def test_the_other_rules_still_answer(break_rules):
    break_rules("uneven-batches")
    job = abandoned()
    assert job.verdict() == ("hung", [("rank-finished", [0, 1])])
    (note,) = job.assess().notes
    assert "`uneven-batches`" in note and "KeyError: 'oops'" in note


def test_a_job_comes_to_its_end_even_if_no_rule_works(break_rules):
    break_rules()
    assert abandoned().verdict() == ("hung", [])
    crashed = MadeUpJob(1)
    crashed.add(0, ev.Failed(1, ev.Error("ValueError", "no data")))
    assert crashed.verdict() == ("failed", [])
    assert MadeUpJob(2).finish().verdict() == ("ok", [])


def test_rules_that_share_an_id_agree_on_how_it_is_shown():
    shown = {(rule.id, rule.severity, rule.family, rule.title, rule.panel) for rule in RULES}
    assert len(shown) == len({each[:3] for each in shown})
