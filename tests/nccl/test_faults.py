"""A kernel that faults is reported by whichever CUDA call comes next, on an innocent line."""

from gpu import verdict
from helpers import marked_lines

FAULT = """
dist.init_process_group("nccl")
x, valid = gpu(1), torch.tensor(rank != 1).to(device)
total(); ready()
torch.cuda._sleep(5 * 10**8)
torch._assert_async(valid)  # here
"""


def blames_rank_1(report):
    assert report.status == "failed", report
    finding = report.findings[0]
    assert list(finding.ranks) == [1] and "device-side assert" in str(finding), report
    return finding


def test_a_fault_that_surfaces_later_comes_with_the_way_to_find_its_line(script):
    finding = blames_rank_1(verdict(script(FAULT + "x.item(); total()")))
    assert "CUDA_LAUNCH_BLOCKING=1" in finding.hint


def test_the_same_with_an_op_pending_whose_event_the_watchdog_queries(script):
    job = script(FAULT + "dist.all_reduce(x); x.item()")
    assert "CUDA_LAUNCH_BLOCKING=1" in blames_rank_1(verdict(job)).hint


def test_with_launch_blocking_the_finding_has_the_line(script):
    finding = blames_rank_1(verdict(script(FAULT + "x.item(); total()", env={"CUDA_LAUNCH_BLOCKING": 1})))
    assert {finding.locations[0].line} == marked_lines()
    assert "CUDA_LAUNCH_BLOCKING=1" not in finding.hint
