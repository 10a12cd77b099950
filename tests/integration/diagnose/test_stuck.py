"""Ranks that wait for a peer which is outside torch.distributed, and may only be slow."""

import os
import re
import signal
from pathlib import Path

import pytest
from helpers import check, eventually, marked_lines, ok


def test_a_slow_rank_is_shown_live_and_never_ended(script):
    job = script("while rank == 2 and not os.path.exists('go'): pass  # here\ndist.barrier()", 3)
    eventually(lambda: any("for rank 2, which is at train.py:7 and using CPU" in n for n in job.report().notes))
    assert job.report().notes[0].startswith("ranks 0-1 have waited")
    assert job.report().status == "running"
    Path("go").touch()
    ok(job.wait())


@pytest.mark.parametrize(
    ("blocker", "words"),
    [
        ("queue.Queue().get()", "waits on a queue"),
        ("lock = threading.Lock(); lock.acquire(); lock.acquire()", "blocked or sleeping"),
        ("while not os.path.exists('never'): time.sleep(0.1)", "blocked or sleeping"),
        ("ThreadPoolExecutor().submit(lambda: {}['key']); queue.Queue().get()", "KeyError: 'key'"),
        ("next(iter(DataLoader([0], num_workers=1, collate_fn=lambda _: time.sleep(600))))", "Its DataLoader worker"),
        ("ctypes.PyDLL(None).sleep(600)", "blocked or sleeping"),
    ],
)
def test_rank_blocked_outside_torch_distributed(script, blocker, words):
    imports = "import ctypes, queue, threading\nfrom concurrent.futures import ThreadPoolExecutor\n"
    gate = "any(time.sleep(0.01) or os.path.exists('go') for _ in DataLoader(range(10**9)))"  # batches are progress
    job = script(f"{imports}if rank == 1:\n    {blocker}  # here\n{gate}\ndist.barrier()", 3, hang_timeout=1.5)
    # The peers start to wait, and so the timeout to run, only once rank 1 or its worker has reached the blocker.
    place = ("train.py", *marked_lines(), "<lambda>" if "DataLoader" in blocker else "<module>")
    eventually(lambda: place in {(at.file, at.line, at.function) for it in job.stacks().threads for at in it.stack})
    Path("go").touch()
    assert check(job.wait(), "hung", "stuck", [1], words).family == "stuck"
    assert job.eval("rank", 0) == {0: 0}


def test_hang_timeout_does_not_count_time_in_which_the_peer_works(script):
    body = """
        for _ in DataLoader(range(10**9)):
            if rank: open("working", "w").close()
            if os.path.exists("enough" if rank else "working"): break
            time.sleep(0.05)
        dist.barrier()
    """
    job = script(body, hang_timeout=2)

    def has_waited_twice_as_long():
        report = job.report()
        assert (report.status, report.findings) == ("running", []), report
        waited = re.search(r"rank 0 has waited (\d+) s for rank 1", " ".join(report.notes))
        return waited and int(waited[1]) >= 4

    eventually(has_waited_twice_as_long)
    Path("enough").touch()
    ok(job.wait())


@pytest.mark.slow
def test_hang_timeout_leaves_ranks_alone_that_all_compute(script):
    body = """
        dist.barrier(); open(f"past{rank}", "w").close()
        for _ in range(10**12):
            if os.path.exists("go"): break
    """
    job = script(body, hang_timeout=2)
    eventually(lambda: len(list(Path().glob("past*"))) == 2)
    assert job.wait(timeout=5).status == "running"
    Path("go").touch()
    ok(job.wait())


@pytest.mark.slow
def test_hang_timeout_shows_where_each_rank_is_when_all_stall(script):
    body = """
        dist.barrier()
        if rank == 2:
            time.sleep(600)  # here
        while rank == 1 and not os.path.exists("never"): pass  # here
    """
    check(script(body, 3, hang_timeout=2).wait(), "hung", "stuck", [1, 2], "outside any collective", "finished")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("peer", "culprit", "words"),
    [
        ("for _ in range(10**12): pass", 1, "waits for 'ready' in a store"),
        ("dist.barrier()", 0, "should set that key"),
        ("pass", 0, "should set that key"),
    ],
)
def test_a_wait_on_a_store_counts(script, peer, culprit, words):
    body = f"""
        store = dist.distributed_c10d._get_default_store()
        dist.barrier()
        if rank == 0:
            store.wait(["ready"])  # here
        {peer}
    """
    check(script(body, hang_timeout=3).wait(), "hung", "stuck", [culprit], words)


@pytest.mark.parametrize("wait", ["future.then(print).then(print).wait()", "torch.futures.wait_all([future])"])
def test_a_wait_on_a_chained_future_is_proved(script, wait):
    body = f"""
        if rank == 0:
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()  # here
            {wait}
    """
    check(script(body, 3).wait(), "hung", "conditional-collective", [0])


def test_a_loop_that_polls_counts_as_waiting(script):
    body = """
        while rank == 1 and not os.path.exists("go"): time.sleep(0.01)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed(): time.sleep(0.01)
    """
    job = script(body)
    eventually(lambda: any(re.match(r"rank 0 has waited \d+ s for rank 1", note) for note in job.report().notes))
    Path("go").touch()
    ok(job.wait())


@pytest.mark.slow
def test_polling_a_recv_on_gloo_never_ends(script):
    body = """
        dist.barrier()
        work = dist.irecv(torch.ones(1), 1) if rank == 0 else dist.isend(torch.ones(1), 0)  # here
        while rank == 0 and not work.is_completed(): time.sleep(0.01)
        work.wait()
    """
    check(script(body, hang_timeout=3).wait(), "hung", "stuck", [0], "only after wait()")


def test_stopped_rank(cells):
    job = cells(hang_timeout=1)
    os.kill(job.eval("os.getpid()")[1], signal.SIGSTOP)
    check(job.run("dist.barrier()"), "hung", "stuck", [1], "stopped by a signal")


def test_the_groups_own_timeout_blames_the_late_rank(script):
    body = """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        if rank == 1:
            time.sleep(600)  # here
        dist.barrier(group)  # here
    """
    check(script(body, 3).wait(), "failed", "timed-out", [1])
