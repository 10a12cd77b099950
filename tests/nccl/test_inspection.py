"""Looking at a hung job, whose streams are stuck and whose watchdog wants to end it."""

import pytest
from gpu import PATIENCE, hung, torchrun, verdict


def test_a_hung_job_outlives_the_timeout_of_its_group(script):
    body = """
        dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=5))
        total(); ready()
        if rank == 0:
            total()
    """
    env = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}  # by default the watchdog lingers for a minute
    job = script(body, env=env)
    hung(verdict(job))

    # The same job under torchrun starts later, so once its watchdog has struck, ours is overdue.
    code, output = torchrun(body + "    threading.Event().wait()", env=env)
    assert code != 0 and "Watchdog caught collective operation timeout" in output, output

    hung(job.report())
    assert job.eval("rank") == {0: 0, 1: 1}


@pytest.fixture
def stuck(script):
    """Launches a job in which rank 0's stream is stuck, once it has run `setup`."""

    def launch(setup):
        job = script(f"dist.init_process_group('nccl')\n{setup}\ntotal(); ready()\nif rank == 0: total()")
        hung(verdict(job))
        return job

    return launch


def test_eval_reads_a_gpu_tensor(stuck):
    values = stuck("kept = gpu(7, 2)").eval("kept")
    for rank in (0, 1):
        assert hasattr(values[rank], "tolist"), values
        assert values[rank].tolist() == [7, 7]


def test_compare_reads_gpu_tensors(stuck):
    comparison = stuck("state = {'same': gpu(7, 2), 'other': gpu(rank, 2)}").compare("state", timeout=PATIENCE)
    assert [(difference.name, difference.largest) for difference in comparison] == [("other", 1)], comparison


def test_shards_reads_gpu_tensors(stuck):
    job = stuck(
        "from torch.distributed.fsdp import fully_shard\n"
        "model = fully_shard(nn.Linear(2, 2, bias=False).to(device))\n"
        "with torch.no_grad(): model(gpu(1, 2)); model.reshard(); model.weight.to_local().copy_(gpu(rank + 5, 2)[None])"
    )
    shards = job.shards("weight")
    assert {shard.rank: shard.local.tolist() for shard in shards} == {0: [[5, 5]], 1: [[6, 6]]}, shards
