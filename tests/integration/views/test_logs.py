"""What real ranks write to their logs."""

import pytest
from helpers import ok

from distdebug.recording.folder import Folder
from distdebug.recording.logs import Log
from distdebug.views.logs import page


def shown(job, size=50, **options):
    logs = [Log(Folder(job.path), rank) for rank in range(job.nproc)]
    return [row.labelled() for row in page(logs, size, **options).rows]


def test_all_kinds_of_output_survive_sigkill(script):
    job = script("""
        import ctypes, logging, subprocess
        print("python", end="")
        print(" stderr", file=sys.stderr)
        logging.warning("logging")
        ctypes.CDLL(None).printf(b"C without a newline ")
        subprocess.run(["echo", "child"])
        sys.stdout.buffer.write(b"bad \\xff byte")
        os.kill(os.getpid(), 9)
    """)
    assert job.wait().status == "failed"
    assert job.logs(1).endswith("python stderr\nWARNING:root:logging\nC without a newline child\nbad � byte")


def test_real_ranks_merge_in_time_order(cells):
    job = cells()
    for turn in range(6):
        ok(job.run(f"print({turn})", ranks=turn % 2))  # returns only once the line is written
    assert shown(job)[-6:] == [f"[{turn % 2}] {turn}" for turn in range(6)]


@pytest.mark.slow
def test_a_million_lines_are_all_kept_and_can_be_searched(script):
    job = script("for n in range(500_000): print('line', n)", prelude="")
    ok(job.wait())
    assert job.logs(0).count("\n") == job.logs(1).count("\n") == 500_000
    assert len(shown(job, 300)) == 300
    assert "line 123456" in shown(job, search="LINE 123456")[0]
