"""Who skipped what, from made-up FSDP histories."""

import pytest
from made_up import LAUNCHER, MadeUpJob

from distdebug.diagnose.fsdp import parting
from distdebug.recording import events as ev
from distdebug.views.fsdp import grid, histories

UNITS = ["root", "a", "b", "c"]


def add_history(job, rank, history):
    """Each letter is a unit's forward, and "(" and ")" begin and end the root's. A capital has yet to end."""
    for letter in history:
        unit = 0 if letter in "()" else UNITS.index(letter.lower())
        if letter != ")":
            job.add(rank, ev.Transition(unit, "IDLE", "FORWARD"))
        if letter == ")" or letter.islower():
            job.add(rank, ev.Transition(unit, "FORWARD", "IDLE"))


def job_with(*ranks):
    job = MadeUpJob(len(ranks))
    for rank, history in enumerate(ranks):
        for id, path in enumerate(UNITS):
            job.add(rank, ev.Unit(id, "model", path, "FSDP2", 1, 2))
        add_history(job, rank, history)
    return job


@pytest.mark.parametrize(
    ("ranks", "skip"),
    [
        (["(aB", "(aC"], ("b", [1], False)),
        (["(aC", "(aB", "(aC"], ("b", [0, 2], False)),
        (["(abC", "(ab)"], ("c", [1], True)),
        (["(abC", "(ac)"], ("b", [1], True)),
        (["(cba)(cB", "(cba)(cA"], ("b", [1], True)),  # the earlier order counts, not that of the definitions
        (["(abc)", "(acb)"], None),  # only the order differs
        (["(abB", "(ab)"], None),  # a second call
        (["(a)(", "(a)"], None),  # a further forward
    ],
)
def test_who_skipped_what(ranks, skip):
    found = parting(job_with(*ranks).recording.ranks, stopped=True).skip
    assert (found and (found.unit.path, found.ranks, found.is_one_sided)) == skip


def test_a_rank_that_is_only_behind_has_not_parted():
    assert parting(job_with("(ab", "(a").recording.ranks, stopped=False) is None


def test_the_slider_and_the_report_agree_after_a_cell_that_left_the_ranks_uneven():
    job = job_with("(abc)", "(a)")
    job.add(LAUNCHER, ev.RunStarted(2, (0, 1), cell=True))
    add_history(job, 0, "(aB")
    add_history(job, 1, "(aC")
    found = parting(job.recording.ranks, stopped=False)
    before, at = (grid(histories(job.recording), found, found.number + step).cells for step in (-1, 0))
    assert found.number == 12
    assert [[cell.state for cell in row] for row in before[2:]] == [["IDLE", "IDLE"], ["IDLE", "IDLE"]]
    assert [[cell.state for cell in row] for row in at[2:]] == [["FORWARD", "IDLE"], ["IDLE", "FORWARD"]]
    assert (before[2][1].skipped, at[2][1].skipped) == (False, True)


@pytest.mark.parametrize("history", ["", "(abc)"])
def test_a_segfault_points_to_freed_parameters_only_if_fsdp_has_run(history):
    job = job_with(history)
    job.add(LAUNCHER, ev.Exited(0, -11, "SIGSEGV"))
    assert (".detach().clone()" in job.assess().findings[0].hint) == bool(history)
