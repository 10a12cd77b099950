"""What needs a real GPU. These run with pytest and torch alone, without the widget packages."""

import pytest
from helpers import eventually, ok

pytestmark = pytest.mark.gpu
SUM = "total = torch.tensor(100.0, device='cuda'); dist.all_reduce(total); total.item()"


@pytest.fixture
def gpus():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    torch.ones(1, device="cuda")  # the launcher's own use of CUDA must not matter
    return torch.cuda.device_count()


def test_each_rank_with_a_gpu_gets_nccl_and_its_ops_are_seen_to_finish(cells, gpus):
    job = cells(gpus)
    code = f"model = DDP(nn.Linear(2, 2).cuda()); model(torch.ones(2).cuda()).sum().backward(); {SUM}"
    assert ok(job.run(code))[0] == 100 * gpus
    assert job.eval("(dist.get_backend(), torch.cuda.current_device())") == {n: ("nccl", n) for n in range(gpus)}
    ok(job.run("dist.barrier()"))
    ops = list(job.collectives())
    assert all(op.end for op in ops)
    assert any(op.purpose == "DDP gradients" and op.stack[0].user for op in ops)


def test_nccl_is_rebuilt_after_a_failed_cell(cells, gpus):
    job = cells(gpus)
    assert job.run(f"{SUM}; assert rank; {SUM}").status == "failed"
    assert ok(job.run(SUM))[0] == 100 * gpus


def test_ranks_that_share_a_gpu_get_gloo_and_a_hang_is_found(cells, gpus):
    job = cells(gpus + 1)
    assert job.eval("dist.get_backend()")[0] == "gloo"
    assert job.run(f"if rank: {SUM}").status == "hung"
    assert ok(job.run(SUM))[0] == 100 * (gpus + 1)


def test_nvml_reads_the_gpu_that_torch_uses(cells, gpus):
    import torch

    from distdebug.launcher import nvml

    assert nvml.visible_count() == gpus
    job = cells(1)
    ok(job.run("held = torch.ones(2**28, dtype=torch.uint8, device='cuda'); nn.Linear(2, 2).cuda()(held[:2].float())"))
    with nvml.session() as count:
        readings = {reading.uuid: reading for reading in (nvml.read(index, {}) for index in range(count))}
    reading = readings[str(torch.cuda.get_device_properties(0).uuid)]
    assert 2**28 <= reading.memory_used <= reading.memory_total

    def named_lines():
        return [series.name for track in job.timeline()._window.tracks for series in track.series]

    job.run("while True: time.sleep(0.05)", timeout=0)
    eventually(lambda: f"GPU {reading.index} (cuda:0 of rank 0)" in named_lines())
    assert "rank 0 on cuda:0" in named_lines()
