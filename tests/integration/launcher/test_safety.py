"""Nothing outlives its job, and nothing listens beyond loopback."""

import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from helpers import ROOT, SUM, SUPPORT, eventually, is_gone, ok

import distdebug

START_CHILDREN = """
import subprocess
loader = iter(DataLoader(range(9), num_workers=1))
child = subprocess.Popen(["sleep", "600"])
"""


def family_of(job):
    ranks = [psutil.Process(pid) for pid in job.eval("os.getpid()").values()]
    return [
        *ranks,
        *(child for rank in ranks for child in rank.children(recursive=True)),
        job._session.workers._store.ps,
    ]


def test_close_ends_ranks_their_children_and_the_store(cells):
    job = cells()
    ok(job.run(START_CHILDREN + "daemon = subprocess.Popen(['sleep', '600'], start_new_session=True)"))
    family = family_of(job)
    assert len(family) == 9
    assert job.run("if rank: dist.barrier()").status == "hung"
    job.close()
    eventually(lambda: all(map(is_gone, family)), timeout=3)
    assert job.report().status == "hung"


def test_children_that_left_the_process_group_end_after_a_good_run_too(cells):
    job = cells()
    ok(job.run("import subprocess; daemon = subprocess.Popen(['sleep', '600'], start_new_session=True)"))
    family = family_of(job)
    job.close()
    eventually(lambda: all(map(is_gone, family)), timeout=3)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_everything_ends_with_the_launcher_even_while_a_rank_holds_the_gil(how):
    program = f"""
        import os, time, distdebug, helpers
        job = distdebug.start(2)
        job.run(helpers.PRELUDE + {START_CHILDREN!r})
        job.run("import ctypes; print('in', end=''); ctypes.PyDLL(None).sleep(600)", timeout=0)
        helpers.eventually(lambda: helpers.printed(job, 0) and helpers.printed(job, 1))
        if (fork := os.fork()) == 0:
            time.sleep(600)
        print(fork, flush=True)
        time.sleep(600)
    """
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(SUPPORT), str(ROOT)])}
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)], stdout=subprocess.PIPE, env=env
    ) as launcher:
        fork = psutil.Process(int(launcher.stdout.readline()))
        family = psutil.Process(launcher.pid).children(recursive=True)
        # multiprocessing's resource tracker stays for as long as the fork does.
        ours = [p for p in family if p != fork and "resource_tracker import" not in " ".join(p.cmdline())]
        assert len(ours) >= 8
        launcher.send_signal(how)
        try:
            eventually(lambda: all(map(is_gone, ours)), timeout=3)
        finally:
            fork.kill()


def test_only_loopback_is_listened_on(cells):
    job = cells()
    ok(job.run(f"dist.init_process_group('gloo', 'tcp://0.0.0.0:29555', rank=rank, world_size=2); {SUM}"))
    sockets = [each for process in family_of(job) for each in process.net_connections("inet")]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_jobs_leave_no_descriptors_or_threads_behind():
    def usage():
        return psutil.Process().num_fds(), psutil.Process().num_threads()

    ok(distdebug.launch(int).wait())
    before = usage()
    jobs = [distdebug.launch(signal.pause), distdebug.launch(int), distdebug.launch(int)]
    jobs[0].close()  # while it is still starting
    for job in jobs[1:]:
        ok(job.wait())
    eventually(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
    assert jobs[0].report().status == "interrupted"
