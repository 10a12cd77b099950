"""Small versions of the five bugs that the project began with, all of which were reported on GPUs."""

from pathlib import Path

import pytest
from gpu import hung, needs_two_gpus, verdict
from helpers import check


def test_allennlp_5088_uneven_batches_under_accumulation(script):
    job = script("""
        def anyone_done(done):
            return total(done) > 0

        dist.init_process_group("nccl")
        model = DDP(nn.Linear(4, 2).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        batches = list(torch.utils.data.DataLoader(torch.ones(21, 4)[rank::2], batch_size=2))
        ready()
        for start in range(0, len(batches), 2):
            if anyone_done(False):
                break
            for x in batches[start : start + 2]:
                model(x.to(device)).sum().backward()
            optimizer.step()
        anyone_done(True)
    """)
    assert "6 batches on rank 0" in str(hung(verdict(job), "uneven-batches"))


def test_fairseq_generation_of_uneven_lengths_under_fsdp(script):
    job = script("""
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("nccl")
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
        for part in (*model, model):
            fully_shard(part)
        total(); ready()
        with torch.no_grad():
            for word in range(2 + 2 * rank):
                model(gpu(word, 8)).tolist()
        total()
    """)
    hung(verdict(job), "uneven-generation")


def test_metaseq_692_an_enum_that_spawned_workers_cannot_pickle(script):
    Path("options.py").write_text("import enum\nBreakMode = enum.Enum('Choices', ['none', 'document'])\n")
    job = script("""
        from options import BreakMode

        class Documents(torch.utils.data.Dataset):
            def __init__(self):
                self.config = {"break_mode": BreakMode.document}

            def __len__(self):
                return 4

            def __getitem__(self, index):
                return torch.ones(4)

        dist.init_process_group("nccl")
        model = DDP(nn.Linear(4, 2).to(device))
        ready()
        start_method = "fork" if rank == 0 else "spawn"
        for x in torch.utils.data.DataLoader(Documents(), num_workers=1, multiprocessing_context=start_method):
            model(x.to(device)).sum().backward()
        total()
    """)
    check(verdict(job), "failed", "unpicklable-dataset", [1], "break_mode")


@pytest.mark.parametrize("elsewhere", [pytest.param("cuda:0", marks=needs_two_gpus), "cpu"])
def test_amrlib_56_an_evaluation_helper_moves_the_model(script, elsewhere):
    job = script(f"""
        def evaluate(model):
            if rank == 1:
                model.to("{elsewhere}")  # here

        dist.init_process_group("nccl")
        model = DDP(nn.Embedding(8, 4).to(device), device_ids=[device])
        ready()
        for epoch in range(2):
            for step in range(2):
                model(torch.tensor([1, 2]).to(device)).sum().backward()
            evaluate(model.module)
        total()
    """)
    check(verdict(job), "failed", "moved-after-wrapping", [1])


def test_parlai_4531_fairscale_finds_a_unit_in_the_wrong_state(script):
    pytest.importorskip("fairscale")
    job = script("""
        from fairscale.nn import FullyShardedDataParallel, checkpoint_wrapper

        def shard(module):
            options = {"mixed_precision": True, "flatten_parameters": False, "reshard_after_forward": False}
            return FullyShardedDataParallel(module, **options)

        dist.init_process_group("nccl")
        blocks = [shard(checkpoint_wrapper(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))) for _ in range(2)]
        model = shard(nn.Sequential(nn.Linear(8, 8), *blocks).to(device))
        total(); ready()
        for step in range(2):
            model(gpu(1, 8)[None]).float().square().mean().backward()
    """)
    check(verdict(job), "failed", "fsdp-state", [0, 1], "BACKWARD_PRE")
