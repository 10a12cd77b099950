"""A rank that was only slow comes after `hang_timeout` has run out."""

from pathlib import Path

from helpers import check, eventually

import distdebug

SCRIPT = """
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
for gate in ("first", "second"):
    while dist.get_rank() == 1 and not os.path.exists(gate):
        time.sleep(0.01)
    dist.barrier()
"""


def test_the_job_runs_again_and_can_time_out_again():
    Path("train.py").write_text(SCRIPT)
    with distdebug.launch("train.py", 2, hang_timeout=1) as job:
        eventually(lambda: "barrier #1" in str(job.report()) and job.report().status == "hung")
        Path("first").touch()
        eventually(lambda: "barrier #2" in str(job.report()) and job.report().findings)
        check(job.report(), "hung", "stuck", [1])
        Path("second").touch()
        eventually(lambda: job.report().status == "ok")
        assert "but then the ranks went on" in str(job.report())
