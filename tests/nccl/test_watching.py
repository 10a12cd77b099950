"""An NCCL job under the user's own launcher."""

import sys
from pathlib import Path

from gpu import PRELUDE, hung, needs_two_gpus, verdict
from helpers import eventually, ok

import distdebug

SCRIPT = """
dist.init_process_group("nccl")
total(); x = gpu(rank + 5); ready()
if rank == 0:
    total()
else:
    dist.barrier()
"""


@needs_two_gpus
def test_a_hang_under_torchrun_is_proved_inspected_and_interrupted():
    Path("train.py").write_text(PRELUDE + SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = distdebug.watch([*torchrun, "--nproc-per-node=2", "train.py"], env={"NCCL_SOCKET_IFNAME": "lo"})
    eventually(lambda: job.nproc == 2, timeout=60)
    hung(verdict(job), "conditional-collective", "different-op")
    assert job.eval("rank") == {0: 0, 1: 1}
    assert job.interrupt().status == "interrupted"
    assert ok(job.run("x.item()", timeout=30)) == {0: 5, 1: 6}
