import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import PRELUDE, eventually

import distdebug
from distdebug.cli import main
from distdebug.cli.lab import copy_notebooks
from distdebug.launcher.machine import torch_can_simulate


def invoke(*args):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return CliRunner().invoke(main, args, catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, handler)


def write(body, name="train.py"):
    Path(name).write_text(f"{PRELUDE}dist.init_process_group('gloo')\n{body}\n")


def test_run_streams_logs_explains_and_writes_json_that_report_repeats():
    write("print('args', sys.argv[1:], end='')\nif rank == 2: dist.barrier()")
    result = invoke("run", "--nproc-per-node=3", "--json", "a.json", "--out", "run", "train.py", "-n", "--json")
    assert result.exit_code == 1
    assert "[2] args ['-n', '--json']\n" in result.output
    assert "Hang: rank 2" in result.output
    report = json.loads(Path("a.json").read_text())
    (finding,) = report["findings"]
    assert (report["format"], report["status"], finding["family"], finding["ranks"]) == (1, "hung", "desync", [2])
    assert finding["locations"][0] == {"ranks": [2], "file": "train.py", "line": 8}
    assert finding.keys() == {"family", "rule", "severity", "ranks", "summary", "evidence", "hint", "locations"}
    assert invoke("report", "run", "--json", "b.json").exit_code == 1
    assert Path("a.json").read_text() == Path("b.json").read_text()


def test_run_a_module():
    Path("package").mkdir()
    Path("package/value.py").write_text("VALUE = 7")
    write("from .value import VALUE; print(VALUE, __name__, sys.argv[1])", "package/train.py")
    result = invoke("run", "-m", "package.train", "fast")
    assert result.exit_code == 0
    assert "[1] 7 __main__ fast" in result.output


def test_strict_counts_warnings():
    write("if rank: dist.barrier(async_op=True)")
    assert invoke("run", "--out", "run", "train.py").exit_code == 0
    assert invoke("report", "--strict", "run").exit_code == 1


def test_hang_timeout_ends_a_stuck_job():
    write("time.sleep(600 * rank)\ndist.barrier()")
    result = invoke("run", "--hang-timeout", "0.5", "train.py")
    assert (result.exit_code, "Stuck" in result.output) == (1, True)


@pytest.mark.parametrize(
    "args",
    [
        "run absent.py",
        "run -m absent",
        "run -n 0 train.py",
        "run -n two train.py",
        "run --colour train.py",
        "run --json absent/r.json train.py",
        "run --hang-timeout nan train.py",
        "report train.py",
    ],
)
def test_wrong_usage_exits_with_2_before_anything_starts(args):
    write("")
    result = invoke(*args.split())
    assert result.exit_code == 2
    assert result.output.splitlines()[-1].startswith("Error: ")
    assert os.listdir() == ["train.py"]


def test_any_number_of_ctrl_cs_end_the_job_and_leave_a_report_and_a_recording():
    write("print('in'); time.sleep(600)")
    with subprocess.Popen(["distdebug", "run", "--out", "run", "train.py"], stdout=subprocess.PIPE) as command:
        assert any(line.endswith(b"] in\n") for line in command.stdout)
        eventually(lambda: command.send_signal(signal.SIGINT) or command.poll() is not None)
        output = command.communicate()[0].decode()
    assert command.returncode == 130
    assert re.search(r"rank.* at +train.py:\d+ +print\('in'\); time.sleep\(600\)", output), output
    assert distdebug.load("run").report().status == "interrupted"


def test_clean_deletes_only_closed_recordings_with_nothing_else_in_them(cells):
    closed, annotated, still_open = cells(), cells(), cells()
    closed.close()
    annotated.close()
    (annotated.path / "notes.txt").touch()
    Path("distdebug-runs/other").mkdir()
    assert "Would delete 1 recording" in invoke("clean", "--dry-run").output
    assert "Deleted 0" in invoke("clean", "--keep", "3").output
    assert "Deleted 1" in invoke("clean").output
    assert set(os.listdir("distdebug-runs")) == {annotated.path.name, still_open.path.name, "other"}


def test_doctor_tries_a_launch_a_hang_py_spy_and_what_the_lessons_need():
    result = invoke("doctor")
    assert result.exit_code == 0, result.output
    marks = {line.split()[1]: line.split()[0] for line in result.output.splitlines()}
    assert "stacks" in marks and marks["launch"] == marks["hangs"] == "ok"
    assert (marks["simulated"], marks.get("fairscale")) == (("ok", "ok") if torch_can_simulate() else ("note", None))


def test_lab_never_copies_over_edits():
    first = copy_notebooks(Path("mine"))[0]
    first.write_text("edited")
    assert copy_notebooks(Path("mine"))[0].read_text() == "edited"


def test_run_ends_when_its_reader_does():
    write("while True: print('more'); time.sleep(0.01)")
    with subprocess.Popen(["distdebug", "run", "train.py"], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            process.stdout.close()
            assert process.wait(60) == 1
        finally:
            process.kill()


def test_lab_listens_on_loopback_only():
    result = invoke("lab", "--ip=0.0.0.0")
    assert result.exit_code == 2 and "127.0.0.1" in result.output
