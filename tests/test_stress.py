"""Faults at random moments, and inputs and machines at their worst."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import scale
import stress
from helpers import PRELUDE, SUM, check, eventually, is_gone, ok, printed
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import distdebug
from distdebug import flight_recorder
from distdebug.launcher import trimming
from distdebug.recording.folder import Folder

SAMPLE = Path(__file__).parent / "samples" / "format-1"
FUZZING = settings(
    max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 3)
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize("fault", dict.fromkeys(stress.FAULTS), ids=lambda fault: fault.__name__)
def test_each_fault(fault):
    assert stress.stress(1, fault) == fault.__name__


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_faults_at_random():
    assert len({stress.stress(seed) for seed in range(40)}) > 4


def test_eight_jobs_at_once_with_both_cores_busy_raise_no_false_alarm():
    Path("train.py").write_text(stress.SCRIPT.replace("200_000", "40") + "dist.barrier()")
    with ExitStack() as stack:
        for _ in range(2):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        jobs = [distdebug.launch("train.py", args=[number]) for number in range(8)]
        for job in jobs:
            ok(job.wait())
            assert job.logs(1).endswith("line 19\n")


def test_a_100_mb_line_and_invalid_utf8(script):
    job = script("os.write(1, b'\\xff\\xfe first\\n'); rank or print('x' * 100_000_000); print('last')")
    ok(job.wait())
    shown = str(job.logs())
    assert "first" in shown and "last" in shown and len(shown) < 10_000
    assert len(job.logs(0)) > 100_000_000 and printed(job, 1) == "\ufffd\ufffd first\nlast\n"


def test_values_that_are_huge_or_misbehave(cells):
    job = cells()
    assert len(ok(job.run("torch.zeros(30_000_000)"))[1]) == 30_000_000
    assert "generator" in ok(job.run("(n for n in ())"))[0]
    job.run("class Raises:\n    def __repr__(self): raise KeyError\n    def __reduce__(self): raise KeyError")
    assert "repr raised KeyError" in ok(job.run("Raises()"))[0]
    job.run("class Blocks:\n    def __repr__(self): time.sleep(600)\n    def __reduce__(self): raise KeyError")
    assert "no result within" in job.eval("Blocks()", timeout=0.2)[0].reason
    assert "repr did not return" in ok(job.run("Blocks()"))[0]
    assert ok(job.run(SUM))[0] == 200


def test_input_fails_instead_of_waiting(script):
    check(script("rank or input()  # here\ndist.barrier()").wait(), "failed", "exception", [0], "no keyboard")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: ("# -*- coding: latin-1 -*-\n" + text).encode("latin-1"),
    ],
    ids=["CRLF", "BOM", "coding line"],
)
def test_scripts_as_people_save_them(encode):
    path = Path("mes expériences/train é.py")
    path.parent.mkdir()
    path.write_bytes(encode(PRELUDE + "dist.init_process_group('gloo')\nif rank == len('é'):\n    dist.barrier()\n"))
    job = distdebug.launch(path, 3, out="résultats 1")
    (finding,) = job.wait().findings
    assert (finding.rule, finding.ranks, finding.locations[0].file) == ("conditional-collective", [1], str(path))
    assert "`if rank == len('é'):`" in str(finding)
    assert distdebug.load(job.export("à voir.ipynb")).report().findings == [finding]


@pytest.mark.slow
def test_a_probe_that_does_not_fit_says_so_and_the_rest_go_on():
    Path("sitecustomize.py").write_text(
        "import torch.nn.modules.module as module\ndel module.register_module_module_registration_hook\n"
    )
    job = distdebug.start(2, env={"PYTHONPATH": Path.cwd()})
    assert "The silent probe does not fit this torch" in str(job.wait())
    assert job.run(PRELUDE + "if rank: dist.barrier()").status == "hung"


def test_a_long_run_is_trimmed_and_its_hang_still_explained(script, monkeypatch):
    monkeypatch.setattr(trimming, "MOST_RECORDS", 600)
    body = """
        model = DDP(nn.Linear(1, 1))
        for x in DataLoader(torch.rand(500 + (rank == 2), 1)):
            model(x).sum().backward()  # here
        dist.barrier()
    """
    job = script(body, 3)
    check(job.wait(), "hung", "uneven-batches", [2], "one batch more")
    assert "counts cover only its latest part" in str(job.report())
    assert len(job.collectives()) < 900
    live, whole = (each.timeline()._window for each in (job, distdebug.load(job.path)))
    for ours, theirs in zip(live.shares, whole.shares, strict=True):
        forwards = sum(slot[1] for slot in ours) * live.slot, sum(slot[1] for slot in theirs) * whole.slot
        assert forwards[0] == pytest.approx(forwards[1], rel=0.01)
    check(distdebug.load(job.path).report(), "hung", "uneven-batches", [2], "501 batches")


def test_a_thousand_ranks_get_a_short_finding(workspace):
    scale.write(workspace, 1024, collectives=20)
    (finding,) = distdebug.load(workspace).report().findings
    assert "ranks 0-510, 512-1023" in finding.summary and len(str(finding).splitlines()) < 12


def read_everything(path):
    with suppress(distdebug.UsageError):
        job = distdebug.load(path)
        assert all((repr(job), str(job.collectives()), str(job.stacks()), str(job.timeline()), str(job.fsdp())))


@FUZZING
@given(st.sampled_from(["launcher.jsonl", "rank0.jsonl", "rank2.jsonl", "distdebug.json"]), st.randoms(), JSON)
def test_a_recording_with_any_value_in_any_field_is_read_or_refused(name, random, value):
    shutil.copytree(SAMPLE, "sample", dirs_exist_ok=True)
    records = [json.loads(line) for line in (SAMPLE / name).read_text().splitlines()]
    for record in random.sample(records, min(len(records), 8)):
        record[random.choice(sorted(record))] = value
    Path("sample", name).write_text("".join(json.dumps(record) + "\n" for record in records))
    read_everything("sample")


@FUZZING
@given(st.randoms(), JSON)
def test_a_dump_with_any_value_in_any_field_is_read_or_refused(random, value):
    folder = Folder(Path("converted"))
    shutil.rmtree(folder.path, ignore_errors=True)
    folder.path.mkdir()
    for rank, name in enumerate(["nccl:all_reduce", "nccl:send 1->0"]):
        entry = {
            "process_group": ["0", "default_pg"],
            "collective_seq_id": 1,
            "profiling_name": name,
            "is_p2p": rank > 0,
        }
        entry |= {"time_created_ns": 10**18, "input_sizes": [[2]], "input_dtypes": ["Float"], "state": "scheduled"}
        damaged = entry | {random.choice(sorted(entry)): value}
        Path(f"trace_{rank}").write_text(json.dumps({"version": "2.10", "entries": random.sample([entry, damaged], 2)}))
    problems = list(flight_recorder.convert([Path("trace_0"), Path("trace_1")], folder))
    assert folder.manifest.exists() or len(problems) == 2
    read_everything(folder.path)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, /dev/stderr is not opened anew")
def test_a_log_that_the_rank_truncates_is_reported(script):
    job = script("for _ in range(2000): print('erased')\nos.system('echo kept > /dev/stderr')\nprint(end='!')", 1)
    assert "rank 0's log was erased" in str(job.wait()) and len(job.report().notes) == 1
    assert job.logs(0) == "kept\n!" and "kept" in str(job.logs())


def test_a_report_shows_a_result_whose_repr_raises():
    class Broken:
        def __repr__(self):
            raise AttributeError

    report = distdebug.launch(Broken, 1).wait()
    assert "Rank 0 returned <Broken whose repr raised AttributeError>" in str(report)


def test_a_lost_file_of_a_launched_rank_is_reported(script):
    with script("assert rank != 1; dist.barrier()", 3, out="run") as job:
        job.wait()
    Path("run/rank1.jsonl").unlink()
    assert "There is no record of rank 1" in str(distdebug.load("run").report())


def test_ranks_outlive_their_fork_server(cells):
    job = cells(env={"TORCH_A_SERVER_OF_ITS_OWN": "1"})
    server = psutil.Process(job.eval("os.getppid()")[0])
    assert server.pid != os.getpid()
    ranks = [psutil.Process(pid) for pid in job.eval("os.getpid()").values()]
    server.kill()
    eventually(lambda: is_gone(server))
    assert ok(job.run(SUM)) == {0: 200, 1: 200}
    job.close()
    eventually(lambda: all(map(is_gone, ranks)))


def test_a_rank_stopped_inside_a_collective_is_the_one_waited_for(cells):
    job = cells(3)
    victim = psutil.Process(job.eval("os.getpid()")[2])
    job.run("while not (rank or os.path.exists('go')): time.sleep(0.01)\ndist.barrier()", timeout=0)
    eventually(lambda: "ranks 1-2 have waited" in str(job.report()))
    victim.suspend()
    Path("go").touch()
    eventually(lambda: re.search(r"ranks 0-1 have waited .* for rank 2, .* stopped by a signal", str(job.report())))
    check(job.interrupt(), "hung", "cannot-interrupt", [2], "SIGCONT")
    victim.resume()
    assert ok(job.run(SUM)) == {0: 300, 1: 300, 2: 300}
