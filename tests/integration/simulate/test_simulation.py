import re
from pathlib import Path

import pytest
from helpers import PRELUDE, check, ok
from placement_rules import NOT_SIMULATED, RULES

import distdebug


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    with distdebug.start(1, simulate_gpus=2, out=tmp_path_factory.mktemp("run")) as job:
        ok(job.run("import placement_rules"))
        yield job


@pytest.mark.parametrize("expression", RULES)
def test_placement_rule(gpus, expression, request):
    if expression in NOT_SIMULATED:
        request.applymarker(pytest.mark.xfail(strict=True, reason="a known difference from CUDA"))
    assert re.match(RULES[expression], gpus.run(f"placement_rules.outcome({expression!r})").results[0], re.DOTALL)


def test_every_view_says_simulated(cells):
    job = cells(simulate_gpus=2)
    report = job.run("t = torch.ones(1, device='cuda'); dist.all_reduce(t); t")
    assert report.results[1].tolist() == [2]
    assert job.eval("(dist.get_backend(), str(t.device))") == {0: ("nccl", "cuda:0"), 1: ("nccl", "cuda:1")}
    assert report.to_dict()["simulated_gpus"] == 2
    loaded = distdebug.load(job.path)
    views = [job, report, job.eval("1"), job.stacks(), job.collectives(), job.placement(), job.fsdp(), job.shards()]
    for view in (*views, loaded, loaded.report()):
        assert "simulated" in repr(view)
    assert "simulated" in job.eval("1")._repr_html_()


def test_hangs_and_recovery_work_on_simulated_nccl(cells):
    job = cells(3, simulate_gpus=3)
    ok(job.run("model = DDP(nn.Linear(2, 2).cuda(), find_unused_parameters=True); x = torch.ones(2).cuda()"))
    report = job.run("for _ in DataLoader(range(2 + (rank == 1))): model(x).sum().backward()")
    check(report, "hung", "uneven-batches", [1])
    ok(job.run("with model.join():\n    for _ in range(1 + rank): model(x).sum().backward()"))
    ok(job.run("dist.all_gather_object([None] * 3, rank); dist.barrier(device_ids=[rank])"))


def test_capacity(cells):
    job = cells(simulate_gpus=2, simulate_gpu_memory="1MiB")
    ok(job.run("kept = torch.ones(200_000, device='cuda')"))
    assert job.eval("torch.cuda.mem_get_info()")[1] == (2**20 - 800_000, 2**20)
    check(job.run("kept + 1"), "failed", "out-of-memory", [0, 1], "Simulated GPU 0", "781 KiB  `kept`")
    ok(job.run("del kept; torch.ones(200_000, device='cuda');"))


WORKERS = """
class Data(Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return torch.ones(2).cuda()
torch.ones(1).cuda()
"""


def test_cuda_is_refused_in_a_forked_worker_and_works_in_a_spawned_one(cells):
    job = cells(simulate_gpus=2)
    ok(job.run(WORKERS + "[b for b in DataLoader(range(4), num_workers=1, pin_memory=True)];"))
    check(job.run("next(iter(DataLoader(Data(), num_workers=1)))", 0), "failed", "worker-exception", [0], "forked")
    spawned = "str(next(iter(DataLoader(Data(), 2, num_workers=1, multiprocessing_context='spawn'))).device)"
    assert ok(job.run(spawned, 0)) == {0: "cuda:0"}


@pytest.mark.parametrize(
    "call", ["torch.ones(1).cuda()", "torch.cuda.set_device(rank)", "dist.init_process_group('nccl')"]
)
def test_cuda_on_a_machine_without_it_suggests_simulation(script, call):
    report = script(f"{call}  # here", prelude=PRELUDE, env={"CUDA_VISIBLE_DEVICES": ""}).wait()
    check(report, "failed", "no-gpu", [0, 1], "--simulate-gpus 2")


def test_gloo_refuses_to_send_cuda_tensors(script):
    report = script("(dist.send if rank else dist.recv)(torch.ones(1).to(rank), 1 - rank)", simulate_gpus=2).wait()
    assert "CUDA tensors" in report.findings[0].summary


