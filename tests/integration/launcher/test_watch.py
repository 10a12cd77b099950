"""Commands that start their own ranks."""

import json
import os
import pickle
import shlex
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import GLOO, PRELUDE, SUM, check, eventually, is_gone, ok, printed
from watched import FORK, environment, torchrun, watch, watch_program, write

import distdebug
from distdebug.export import runs
from distdebug.rank.claims import Claim
from distdebug.recording.folder import Folder
from distdebug.widgets.dashboard import Dashboard

slow = pytest.mark.slow
SKIPS = """
init(rank)
print("hello from", rank)
if rank == 0:
    dist.barrier()  # here
"""
CRASHES = """
init(rank)
print("hello from", rank)
{0: 0}[rank]  # here
dist.barrier()
"""
BY_HAND = """
children = [mp.get_context("fork").Process(target=main, args=(rank,)) for rank in range(2)]
[child.start() for child in children]
[child.join() for child in children]
"""
SUBPROCESSES = """
if sys.argv[1:]:
    main(int(sys.argv[1]))
else:
    [child.wait() for child in [subprocess.Popen([sys.executable, __file__, rank]) for rank in "01"]]
"""


def test_a_crash_keeps_every_rank_for_inspection_until_the_job_is_closed():
    start = f"print('the parent'); subprocess.Popen('setsid sleep 600 & echo $! > stray', shell=True)\n{FORK}"
    job = watch_program(CRASHES, start)
    check(job.wait(), "failed", "exception", [1], "KeyError", "only waiting")
    assert job.nproc == 2 and dict(job.eval("rank * 10")) == {0: 0, 1: 10}
    assert printed(job, 0) == "hello from 0\n" and "KeyError" in job.logs(1) and job.logs("command") == "the parent\n"
    assert "[command] the parent" in str(job.logs())
    assert "dist.barrier()" in str(job.stacks())
    check(distdebug.load(job.export("job.zip")).report(), "failed", "exception", [1])
    assert distdebug.load("job.zip").logs("command") == "the parent\n"
    pids = [*job.eval("os.getpid()").values(), job.eval("os.getppid()")[0], int(Path("stray").read_text())]
    processes = list(map(psutil.Process, pids))
    assert not any(map(is_gone, processes))

    assert job.interrupt().status == "interrupted"
    assert ok(job.run(SUM)) == {0: 200, 1: 200}
    job.close()
    assert all(map(is_gone, processes))


def test_a_correct_command_runs_to_its_end_through_several_sets_of_ranks():
    main = """
        init(rank, WORLD)
        list(torch.utils.data.DataLoader([1], num_workers=1))
        total = torch.ones(1); dist.all_reduce(total); print(total.item())
        dist.destroy_process_group()
    """
    start = "for WORLD in (3, 2): mp.start_processes(main, nprocs=WORLD, start_method='fork')\nprint('done')"
    job = watch_program(main, start)
    report = job.wait()
    assert ok(report) == {0: None, 1: None} and report.notes == []
    assert printed(job, 1) == "3.0\n2.0\n" and job.logs("command") == "done\n"
    assert distdebug.load(job.path).report().status == "ok"


def test_ranks_at_different_ports_are_explained_in_a_terminal():
    write("""
        os.environ["MASTER_PORT"] = os.environ[f"PORT{rank}"]
        dist.init_process_group("gloo", rank=rank, world_size=2)
    """)
    env = {name: str(value) for name, value in environment().items()}
    env |= {f"PORT{rank}": str(environment()["MASTER_PORT"]) for rank in range(2)}
    command = [sys.executable, "-m", "distdebug", "watch", "--json", "report.json", sys.executable, "train.py"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    finding = json.loads(Path("report.json").read_text())["findings"][0]
    assert (done.returncode, finding["rule"], finding["ranks"]) == (1, "rendezvous-mismatch", [0, 1]), done
    assert all(f"MASTER_PORT={env[name]}, world size 2" in done.stdout for name in ("PORT0", "PORT1"))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("no-such-program --help", "was not found"),
        ("SEED=1 python train.py", "env NAME=VALUE"),
        ("train.py", "python train.py"),
        ("python 'train.py", "closing quotation"),
        ([], "list of words"),
        (None, "list of words"),
    ],
)
def test_a_command_that_cannot_run_is_refused(command, words):
    Path("train.py").touch()
    with pytest.raises(distdebug.UsageError, match=words):
        distdebug.watch(command)
    assert not Path("distdebug-runs").exists()


