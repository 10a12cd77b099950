"""Device findings and the placement map, on simulated GPUs."""

import textwrap

import pytest
import torch
from helpers import CUDA, PRELUDE, check, ok
from torch import nn

import distdebug

# Real CUDA's error does not carry its operands, and only moves of models and torch.load leave a trace there.
AS_ON_REAL_GPUS = """\
import distdebug.simulate.gpus as g, distdebug.simulate.operators as o, types
o.DeviceMismatch.operands = property(lambda _: (), lambda *_: None)
g.origins = types.SimpleNamespace(**{**vars(g.origins), "mark": lambda *_: None})
"""


def net(init="", forward="return self.layer(x)"):
    return textwrap.dedent(f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(2, 2)
                {init}
            def forward(self, x):
                {forward}
        x = torch.ones(2, 2, device=device)
    """)


RUN = "model = DDP(Net().to(device))\nmodel(x)"
FAULTS = {
    "input-on-wrong-device": (
        net() + "x = torch.ones(2).to('cuda:0')  # here\n" + RUN,
        [1],
        ["`layer`", "`x` is on cuda:0", "cuda:1"],
    ),
    "moved-after-wrapping": (
        net() + "model = DDP(Net().to(device))\nmodel.module.to('cuda:0')  # here\nmodel(x)",
        [1],
        ["`layer.weight` is on cuda:0", "own device is cuda:1", "give that code this rank's device."],
    ),
    "moved-after-wrapping to the CPU": (
        net() + "model = DDP(Net().to(device))\nmodel.cpu()  # here\nmodel(x)",
        [0, 1],
        ["copy.deepcopy"],
    ),
    "not-a-buffer in a dict": (
        net("self.scales = {'a.b': torch.ones(2)}  # here", "return x * self.scales['a.b']") + RUN,
        [0, 1],
        ["each tensor of `scales` a name of its own"],
    ),
    "not-a-buffer": (
        net("self.scale = torch.ones(2)  # here", "return x * self.scale") + RUN,
        [0, 1],
        ["register_buffer"],
    ),
    "unregistered-layer": (
        net("self.heads = [nn.Linear(2, 2)]  # here", "return self.heads[0](x)") + RUN,
        [0, 1],
        ["heads[0].weight", "nn.ModuleList"],
    ),
    "made-on-cpu": (net("", "return x + torch.arange(2)  # here") + RUN, [0, 1], ["device=x.device"]),
    "made-on-cpu earlier": (
        net("", "mask = torch.ones(2)  # here\n                return x * mask") + RUN,
        [0, 1],
        ["`mask`"],
    ),
    "model-on-wrong-device": (net() + "model = Net().to('cuda:0')  # here\nmodel(x)", [1], ["layer.weight"]),
    "load-without-map-location": (
        net() + "if rank == 0: torch.save({'mean': x}, 'stats')\ndist.barrier()\n"
        "stats = torch.load('stats')  # here\nx - stats['mean']",
        [1],
        ["stats['mean']"],
    ),
    "optimizer-on-wrong-device": (
        net() + "model = Net(); adam = torch.optim.Adam(model.parameters())\nfor on in ('cpu', device):\n"
        "    model.to(on)(x.to(on)).sum().backward()\n    adam.step()  # here",
        [0, 1],
        ["optimizer's state"],
    ),
    "input-on-wrong-device by DDP": (
        net() + "model = DDP(Net().to(device), device_ids=[0])  # here\nmodel(x)",
        [1],
        ["device_ids=[local_rank]"],
    ),
    "model-on-wrong-device in part": (
        net() + "model = Net().to(device)\nmodel.head = nn.Linear(2, 2)\nDDP(model)  # here",
        [0, 1],
        ["head.weight"],
    ),
    "cpu-tensor-to-nccl": ("dist.all_reduce(torch.ones(1))  # here", [0, 1], ["all_reduce", "NCCL"]),
    "cpu-tensor-to-nccl model": ("DDP(nn.Linear(1, 1))  # here", [0, 1], ["gave DDP a model"]),
}


@pytest.mark.parametrize("prelude", [CUDA, CUDA + AS_ON_REAL_GPUS], ids=["simulated", "with only what real GPUs show"])
@pytest.mark.parametrize("name", FAULTS)
def test_fault(script, name, prelude):
    body, ranks, words = FAULTS[name]
    finding = check(script(body, prelude=prelude, simulate_gpus=2).wait(), "failed", name.split()[0], ranks, *words)
    assert finding.family == "device"


def test_no_set_device_under_nccl(script):
    body = "dist.init_process_group('nccl')\nmodel = nn.Linear(1, 1).cuda()  # here\nDDP(model)  # here"
    check(script(body, 3, prelude=PRELUDE, simulate_gpus=3).wait(), "failed", "shared-gpu", [1, 2], "set_device")


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("DDP(nn.Linear(1, 1).cuda())  # here", "shared-gpu"),
        ("torch.ones(1).cuda()  # here\ntorch.cuda.set_device(rank); torch.ones(1).cuda()", "memory-on-another-gpu"),
        (
            "torch.cuda.synchronize()  # here\ntorch.cuda.set_device(rank); torch.ones(1).cuda()",
            "memory-on-another-gpu",
        ),
        (
            "model = nn.Linear(1, 1).to(rank)\nif rank == 0: torch.save(model.state_dict(), 'weights')\n"
            "dist.barrier()\nmodel.load_state_dict(torch.load('weights'))  # here",
            "load-without-map-location",
        ),
    ],
)
def test_use_of_another_ranks_gpu_is_a_warning(script, body, rule):
    check(script(body, 3, simulate_gpus=3).wait(), "ok", rule, [1, 2], "cuda:0")


DELIBERATE = """
class Split(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.table, self.first, self.second = nn.Embedding(4, 2), nn.Linear(2, 2).to(first), nn.Linear(2, 2).to(second)
        self.template, self.scale, self.order = torch.ones(2, device="meta"), torch.tensor(2.0), torch.tensor([1, 0])
    def forward(self, ids, lengths):
        hidden = self.first(self.table(ids).to(self.first.weight.device)) * self.scale
        return self.second(hidden[:, self.order].to(self.second.weight.device))
torch.manual_seed(rank)  # each rank trains a model of its own
model = Split(*devices)
optimizer = torch.optim.Adam(model.parameters())
model(torch.tensor([1]), torch.tensor([1])).sum().backward()
optimizer.step()
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel
offloaded = FullyShardedDataParallel(nn.Linear(2, 2), cpu_offload=CPUOffload(True), device_id=devices[0])
offloaded(torch.ones(2, device=devices[0])).sum().backward()
"""


@pytest.mark.parametrize(("gpus", "devices"), [(4, "2 * rank, 2 * rank + 1"), (2, "rank, 1 - rank"), (1, "0, 0")])
def test_deliberate_layouts_raise_no_alarm(script, gpus, devices):
    job = script(f"devices = {devices}\ntorch.cuda.set_device(devices[0])" + DELIBERATE, simulate_gpus=gpus)
    ok(job.wait())
    assert job.placement().problems == []
    assert {tensor.role for tensor in job.placement()} >= {"parameter", "gradient", "optimizer", "attribute", "input"}


def test_the_map_folds_what_is_uniform_and_marks_what_is_not(cells):
    job = cells(simulate_gpus=2)
    ok(job.run("model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(12)]).cuda()"))
    assert len(str(job.placement()).split("\n\n")[0].splitlines()) == 3
    ok(job.run("model[11].bias.data = model[11].bias.data.cpu()", ranks=1))
    placement = job.placement()
    assert "0 to 10" in str(placement)
    assert [(t.rank, t.path, t.device) for t in placement if t.problem] == [(1, "11.bias", "cpu")]
    assert [line.split()[1] for line in str(placement).splitlines() if line.startswith("*")] == ["bias"]
    job.close()
    assert distdebug.load(job.path).placement().problems == placement.problems


def test_pausing_at_each_move_and_before_a_forward_that_would_fail(script):
    body = net() + "model = Net().to(device)\nmodel(x)\nmodel.cpu()\nmodel(x)"
    job = script(body, prelude=CUDA, simulate_gpus=2, pause_on="placement")
    assert "`Net` moved from cpu to cuda:1" in str(job.wait())
    report = job.step()
    assert (report.status, report.findings) == ("paused", [])
    assert "was on cuda:1" in str(report)
    assert "is about to run, but the input `x` is on cuda:0 and `model` is on cpu" in str(job.step())
    assert job.eval("x.device.index") == {0: 0, 1: 1}
    assert job.step().status == "failed"


def test_the_map_says_whose_tensor_an_op_failed_on(script):
    body = net() + "model, ema = Net().to(device), Net()\nmodel(x)\nema.layer.bias + model.layer.bias"
    job = script(body, prelude=CUDA, simulate_gpus=2)
    assert job.wait().status == "failed"
    assert "`ema.layer.bias` is on cpu" in job.placement().problems[0]


def test_check_placement_in_this_process():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).half())
    optimizer = torch.optim.Adam(model.parameters())
    model[0](torch.ones(2)).sum().backward()
    optimizer.step()
    placement = distdebug.check_placement(model, {"<x>": torch.ones(3, 2)}, optimizer)
    assert placement.problems == []
    for words in ("optimizer state", "cpu float16", "batch['<x>']", "float32[3,2]"):
        assert words in str(placement)
    assert "&lt;x&gt;" in placement._repr_html_()
    with pytest.raises(distdebug.UsageError, match=r"nn\.Module"):
        distdebug.check_placement("model")


def test_check_placement_in_a_rank(cells):
    code = "import distdebug; str(distdebug.check_placement(nn.Linear(2, 2).cuda(), [torch.ones(2)]))"
    text = ok(cells(simulate_gpus=2).run(code))[1]
    assert "`batch[0]` is on cpu and the model is on cuda:1" in text
    assert "simulated" in text
