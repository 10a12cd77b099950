"""The placement map marks the tensor that the finding names, and both say truly where it came from."""

from helpers import CUDA, check, ok

import distdebug

SETUP = """
import torch.nn.functional as F
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mid, self.mask = nn.Linear(2, 2), nn.Linear(2, 2), None
    def build(self):
        self.mask = torch.ones(2)
    def forward(self, x):
        return self.mid(self.first(x if self.mask is None else x * self.mask))
x = torch.ones(2, 2, device=device)
rows = [(torch.ones(2), 0)] * 2
"""
SAVE = "if rank == 0: torch.save(Net().to(0).state_dict(), 'weights'); torch.save(Net().to(0), 'whole')"
WEIGHTS = {"first.weight", "first.bias", "mid.weight", "mid.bias"}
CASES = {
    "model = torch.load('whole', weights_only=False)\nmodel(x)": (WEIGHTS, "loaded at", "map_location=torch.device"),
    "model.load_state_dict(torch.load('weights'), assign=True)\nmodel(x)": (WEIGHTS, "loaded at", "assign=True"),
    "model.load_state_dict(torch.load('weights', 'cuda:0'), assign=True)\nmodel(x)": (WEIGHTS, "that map_location"),
    "model.load_state_dict(torch.load('weights', 'cpu'), assign=True)\nmodel(x)": (WEIGHTS, "after loading it"),
    "model.mid.to('cuda:0')\nmodel(x)": ({"mid.weight", "mid.bias"}, "model.mid.to('cuda:0')", "computed from"),
    "model.build()\nmodel(x)": ({"mask"}, "self.mask = torch.ones(2)"),
    "for batch, _ in DataLoader(rows):\n    if not rows: batch = batch.to(device)\n    model(batch)": (
        {"x"},
        "from the DataLoader at",
    ),
    "for _, y in DataLoader(rows, 2): F.cross_entropy(model(x), y)": ({"y"}, "from the DataLoader", "y = y.to(device)"),
    "shift = torch.ones(2, device='cuda:0')\nmodel(x) + shift": ({"shift"}, "made at", "not on a fixed one"),
}


def test_the_map_marks_what_the_finding_names_and_no_model_that_was_replaced(cells):
    job = cells(simulate_gpus=2)
    ok(job.run(SETUP))
    job.run(SAVE)
    for code, (marked, *words) in CASES.items():
        report = job.run("model = Net().to(device); model.cycle = [model]\n" + code)
        assert report.findings[0].family == "device", report
        assert [each for each in words if each not in str(report.findings[0])] == [], report
        placement = [tensor for tensor in job.placement() if tensor.rank == 1]
        assert {tensor.path for tensor in placement if tensor.problem} == marked, code
        assert {tensor.model for tensor in placement} <= {"model", ""}, code
    assert distdebug.load(job.path).placement().problems == job.placement().problems


def test_stepping_stops_at_a_load_and_before_a_layer_on_another_gpu_fails(script):
    body = f"""{SETUP}
if rank == 0: torch.save(nn.Linear(2, 2, device=device).state_dict(), 'weights')
dist.barrier()
model = Net().to(device)
torch.load('weights')
model.mid.to(1 - rank)
model(x)  # here
"""
    job = script(body, prelude=CUDA, simulate_gpus=2, pause_on="placement")
    assert "`Net` moved" in str(job.wait())
    loaded = str(job.step())
    assert "torch.load put 2 tensors on cuda:0" in loaded
    assert "On rank 1, `torch.load()` is on cuda:0 and belongs on cuda:1" in loaded
    assert "`model.mid` moved from cuda:1 to cuda:0" in str(job.step())
    assert "`model` is about to run, but `model.mid` is on cuda:0 and belongs on cuda:1" in str(job.step())
    assert len(job.placement().problems) == 2
    check(job.step(), "failed", "model-on-wrong-device", [0, 1])