def test_a_command_with_no_rank_is_never_ok_and_its_helpers_stay_light():
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("MINE = True")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, {'torch', 'psutil', 'msgspec'} & set(sys.modules))"
    job = watch([sys.executable, "-c", code], env={"PYTHONPATH": os.path.abspath("own")})
    check(job.wait(), "failed", "no-rank", [], "nothing was checked")
    assert job.logs("command") == "True set()\n"
    dashboard = Dashboard(job._session, {}, None)
    dashboard._update(["summary", *dashboard.shown])
    assert dashboard.problem == [] and dashboard.logs["rows"] == [["command", [-1], "True set()"]]
    assert "nothing was checked" in job.export("page.html").path.read_text()
    with pytest.raises(distdebug.UsageError, match="no rank"):
        job.eval("1")
    check(watch("sh -c 'echo no data; exit 3'").wait(), "failed", "command-failed", [], "code 3", "no data")


def test_a_python_without_distdebug_is_named():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    job = distdebug.watch(["bare/bin/python", "-c", "print('ran')"], env={"PYTHONPATH": ""})
    check(job.wait(), "failed", "no-rank", [], "bare/bin/python cannot import distdebug")
    assert job.logs("command") == "ran\n"


def test_only_processes_under_the_command_can_join():
    job = watch(["sh", "-c", "echo $DISTDEBUG_WATCH; sleep 600"])
    home = Path(eventually(lambda: job.logs("command")).strip())
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(str(home / "socket"))
        claim = pickle.dumps(Claim(0, 2))
        with pytest.raises((ConnectionError, EOFError)):
            stranger.sendall(len(claim).to_bytes(4, "big") + claim)
            pickle.loads(stranger.recv(4096)[4:])
    assert "no ranks" in repr(job) and job.logs(1) == ""
    assert job.interrupt().status == "interrupted" and not home.exists()


def test_the_command_dies_with_a_killed_kernel():
    code = "import distdebug; distdebug.watch(['sh', '-c', 'setsid sleep 600 & echo $! > stray; wait']).wait()"
    with subprocess.Popen([sys.executable, "-c", code]) as kernel:
        stray = psutil.Process(int(eventually(lambda: Path("stray").exists() and Path("stray").read_text())))
        kernel.send_signal(signal.SIGKILL)
    eventually(lambda: is_gone(stray))


@slow
@pytest.mark.parametrize(
    "start",
    [
        "mp.spawn(main, nprocs=2)",
        "mp.start_processes(main, nprocs=2, start_method='forkserver')",
        BY_HAND,
        SUBPROCESSES,
    ],
    ids=["spawn", "forkserver", "process", "subprocess"],
)
def test_each_way_to_start_ranks(start):
    job = watch_program(SKIPS, start)
    check(job.wait(), "hung", "conditional-collective", [0, 1])
    assert printed(job, 1) == "hello from 1\n" and job.eval("rank", 0)[0] == 0


@slow
def test_a_shell_script_over_tcp_keeps_its_own_redirection():
    main = "dist.init_process_group('gloo', f'tcp://127.0.0.1:{sys.argv[2]}', rank=rank, world_size=2)\nprint('hi')"
    write(main + "\ndist.barrier()", "main(int(sys.argv[1]))")
    Path("go.sh").write_text("python train.py 0 $MASTER_PORT > zero.txt &\npython train.py 1 $MASTER_PORT\nwait")
    job = watch("sh go.sh")
    ok(job.wait())
    assert printed(job, 0) == printed(job, 1) == "hi\n" and Path("zero.txt").read_text().endswith("hi\n")


@slow
def test_a_parent_that_is_a_rank_and_joins_the_others():
    start = """
        children = mp.start_processes(lambda index: main(index + 1), nprocs=2, join=False, start_method="fork")
        main(0)
        while not children.join(): pass
    """
    job = watch_program("init(rank, 3); dist.barrier(); print('I am', rank)", start)
    assert len(ok(job.wait())) == 3
    assert [printed(job, rank) for rank in range(3)] == [f"I am {rank}\n" for rank in range(3)]


@slow
def test_a_parent_that_fails_after_its_ranks():
    job = watch_program("init(rank); dist.barrier()", f"{FORK}\nopen('missing.pt')  # here")
    check(job.wait(), "failed", "command-failed", [], "after its ranks had finished", "FileNotFoundError")


@slow
@pytest.mark.parametrize(
    ("main", "status", "rule", "ranks", "words"),
    [
        ("init(rank, 3)", "hung", "rendezvous-incomplete", [0, 1], "told of 3 ranks"),
        ("init(rank, 2 + rank)", "hung", "rendezvous-mismatch", [0, 1], "different world sizes"),
        ("init(0)", "hung", "rendezvous", [1], "another rank's number"),
        (
            "rank or dist.init_process_group('gloo', rank=0, world_size=2)",
            "hung",
            "rendezvous-incomplete",
            [1],
            "finished",
        ),
        ("assert rank == 0, 'no data'  # here\ninit(rank)", "failed", "exception", [1], "no data"),
        ("init(rank); rank and os.kill(os.getpid(), 9); dist.barrier()", "failed", "signal", [1], "SIGKILL"),
    ],
)
def test_faults_that_would_make_the_parent_kill_or_wait(main, status, rule, ranks, words):
    job = watch_program(main)
    check(job.wait(), status, rule, ranks, words)
    assert job.eval("os.getppid()", 0)[0] and "Terminating" not in job.logs("command")


