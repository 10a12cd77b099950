"""Where the GPUs' time and memory go."""

import pytest
from gpu import verdict
from helpers import eventually, ok


def train_with_gpu_work(script, cycles):
    """The hosts queue all their steps at once, so only the GPUs' times can tell the ranks apart."""
    job = script(f"""
        dist.init_process_group("nccl")
        x = gpu(0)
        total(); ready()
        for step in range(12):
            torch.cuda._sleep({cycles}[rank])
            dist.all_reduce(x)
        torch.cuda.synchronize()
        dist.destroy_process_group()
    """)
    report = verdict(job)
    ok(report)
    return [list(finding.ranks) for finding in report.findings if finding.rule == "straggler"]


def test_a_slow_gpu_is_the_straggler(script):
    assert train_with_gpu_work(script, cycles=[10**7, 3 * 10**8]) == [[1]]


def test_equal_gpus_have_no_straggler(script):
    assert train_with_gpu_work(script, cycles=[15 * 10**7] * 2) == []


def test_nvml_readings_are_matched_to_the_rank_and_drawn(cells):
    pytest.importorskip("matplotlib")
    job = cells("held = torch.empty(2**28, dtype=torch.uint8, device=device); nn.Linear(2, 2).cuda()(gpu(1, 2))", 1)
    job.run("wait_for('drawn')", timeout=0)

    def lines():
        return {line.get_label(): line for axes in job.timeline().figure().axes for line in axes.lines}

    eventually(lambda: any(label.endswith("(cuda:0 of rank 0)") for label in lines()))
    assert "rank 0 on cuda:0" in lines()


def test_a_short_peak_is_drawn_and_torchs_own_counter_is_left_alone(cells):
    job = cells("torch.empty(2**27, dtype=torch.uint8, device=device); None", 1)
    assert ok(job.run("torch.cuda.max_memory_allocated()"))[0] >= 2**27
    assert "Allocated by torch: up to 128" in str(job.timeline())
