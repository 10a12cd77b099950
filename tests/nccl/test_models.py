"""The placement map and the FSDP stepper, on CUDA tensors."""

import pytest
from gpu import GPUS, PATIENCE
from helpers import ok


def test_placement_finds_the_attribute_that_stayed_on_the_cpu(cells):
    job = cells("""
        class Windowed(nn.Linear):
            def forward(self, x):
                return super().forward(x) * self.window

        model = Windowed(2, 2)
        model.window = torch.ones(2)
        model = model.to(device)
    """)
    report = job.run("model(gpu(1, 2))", timeout=PATIENCE)
    assert (report.status, report.findings[0].rule) == ("failed", "not-a-buffer"), report
    tensors = {tensor.path: tensor for tensor in job.placement() if tensor.rank == 1}
    assert (tensors["weight"].device, bool(tensors["weight"].problem)) == (f"cuda:{1 % GPUS}", False)
    assert (tensors["window"].device, bool(tensors["window"].problem)) == ("cpu", True)


WRAPPERS = {
    "FSDP2": ("fully_shard", "PRE_BACKWARD"),
    "FSDP1": ("FullyShardedDataParallel", "BACKWARD_PRE"),
}


@pytest.mark.parametrize(("wrapper", "backward"), WRAPPERS.values(), ids=WRAPPERS)
def test_fsdp_is_stepped_through_forward_and_backward(script, wrapper, backward):
    body = f"""
        from torch.distributed.fsdp import {wrapper} as shard
        dist.init_process_group("nccl")
        model = shard(nn.Sequential(*(shard(nn.Linear(8, 8).to(device)) for _ in range(2)), nn.Linear(8, 8).to(device)))
        model(gpu(1, 8)[None]).sum().backward()
        assert total() == 2
        dist.destroy_process_group()
    """
    job = script(body, pause_on="fsdp")
    assert job.wait(60).status == "paused"

    assert job.until(unit="1", state=backward, timeout=3 * PATIENCE).status == "paused"
    for rank in (0, 1):
        states = [each.after for each in job.fsdp().transitions if (each.rank, each.unit) == (rank, "1")]
        assert states[0] == "FORWARD" and states[-1] == backward
    assert {(shard.rank, shard.full_shape) for shard in job.shards("0.weight")} == {(0, (8, 8)), (1, (8, 8))}

    ok(job.resume(timeout=3 * PATIENCE))