@slow
def test_a_rank_outside_the_world_is_told_so_whether_it_waits_for_the_store_or_reaches_gloo():
    (finding,) = watch_program("dist.init_process_group('gloo', rank=rank, world_size=1)").wait().findings
    assert list(finding.ranks) == [1] and "number them from 0" in finding.hint


@slow
def test_a_rank_that_never_joins_needs_the_timeout():
    job = watch_program("init(rank)", "main(0)", hang_timeout=1)
    check(job.wait(), "hung", "rendezvous-incomplete", [1], "never joined the job", "file://")


@slow
def test_a_rank_that_a_shell_saw_killed():
    write("init(rank); rank and os.kill(os.getpid(), 9); dist.barrier()", "main(int(sys.argv[1]))")
    report = watch(["sh", "-c", "python train.py 0 & python train.py 1; wait"]).wait()
    assert (report.status, report.findings[0].ranks) == ("failed", [1]) and "SIGKILL" in str(report), report


@slow
def test_an_export_lists_no_run_from_before_the_ranks_were_counted():
    write(SKIPS, "main(int(os.environ['RANK']))")
    job = watch(["sh", "-c", shlex.join(torchrun("train.py"))])
    assert job.wait().status == "hung"
    assert [run.verdict.status for run in runs.all_in(Folder(job.path))] == ["hung"]


@slow
def test_torchrun_is_followed_into_its_next_attempt_and_held_in_its_last():
    Path("train.py").write_text(
        PRELUDE + "attempt = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
        "dist.init_process_group('gloo', f'file://{os.getcwd()}/store{attempt}', rank=rank, world_size=2)\n"
        "assert rank == 0, f'attempt {attempt}'  # here\ndist.barrier()"
    )
    job = watch(torchrun("--max-restarts=1", "train.py"))
    report = job.wait()
    check(report, "failed", "exception", [1], "attempt 1")
    assert "In attempt 1" in report.notes[0] and "attempt 0" in report.notes[0]
    assert dict(job.eval("attempt")) == {0: "1", 1: "1"}
    assert job.eval("__file__", 1)[1].endswith("train.py")


@slow
def test_an_exit_code_that_only_torchrun_is_told():
    Path("train.py").write_text(GLOO + "if rank: raise SystemExit(3)  # here\ndist.barrier()")
    check(watch(torchrun("train.py")).wait(), "failed", "exit", [1], "SystemExit(3)")


@slow
def test_simulated_gpus_stepping_and_a_repro(workspace):
    main = """
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", "file://" + os.path.abspath(f"store{os.getppid()}"), rank=rank, world_size=2)
        model = torch.distributed.fsdp.fully_shard(torch.nn.Linear(2, 2).cuda())
        model(torch.ones(2).cuda()).sum().backward()
        torch.ones(1).cuda() + torch.ones(1, device="cuda:0")  # here
        dist.barrier()
    """
    job = watch_program(main, "mp.spawn(main, nprocs=torch.cuda.device_count())", simulate_gpus=2, pause_on="fsdp")
    assert job.wait().status == "paused" and job.step().status == "paused" and job.fsdp().transitions
    report = job.resume()
    assert (report.status, report.findings[0].family, report.findings[0].ranks) == ("failed", "device", [1]), report
    notebook = job.export("repro.ipynb").path.read_text()
    assert "distdebug.watch(['python" in notebook and "%%writefile repro-code/train.py" in notebook


@pytest.mark.parametrize(
    "start",
    [FORK, *(pytest.param(start, marks=slow) for start in ("mp.spawn(main, nprocs=2)", SUBPROCESSES))],
    ids=["fork", "spawn", "subprocess"],
)
def test_launch_stops_a_script_that_starts_its_own_ranks(start):
    write("init(rank); open('trained', 'w')", start)
    report = distdebug.launch("train.py", 1, env={"PYTHONPATH": environment()["PYTHONPATH"]}).wait()
    check(report, "failed", "own-ranks", [0], "distdebug watch python train.py", "train.py:4")
    assert not Path("trained").exists()


def test_an_interrupt_that_is_repeated_while_a_rank_ends_does_not_kill_it():
    main = """
        import io, signal
        class Signalling(io.BytesIO):
            def flush(self):
                if os.path.exists("interrupted"):
                    signal.raise_signal(signal.SIGINT)
        global file
        file = io.TextIOWrapper(Signalling())
        init(rank)
        try:
            print("in", flush=True)
            time.sleep(600)
        finally:
            open("interrupted", "w").close()
    """
    job = watch_program(main)
    eventually(lambda: all("in\n" in job.logs(rank) for rank in range(2)))
    assert job.interrupt().status == "interrupted"
    assert ok(job.run(SUM)) == {0: 200, 1: 200}
