"""Jobs that torchrun or mp.spawn started, with `distdebug record` observing."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from cluster import RECORD, agent
from harness import free_port
from helpers import GLOO, PRELUDE, check, eventually, ok

import distdebug

UNEVEN = """
model = DDP(nn.Linear(1, 1))
for x in DataLoader(torch.rand(4 + (rank == 2), 1)):
    model(x).sum().backward()  # here
dist.barrier()  # here
"""


@pytest.fixture
def torchrun():
    with ExitStack() as agents:
        yield lambda *args: agents.enter_context(agent(*args))


def follow(path, condition, **options):
    eventually(lambda: list(Path(path).rglob("distdebug.json")), timeout=90)
    job = distdebug.load(path, **options)
    eventually(lambda: condition(job.report()), timeout=90)
    return job


def finish(processes):
    return [(process.communicate()[0], process.returncode) for process in processes]


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_two_nodes_with_uneven_batches_while_they_hang_and_after(torchrun):
    Path("train.py").write_text(GLOO + UNEVEN)
    common = ("--nnodes=2", "--nproc-per-node=2", f"--master-port={free_port()}")
    agents = [torchrun(*common, f"--node-rank={n}", *RECORD, f"nodes/{n}", "train.py") for n in (0, 1)]
    eventually(lambda: len(list(Path("nodes").glob("*/*/rank*.jsonl"))) == 4, timeout=120)
    job = follow("nodes", lambda report: report.status == "hung")
    finding = check(job.report(), "hung", "uneven-batches", [2], "gave 5 batches")
    listening = [each for agent in agents for each in psutil.Process(agent.pid).net_connections()]
    assert {each.laddr.ip for each in listening if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    for process in agents:
        process.terminate()
        process.wait()
    for report in (job.report(), distdebug.load(["nodes/1", "nodes/0"]).report()):
        assert (report.status, report.findings[0].summary) == ("hung", finding.summary)
        assert "ended by SIGTERM" in str(report)
    alone = distdebug.load("nodes/0").report()
    assert alone.findings == [] and "no record of ranks 2-3" in str(alone)


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_elastic_restarts_are_kept_apart(torchrun):
    Path("train.py").write_text(PRELUDE + "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1' or time.sleep(5)")
    assert (
        torchrun(
            "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}", *RECORD, "out", "train.py"
        ).wait()
        == 0
    )
    first, _ = sorted(Path("out").iterdir(), key=lambda path: (path / "distdebug.json").stat().st_mtime)
    assert distdebug.load(first).report().findings[0].rule == "exception"
    report = distdebug.load("out").report()
    assert report.status == "ok" and first.name in report.notes[0]


def test_a_hang_is_explained_live_after_sigkill_and_with_another_clock(cluster):
    processes = cluster(UNEVEN, 3)
    job = follow("out", lambda report: report.status == "hung")
    check(job.report(), "hung", "uneven-batches", [2])
    for process in processes:
        process.kill()
    finish(processes)
    check(distdebug.load("out").report(), "hung", "uneven-batches", [2])
    check(distdebug.load(job.export("all.zip")).report(), "hung", "uneven-batches", [2])
    events = [json.loads(line) for line in (job.path / "rank2.jsonl").read_text().splitlines()]
    for event in events:
        event.update({key: event[key] - 3600 for key in ("t", "since") if event.get(key)})
    events[0]["node"] = "another"
    (job.path / "rank2.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    skewed = distdebug.load("out")
    check(skewed.report(), "hung", "uneven-batches", [2])
    assert "3600.0 s behind" in str(skewed.report())
    starts = [op.start for op in skewed.collectives()]
    assert max(starts) - min(starts) < 600


def test_a_crash_ends_the_rank_as_it_would_have(cluster):
    outputs = finish(
        cluster(
            "print('args', sys.argv[1:], __name__)\nassert rank == 0, 'no data'  # here\ndist.barrier()",
            command=(*RECORD, "out", "train.py", "--out"),
        )
    )
    assert [code for _, code in outputs] == [1, 1]
    assert "AssertionError: no data" in outputs[1][0] and "args ['--out'] __main__" in outputs[0][0]
    job = distdebug.load("out")
    check(job.report(), "failed", "exception", [1], "only because of this")
    assert job.logs(0).startswith("args ['--out'] __main__\n")


def test_a_mismatch_is_not_held_and_the_abort_is_not_blamed(cluster):
    processes = cluster("dist.all_reduce(torch.ones(4000 if rank == 1 else 8))  # here", 3)
    assert any(code for _, code in finish(processes))
    finding = distdebug.load("out").report().findings[0]
    assert (finding.rule, finding.ranks) == ("different-shape", [1])
    assert distdebug.load("out").report().status == "failed"


@pytest.mark.slow
def test_a_stalled_rank_writes_its_own_stack(cluster):
    processes = cluster("if rank:\n    time.sleep(600)  # here\ndist.barrier()")
    job = follow("out", lambda report: "for rank 1, which is at train.py:8" in str(report))
    assert job.report().status == "running"
    check(follow("out", lambda report: report.findings, hang_timeout=3.5).report(), "hung", "stuck", [1])
    for process in processes:
        process.terminate()
    assert [code for _, code in finish(processes)] == [-signal.SIGTERM] * 2
    check(job.report(), "hung", "stuck", [1], "blocked or sleeping")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("death", "rule"), [("os.kill(os.getpid(), 9)", "vanished"), ("os.kill(os.getpid(), 11)", "signal")]
)
def test_deaths(cluster, death, rule):
    finish(cluster(f"dist.barrier()\nif rank: {death}\ndist.barrier()"))
    check(distdebug.load("out").report(), "failed", rule, [1])


@pytest.mark.slow
def test_the_programs_own_faulthandler_still_prints(cluster):
    ((text, code),) = finish(cluster("os.kill(os.getpid(), 11)", 1, PYTHONFAULTHANDLER="1"))
    assert code == -signal.SIGSEGV and "Fatal Python error: Segmentation fault" in text


def test_a_recording_that_cannot_be_written_does_not_harm_the_job(cluster):
    Path("out").touch()
    body = (
        "import distdebug, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)); distdebug.record('full')\n"
    )
    for text, code in finish(
        cluster(
            body
            + "t = torch.ones(1); dist.all_reduce(t); print('sum', t.item(), 'x' * 400); dist.destroy_process_group()"
        )
    ):
        assert code == 0 and "goes on without a recording" in text and "sum 2.0" in text
    assert "torch" in str(distdebug.load("full").path.joinpath("rank0.jsonl").read_text())


@pytest.mark.slow
@pytest.mark.timeout(240)
def test_one_line_under_mp_spawn():
    Path("train.py").write_text(
        textwrap.dedent("""
        import distdebug, torch, torch.distributed as dist
        distdebug.record("out")
        def main(rank):
            dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
            list(torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="spawn"))
            {0: 0}[rank]  # here
            dist.barrier()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """)
    )
    subprocess.run([sys.executable, "train.py"], env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True)
    check(distdebug.load("out").report(), "failed", "exception", [1], "KeyError")
    assert len(list(Path("out").iterdir())) == 1


@pytest.mark.slow
def test_a_rank_that_finishes_early_is_blamed_and_not_the_one_that_fails(cluster):
    body = """
        model = DDP(nn.Linear(1, 1))
        for x in DataLoader(torch.rand(4 - rank, 1)):
            model(x).sum().backward()  # here
    """
    assert finish(cluster(body))[0][1] == 1
    finding = distdebug.load("out").report().findings[0]
    assert finding.rule == "uneven-batches" and "Rank 0 then failed" in str(finding)
    assert str(finding).startswith("Failed: ")


@pytest.mark.slow
def test_a_timeout_is_explained_although_the_launcher_ends_the_late_rank(cluster):
    body = """
        import datetime
        dist.barrier()
        if rank: open("asleep", "w"); time.sleep(600)  # here
        while not os.path.exists("asleep"): time.sleep(0.01)
        dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=1))
        dist.all_reduce(torch.ones(1))  # here
    """
    waiting, late = cluster(body)
    finish([waiting])
    late.terminate()
    finish([late])
    check(distdebug.load("out").report(), "hung", "timed-out", [1], "time.sleep(600)")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["dist.broadcast(torch.ones(1), src=9)", "raise KeyboardInterrupt"])
def test_output_and_exit_code_are_those_of_python(cluster, ending):
    prelude = "import os; os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '2'\n" + GLOO
    body = f"import atexit; atexit.register(print, 'bye'); print(torch.get_num_threads(), sys.path[0])\n{ending}"
    plain, recorded = (
        finish(cluster(body, 1, command=(*how, "train.py"), prelude=prelude)) for how in ((), (*RECORD, "out"))
    )
    assert plain == recorded
    assert distdebug.load("out").report().status == ("failed" if "dist" in ending else "interrupted")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("exit(3)", "failed", "sys.exit(3)"),
        ("raise SystemExit(3)", "ok", "exit code is not recorded"),
        ("sys.excepthook = print; 1 / 0", "failed", "ZeroDivisionError"),
        ("try: sys.exit(3)\nexcept SystemExit: pass", "ok", "Finished."),
    ],
)
def test_one_line_after_init_sees_how_the_program_ends(cluster, ending, status, words):
    finish(cluster(f"import distdebug; distdebug.record('out'); dist.barrier()\n{ending}", 1, command=["train.py"]))
    report = distdebug.load("out").report()
    assert report.status == status and words in str(report), report


@pytest.mark.slow
def test_a_sigterm_that_is_handled_has_not_ended_the_rank(cluster):
    body = """
        import signal; signal.signal(signal.SIGTERM, lambda *_: None)
        import distdebug; distdebug.record("out")
        os.kill(os.getpid(), signal.SIGTERM); open("survived", "w"); time.sleep(600)
    """
    cluster(body, 1, command=["train.py"])
    eventually(Path("survived").exists, timeout=90)
    follow("out", lambda report: report.status == "running" and "SIGTERM" not in str(report))


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["stop.append(1)", "sys.exit(0)", "sys.exit(143)"])
def test_a_program_that_stops_for_sigterm_has_not_finished(cluster, handler):
    body = f"""
        import signal; stop = []; signal.signal(signal.SIGTERM, lambda *_: {handler})
        while not stop: os.kill(os.getpid(), signal.SIGTERM)
    """
    assert finish(cluster(body, 1))[0][1] == (143 if "143" in handler else 0)
    report = distdebug.load("out").report()
    assert report.status == "interrupted" and "SIGTERM at train.py:9, which the program handled" in str(report), report


@pytest.mark.slow
def test_ctrl_c_under_mp_spawn_is_not_a_finish():
    Path("train.py").write_text(
        textwrap.dedent("""
        import distdebug, torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=1)
            distdebug.record("out")
            raise KeyboardInterrupt
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, start_method="fork")
    """)
    )
    subprocess.run([sys.executable, "train.py"], env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True)
    assert distdebug.load("out").report().status == "interrupted"


def test_record_does_nothing_under_the_launcher(script):
    ok(script("import distdebug; distdebug.record('out'); dist.barrier()").wait())
    assert not Path("out").exists()
