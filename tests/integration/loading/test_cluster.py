"""Jobs that torchrun or mp.spawn started: recorded, attached to, or known only from Flight Recorder's dumps."""

import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from cluster import RECORD, agent
from harness import free_port
from helpers import PRELUDE, check, eventually, ok

import distdebug
from distdebug.launcher import attaching
from distdebug.launcher.stacks import SpyError
from distdebug.recording import attempts
from distdebug.recording import events as ev
from distdebug.recording.folder import node_id
from distdebug.recording.writer import EventWriter

INIT = PRELUDE + "dist.init_process_group('gloo')\n"
UNEVEN = """
model = DDP(nn.Linear(1, 1))
for x in DataLoader(torch.rand(4 + (rank == 2), 1)):
    model(x).sum().backward()  # here
dist.barrier()  # here
"""


@pytest.fixture
def ranks():
    """Starts each rank as a cluster's launcher would, around a store that listens on loopback alone."""
    from torch.distributed import TCPStore

    started, stores = [], []

    def start(body, nproc=2, command=(*RECORD, "out", "train.py"), prelude=INIT, **env):
        Path("train.py").write_text(prelude + textwrap.dedent(body))
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        stores.append(
            TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        )
        env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(nproc), **env}
        env |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        own = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.extend(subprocess.Popen([sys.executable, *command], env=env | each, **options) for each in own)
        return started[-nproc:]

    yield start
    for process in started:
        with process:
            process.kill()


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
    Path("train.py").write_text(INIT + UNEVEN)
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


def test_a_hang_is_explained_live_after_sigkill_and_with_another_clock(ranks):
    processes = ranks(UNEVEN, 3)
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


def test_a_crash_ends_the_rank_as_it_would_have(ranks):
    outputs = finish(
        ranks(
            "print('args', sys.argv[1:], __name__)\nassert rank == 0, 'no data'  # here\ndist.barrier()",
            command=(*RECORD, "out", "train.py", "--out"),
        )
    )
    assert [code for _, code in outputs] == [1, 1]
    assert "AssertionError: no data" in outputs[1][0] and "args ['--out'] __main__" in outputs[0][0]
    job = distdebug.load("out")
    check(job.report(), "failed", "exception", [1], "only because of this")
    assert job.logs(0).startswith("args ['--out'] __main__\n")


def test_a_mismatch_is_not_held_and_the_abort_is_not_blamed(ranks):
    processes = ranks("dist.all_reduce(torch.ones(4000 if rank == 1 else 8))  # here", 3)
    assert any(code for _, code in finish(processes))
    finding = distdebug.load("out").report().findings[0]
    assert (finding.rule, finding.ranks) == ("different-shape", [1])


@pytest.mark.slow
def test_a_stalled_rank_writes_its_own_stack(ranks):
    processes = ranks("if rank:\n    time.sleep(600)  # here\ndist.barrier()")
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
def test_deaths(ranks, death, rule):
    finish(ranks(f"dist.barrier()\nif rank: {death}\ndist.barrier()"))
    check(distdebug.load("out").report(), "failed", rule, [1])


@pytest.mark.slow
def test_the_programs_own_faulthandler_still_prints(ranks):
    ((text, code),) = finish(ranks("os.kill(os.getpid(), 11)", 1, PYTHONFAULTHANDLER="1"))
    assert code == -signal.SIGSEGV and "Fatal Python error: Segmentation fault" in text


