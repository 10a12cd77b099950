"""An error inside distdebug becomes a note. It never blocks `wait` or leaks a rank."""

from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner
from helpers import eventually, is_gone

from distdebug.cli import main

SAVE_PID = "open(f'pid{rank}', 'w').write(str(os.getpid())); dist.barrier()\n"


def broken(*_args, **_kwargs):
    raise RuntimeError("a bug of ours")


def assert_ranks_end():
    for pid in (int(Path(f"pid{rank}").read_text()) for rank in range(2)):
        eventually(lambda pid=pid: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)), timeout=5)


@pytest.mark.parametrize(
    ("body", "status"),
    [("pass", "ok"), ("assert rank\ndist.barrier()", "failed"), ("dist.recv(torch.ones(1), 1 - rank)", "hung")],
)
def test_wait_returns_when_the_diagnosis_raises(script, monkeypatch, body, status):
    monkeypatch.setattr("distdebug.views.session.assess", broken)
    job = script(SAVE_PID + body)
    report = job.wait(timeout=60)
    assert (report.status, report.findings) == (status, [])
    assert "diagnosis failed" in report.notes[-1] and "a bug of ours" in report.notes[-1]
    if status != "ok":  # a launch that went well closes itself
        job.close()
    assert_ranks_end()


@pytest.mark.parametrize(
    "part",
    ["views.report.notes", "launcher.monitor.stalls", "launcher.machine.usage", "launcher.monitor.Monitor._add_cause"],
)
def test_a_crash_is_still_explained_when_another_part_raises(script, monkeypatch, part):
    monkeypatch.setattr(f"distdebug.{part}", broken)
    with script(SAVE_PID + "time.sleep(1)\nif rank: os._exit(3)\ndist.barrier()") as job:
        report = job.wait(timeout=60)
    assert (report.status, report.findings[0].ranks) == ("failed", [1])
    assert any("a bug of ours" in note for note in report.notes)
    assert_ranks_end()


def test_a_failed_job_exits_with_1_although_there_is_no_finding(script, monkeypatch):
    with script("assert rank", out="run") as job:
        job.wait()
    monkeypatch.setattr("distdebug.views.session.assess", broken)
    result = CliRunner().invoke(main, ["report", "run"])
    assert result.exit_code == 1 and "diagnosis failed" in result.output
