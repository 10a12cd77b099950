"""Rules on made-up recordings, for what a CPU cannot produce and what depends on the clock."""

import pytest
from made_up import LAUNCHER, MadeUpJob

from distdebug.diagnose import GRACE
from distdebug.recording import events as ev


def test_a_finding_shows_at_once_but_is_final_only_when_the_rest_have_had_time():
    job = MadeUpJob(3)
    job.issue(0)
    job.issue(1, "broadcast", wait="held")
    assert job.verdict() == ("running", [("different-op", [0, 1])])
    assert job.verdict(GRACE + 1) == ("hung", [("different-op", [0, 1])])
    job.issue(2, wait="held")
    assert job.verdict() == ("hung", [("different-op", [1])])


def test_waiting_for_a_rank_that_still_runs_proves_nothing():
    job = MadeUpJob(2)
    job.issue(0)
    assert job.verdict(1e6) == ("running", [])


@pytest.mark.parametrize(("kind", "proved"), [("blocked", True), ("soft", False), ("device", False)])
def test_only_certain_waits_prove_a_cycle_before_the_hang_timeout(kind, proved):
    job = MadeUpJob(2)
    job.issue(0, group="a")
    job.issue(1, group="b", wait=kind)
    assert job.verdict(60) == (("hung", [("wait-cycle", [0, 1])]) if proved else ("running", []))
    job.add(LAUNCHER, ev.TimedOut(20), t=60)
    assert job.verdict(60) == ("hung", [("wait-cycle", [0, 1])])


def test_under_nccl_the_oldest_unfinished_op_is_blamed_not_the_latest():
    job = MadeUpJob(3, "nccl")
    job.issue(0, "all_reduce", line=10, wait="device")
    job.issue(0, "all_reduce", seq=2, line=20, wait=None)
    for rank in (1, 2):
        job.add(rank, ev.Finished(1))
    (finding,) = job.assess().findings
    assert (finding.ranks, finding.locations[0].line) == ([0], 10)


@pytest.mark.parametrize(
    ("memory", "words"),
    [
        (ev.Memory(2**28, 2**33, 2**20, oom_kills=1), "very likely"),
        (ev.Memory(2**28, 2**33, 2**34, oom_kills=0), "limit that something else enforces"),
        (ev.Memory(2**28, 2**28, 2**34, oom_kills=0), "another sender"),
        (ev.Memory(2**28, 2**28, 2**34), "cannot be read"),
    ],
)
def test_sigkill_claims_only_what_the_memory_figures_show(memory, words):
    job = MadeUpJob(1)
    job.add(LAUNCHER, ev.Exited(0, -9, "SIGKILL", memory=memory))
    assert words in job.assess().findings[0].evidence


def test_the_earlier_of_two_crashes_comes_first():
    job = MadeUpJob(2)
    job.add(0, ev.Failed(1, ev.Error("KeyError", "late")), t=2)
    job.add(LAUNCHER, ev.Exited(1, -11, "SIGSEGV"), t=1)
    assert job.verdict() == ("failed", [("signal", [1]), ("exception", [0])])


def test_a_finding_stays_short_with_many_ranks():
    job = MadeUpJob(256)
    for rank in range(256):
        job.issue(rank, "all_reduce", sizes=(1 + (rank == 99),), shapes=((1 + (rank == 99),),), wait="held")
    (finding,) = job.assess().findings
    assert "ranks 0-98, 100-255" in finding.summary
    assert len(str(finding).splitlines()) < 12


@pytest.mark.parametrize(
    ("orders", "culprits", "words"),
    [
        ([["abc", "abc"], ["abc", "ac"]], [1], "rank 1 skipped `b` in the 2nd forward"),
        ([["ac", "ac"], ["ac", "ac"], ["ac", "abc"]], [2], "ranks 0-1 skipped `b`"),
        ([["ab"], ["ac"]], [0, 1], "rank 0 called `b` at train.py:7 where rank 1 called `c`"),
    ],
)
def test_under_zero_3_the_first_module_that_differs_is_named(orders, culprits, words):
    job = MadeUpJob(len(orders))
    for rank, forwards in enumerate(orders):
        calls = tuple(tuple((path, job.site(rank, 7)) for path in forward) for forward in forwards)
        job.add(rank, ev.ModuleOrder(len(forwards), calls))
        job.issue(rank, "all_gather" if rank else "reduce_scatter", wait="held")
    (finding,) = job.assess().findings
    assert (finding.rule, finding.ranks, finding.locations[0].line) == ("skipped-module", culprits, 7)
    assert words in finding.summary


def test_two_ranks_with_wrong_splits_are_both_blamed():
    job = MadeUpJob(4)
    for rank, expects in enumerate([(1, 2, 2, 2), (1, 1, 1, 1), (1, 1, 1, 1), (1, 2, 2, 1)]):
        job.issue(rank, "all_to_all", sizes=(1, 1, 1, 1), expects=expects, wait="held")
    assert job.verdict() == ("hung", [("different-shape", [0, 3])])


def test_a_save_that_shares_its_group_is_reported_even_if_no_hang_can_be_proved():
    job = MadeUpJob(2)
    for rank in job.ranks:
        job.issue(rank, "all_reduce")
    job.add(0, ev.SaveOverlapped(job.site(0, 2), min(job.recording.ranks[0].calls)))
    assert job.verdict(60) == ("running", [("threads-share-group", [0])])


@pytest.mark.parametrize(("where", "blamed", "text"), [("weights", [], "had reached rank 0"), ("module", [0], "first")])
def test_a_nan_that_may_have_come_from_a_rank_whose_records_are_lost(where, blamed, text):
    job = MadeUpJob(2)
    job.add(0, ev.NonFinite(job.site(0, 1), 7, (0, 0), "NaN", where, "head", parameter="head.weight"))
    job.finish()
    job.recording.damage.ranks[1] = "gap"
    (finding,) = job.assess().findings
    assert (finding.rule, finding.ranks) == ("non-finite", blamed) and text in finding.summary


@pytest.mark.parametrize(("backend", "conflicts"), [("nccl", False), ("gloo", True)])
def test_the_greeting_of_a_pipeline_in_torch_2_9_conflicts_only_on_gloo(backend, conflicts):
    job = MadeUpJob(2, backend)
    job.issue(0, "send", peer=1, dtype="int64", sizes=(1,), issuer=ev.Issuer.PIPELINE)
    job.issue(1, "recv", peer=0, dtype="float32", sizes=(1,), issuer=ev.Issuer.PIPELINE)
    assert job.recording.ranks[0].ops[0].slot.mismatched == conflicts