def test_a_recording_that_cannot_be_written_does_not_harm_the_job(ranks):
    Path("out").touch()
    body = (
        "import distdebug, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)); distdebug.record('full')\n"
    )
    for text, code in finish(
        ranks(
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
def test_a_rank_that_finishes_early_is_blamed_and_not_the_one_that_fails(ranks):
    body = """
        model = DDP(nn.Linear(1, 1))
        for x in DataLoader(torch.rand(4 - rank, 1)):
            model(x).sum().backward()  # here
    """
    assert finish(ranks(body))[0][1] == 1
    finding = distdebug.load("out").report().findings[0]
    assert finding.rule == "uneven-batches" and "Rank 0 then failed" in str(finding)


@pytest.mark.slow
def test_a_timeout_is_explained_although_the_launcher_ends_the_late_rank(ranks):
    body = """
        import datetime
        dist.barrier()
        if rank: open("asleep", "w"); time.sleep(600)  # here
        while not os.path.exists("asleep"): time.sleep(0.01)
        dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=1))
        dist.all_reduce(torch.ones(1))  # here
    """
    waiting, late = ranks(body)
    finish([waiting])
    late.terminate()
    finish([late])
    check(distdebug.load("out").report(), "hung", "timed-out", [1], "time.sleep(600)")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["dist.broadcast(torch.ones(1), src=9)", "raise KeyboardInterrupt"])
def test_output_and_exit_code_are_those_of_python(ranks, ending):
    prelude = "import os; os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '2'\n" + INIT
    body = f"import atexit; atexit.register(print, 'bye'); print(torch.get_num_threads(), sys.path[0])\n{ending}"
    plain, recorded = (
        finish(ranks(body, 1, command=(*how, "train.py"), prelude=prelude)) for how in ((), (*RECORD, "out"))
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
def test_one_line_after_init_sees_how_the_program_ends(ranks, ending, status, words):
    finish(ranks(f"import distdebug; distdebug.record('out'); dist.barrier()\n{ending}", 1, command=["train.py"]))
    report = distdebug.load("out").report()
    assert report.status == status and words in str(report), report


@pytest.mark.slow
def test_a_sigterm_that_is_handled_has_not_ended_the_rank(ranks):
    body = """
        import signal; signal.signal(signal.SIGTERM, lambda *_: None)
        import distdebug; distdebug.record("out")
        os.kill(os.getpid(), signal.SIGTERM); open("survived", "w"); time.sleep(600)
    """
    ranks(body, 1, command=["train.py"])
    eventually(Path("survived").exists, timeout=90)
    follow("out", lambda report: report.status == "running" and "SIGTERM" not in str(report))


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


def made_up(out, rank, *events, t=1.0):
    """The files of a rank of two that ran long ago."""
    folder = attempts.claim(Path(out), rank, 2, "train.py", "")
    with closing(EventWriter(folder.events(rank))) as writer:
        for event in (ev.Started(os.getpid(), "", node_id(), t=t), *events):
            writer.write(event)
    return folder


def test_a_rank_does_not_join_an_old_attempt_that_lacks_it():
    old = made_up("out", 0)
    new = [attempts.claim(Path("out"), rank, 2, "train.py", "").path for rank in (1, 0)]
    assert new[0] == new[1] != old.path


def test_runs_with_one_name_are_not_merged_in_a_folder_or_a_zip():
    for day, t, ending in (("mon", 1.0, ev.Failed(0, ev.Error("KeyError", "", ()))), ("tue", 2.0, ev.Finished(0))):
        for rank in (0, 1):
            made_up(f"runs/{day}/node{rank}", rank, ending, t=t)
    for path in ("runs", shutil.make_archive("all", "zip", "runs")):
        job = distdebug.load(path)
        assert job.report().status == "ok" and "no record" not in str(job.report()) and job.report().notes
    assert distdebug.load(next(Path("runs/tue").rglob("rank0.jsonl"))).nproc == 2
    assert "mon/node0/attempt-" in distdebug.load("runs").report().notes[0]
    (other,) = Path("runs/mon/node1").iterdir()
    (other / "distdebug.json").write_text((other / "distdebug.json").read_text().replace('-0"', '-7"'))
    assert distdebug.load([*Path("runs/mon/node0").iterdir(), other]).report().findings[0].ranks == [0, 1]


def test_a_rank_that_outlives_sigterm_is_not_blamed_for_its_sigkill():
    made_up("node0", 0, ev.Alive(0, 0, t=5.0)).fault(0).write_text("Current thread 0x1 (most recent call first):")
    made_up("node1", 1, ev.Alive(0, 0, t=35.0))
    report = distdebug.load(["node0", "node1"]).report()
    assert report.findings == [] and "rank 1 just stops" in str(report)


TREE = """
import os, subprocess, sys, time
name, *children = sys.argv[1].split(">")
for word in children[0].split(",") if children else ():
    env = dict(pair.split("=") for pair in word.split() if "=" in pair)
    flags = ["--multiprocessing-fork"] * ("spawned" in word)
    subprocess.Popen([sys.executable, "-S", "tree.py", ">".join([word, *children[1:]]), *flags], env=os.environ | env)
open(f"up{os.getpid()}", "w")
time.sleep(120)
"""


@pytest.mark.parametrize(
    ("tree", "processes", "depths"),
    [
        ("torchrun>RANK=2 LOCAL_RANK=0,RANK=3 LOCAL_RANK=1>spawned,spawned", 7, {2: 1, 3: 1}),
        ("shell>script>spawned,spawned>spawned,spawned", 8, {0: 2, 1: 2}),
        ("slurmstepd>SLURM_PROCID=1>RANK=2 LOCAL_RANK=0,RANK=3 LOCAL_RANK=1", 4, {2: 2, 3: 2}),
        ("slurmstepd>SLURM_PROCID=0,SLURM_PROCID=1>worker", 5, {0: 1, 1: 1}),
        ("lightning>LOCAL_RANK=1,LOCAL_RANK=2", 3, {0: 0, 1: 1, 2: 1}),
    ],
    ids=["torchrun", "mp.spawn", "srun torchrun", "srun", "lightning"],
)
def test_attach_tells_ranks_from_their_workers(tree, processes, depths):
    Path("tree.py").write_text(TREE)
    with subprocess.Popen([sys.executable, "-S", "tree.py", tree], start_new_session=True) as top:
        try:
            eventually(lambda: len(list(Path().glob("up*"))) == processes)
            found = attaching._ranks(psutil.Process(top.pid))
            lines = {rank: [each.pid for each in (it, *it.parents())] for rank, it in found.items()}
            assert {rank: line.index(top.pid) for rank, line in lines.items()} == depths
            assert all(attaching._ranks(process) == found for process in found.values())
        finally:
            os.killpg(top.pid, signal.SIGKILL)


def test_record_does_nothing_under_the_launcher(script):
    ok(script("import distdebug; distdebug.record('out'); dist.barrier()").wait())
    assert not Path("out").exists()


def test_attach_and_flight_recorder(ranks, monkeypatch):
    body = """
        import threading
        from torch._C import _distributed_c10d as c10d
        def dump():
            while not os.path.exists("now"): time.sleep(0.05)
            for folder, data in (("pickles", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json())):
                os.makedirs(folder, exist_ok=True)
                with open(f"{folder}/trace_{rank}", "wb") as file: file.write(data)
            open(f"dumped{rank}", "w")
        threading.Thread(target=dump).start()
        dist.all_reduce(torch.ones(3)); open(f"ready{rank}", "w")
        if rank == 1:
            dist.all_reduce(torch.ones(2, 2))  # here
        dist.barrier()
    """
    processes = ranks(body, 3, command=["train.py"], TORCH_FR_BUFFER_SIZE="100")
    eventually(lambda: len(list(Path().glob("ready*"))) == 3, timeout=90)
    job = eventually(lambda: (job := distdebug.attach(processes[2].pid)) and "in barrier" in str(job.report()) and job)
    check(job.report(), "running", "elsewhere", [1], "in all_reduce")
    assert "ranks 0, 2\n" in str(job.stacks())
    assert all(process.poll() is None for process in processes)

    def refuse(*args, **options):
        raise SpyError("Permission Denied")

    monkeypatch.setattr(attaching, "dump", refuse)
    with pytest.raises(distdebug.UsageError, match="ptrace_scope"):
        distdebug.attach(processes[0].pid)

    Path("now").touch()
    eventually(lambda: len(list(Path().glob("dumped*"))) == 3)
    Path("train.py").unlink()  # dumps come from another machine
    check(distdebug.load("pickles").report(), "hung", "different-op", [1], "all_reduce #2 float32[2,2]", "train.py:19")
    assert distdebug.load("json/trace_0").report().findings[0].ranks == [1]

    dump = pickle.loads(Path("pickles/trace_1").read_bytes())
    done = dump["entries"][0]
    Path("counts").mkdir()
    entries = [{**done, "collective_seq_id": n} for n in (1, 2, 3)]
    for rank in range(3):
        Path(f"counts/trace_{rank}").write_bytes(pickle.dumps({**dump, "entries": entries}))
    assert str(distdebug.load("counts").report()).startswith("These dumps prove no hang")
    Path("counts/trace_1").write_bytes(pickle.dumps({**dump, "entries": [done]}))  # as after two buckets timed out
    (finding,) = distdebug.load("counts").report().findings
    assert (finding.rule, finding.severity, finding.ranks) == ("behind", "warning", [1])
    Path("pickles/trace_1").write_bytes(pickle.dumps({**dump, "entries": dump["entries"][:1]}))
    (finding,) = distdebug.load("pickles").report().findings
    assert (finding.rule, finding.ranks) == ("behind", [1])
    Path("pickles/trace_1").write_bytes(b"cos\nsystem\n(S'touch ran'\ntR.")
    report = distdebug.load("pickles").report()
    assert "trace_1 cannot be read: it asks for os.system" in report.notes[0] and "no record of rank 1" in str(report)
    assert report.findings == [] and not Path("ran").exists()


@pytest.mark.parametrize(
    "data",
    [b"", b"junk", b'{"version": 1}', b"{" + b'"a":{' * 100_000, b"})" + b"\x85" * 2_000_000 + b"Ns."],
    ids=range(5),
)
def test_what_is_not_a_dump_is_refused_by_name(data):
    Path("trace_0").write_bytes(data)
    with pytest.raises(distdebug.UsageError, match=r"trace_0 .* cannot be read"):
        distdebug.load("trace_0")


def test_attach_to_something_else():
    with subprocess.Popen(["sleep", "60"]) as process:
        with pytest.raises(distdebug.UsageError, match="neither a rank nor a launcher"):
            distdebug.attach(process.pid)
        process.kill()
    with pytest.raises(distdebug.UsageError, match="no process"):
        distdebug.attach(process.pid)