def test_an_old_torch_is_named(monkeypatch):
    monkeypatch.setattr("distdebug.launcher.machine.torch_can_simulate", lambda: False)
    with pytest.raises(distdebug.UsageError, match="or later"):
        distdebug.start(2, simulate_gpus=2)


BEGIN = """
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
if torch.cuda.is_available(): torch.cuda.set_device(device)
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
losses = []
"""
LOOP = """
net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.LayerNorm(8), nn.Linear(8, 8)).to(device)
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
{wrap}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
torch.manual_seed(1 + rank)
for _ in range(4):
    loss = model(torch.randn(4, 8).to(device)).square().mean()
    loss.backward()
    optimizer.step(); optimizer.zero_grad()
    losses.append(loss.item())
"""
PROGRAMS = {
    "DDP": LOOP.format(wrap="model = DDP(net)"),
    "FSDP1": LOOP.format(wrap="net[0] = FullyShardedDataParallel(net[0]); model = FullyShardedDataParallel(net)"),
    "FSDP2": LOOP.format(wrap="fully_shard(net[0]); model = fully_shard(net)"),
    # It needs CUDA, so DDP is its reference on the CPU.
    "fairscale": LOOP.format(
        wrap="import fairscale.nn as fs\nmodel = (DDP if device.index is None else fs.FullyShardedDataParallel)(net)"
    ),
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(cpu=not torch.cuda.is_available())
net = nn.Linear(8, 8)
loader = DataLoader(torch.randn(32, 8), 4)
model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
for batch in loader:
    assert batch.device.type == device.type
    loss = model(batch).square().mean()
    accelerator.backward(loss); optimizer.step(); optimizer.zero_grad()
    losses.append(accelerator.gather(loss).mean().item())
""",
    "Trainer": """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 12))]
options = dict(max_steps=4, save_steps=4, logging_steps=1, per_device_train_batch_size=2, report_to="none")
trainer = Trainer(model, TrainingArguments("out", use_cpu=not torch.cuda.is_available(), **options), train_dataset=data)
trainer.train()
assert model.device.type == device.type
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
""",
}
SLOW = ("accelerate", "Trainer")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in PROGRAMS])
def test_losses_are_those_of_the_plain_cpu(script, name):
    losses = []
    for options in ({"env": {"CUDA_VISIBLE_DEVICES": ""}}, {"simulate_gpus": 2}):
        body = BEGIN + PROGRAMS[name] + "if rank: open('losses', 'w').write(' '.join(map(str, losses)))"
        ok(script(body, prelude=PRELUDE, **options).wait())
        losses.append(Path("losses").read_text().split())
    assert len(losses[0]) == 4
    assert losses[0] == losses[1]


def test_a_script_that_gives_each_rank_one_visible_gpu(script):
    body = (
        "os.environ['CUDA_VISIBLE_DEVICES'] = str(rank)\ndist.init_process_group('nccl')\nDDP(nn.Linear(1, 1).cuda())"
    )
    ok(script(body, prelude=PRELUDE, simulate_gpus=2).wait())


def test_collectives_that_only_nccl_or_dtensor_would_issue(cells):
    job = cells(simulate_gpus=2)
    code = """
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(nn.Linear(4, 4).cuda())
        model(torch.ones(4).cuda()).sum().backward()
        flat = torch.empty(12).cuda()
        dist.all_gather_into_tensor(flat, torch.full((2, 3), rank + 1.0).cuda())
        round(nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().item() ** 2), flat.sum().item()
    """
    assert ok(job.run(code))[0] == (20, 18)


def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(cells):
    code = """
        torch.manual_seed(0)
        data, weights = torch.randn(2, 8, 3, 5).cuda()
        data.requires_grad_()
        own, whole = nn.SyncBatchNorm(3).cuda(), nn.BatchNorm1d(3).cuda()
        rows = slice(0, 3) if rank else slice(3, 8)
        ours, theirs = own(data[rows]), whole(data)
        losses = (ours * weights[rows]).sum(), (theirs * weights).sum()
        gradients = [torch.autograd.grad(loss, data)[0][rows] for loss in losses]
        pairs = (ours, theirs[rows]), gradients, (own.running_var, whole.running_var)
        [torch.allclose(a, b, atol=1e-5) for a, b in pairs]
    """
    assert ok(cells(simulate_gpus=2).run(code))[1] == [True] * 3
