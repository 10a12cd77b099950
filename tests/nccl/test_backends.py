"""Which backend and GPU the ranks get, and that correct jobs are quiet there."""

import re
import subprocess
import sys

from gpu import GPUS, PATIENCE, hung, verdict
from helpers import ok


def test_ranks_with_a_gpu_each_get_nccl(cells):
    job = cells(nproc=GPUS, backend=None)
    assert job.eval("(dist.get_backend(), torch.cuda.current_device())") == {n: ("nccl", n) for n in range(GPUS)}
    assert ok(job.run("total(100)"))[0] == 100 * GPUS


def test_more_ranks_than_gpus_get_gloo_and_a_hang_is_found(cells):
    job = cells(nproc=GPUS + 1, backend=None)
    assert job.eval("dist.get_backend()")[0] == "gloo"
    hung(job.run("if rank: total(100)", timeout=PATIENCE))
    assert ok(job.run("total()"))[0] == GPUS + 1


def test_asking_for_nccl_lets_ranks_share_a_gpu_and_the_report_says_so(cells):
    job = cells(nproc=GPUS + 1, backend="nccl")
    report = job.run("dist.get_backend(), total()")
    assert ok(report)[GPUS] == ("nccl", GPUS + 1)
    assert re.search(r"shar\w+ .*GPU", str(report)), report


def test_ranks_that_land_on_one_gpu_by_mistake_are_explained(script):
    body = """
        os.environ.pop("NCCL_HOSTID", None)  # which is set if the machine has just one GPU
        dist.init_process_group("nccl")
        ready()
        dist.all_reduce(torch.ones(1).to("cuda:0"))
    """
    report = verdict(script(body))
    assert (report.status, report.findings[0].rule) == ("failed", "shared-gpu"), report


def test_ddp_is_quiet_and_its_reductions_lead_to_the_users_line(script):
    job = script("""
        dist.init_process_group("nccl")
        model = DDP(nn.Linear(8, 8).to(device), device_ids=[device])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            model(gpu(step, 8)).sum().backward()
            optimizer.step()
        assert total() == 2
        dist.destroy_process_group()
    """)
    ok(verdict(job))
    reductions = [op for op in job.collectives() if op.purpose == "DDP gradients"]
    assert len(reductions) == 6 and all(op.end and op.stack[0].user for op in reductions)


def test_the_last_op_before_destroy_process_group_is_seen_to_finish(script):
    job = script('dist.init_process_group("nccl"); total(); total(); dist.destroy_process_group()')
    ok(verdict(job))
    assert [bool(op.end) for op in job.collectives()] == [True] * 4


def test_doctor_tries_an_nccl_all_reduce():
    doctor = subprocess.run([sys.executable, "-m", "distdebug", "doctor"], capture_output=True, text=True, timeout=100)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    passed = [line for line in doctor.stdout.splitlines() if line.startswith("ok")]
    assert any("NCCL" in line and "all_reduce" in line for line in passed), doctor.stdout
