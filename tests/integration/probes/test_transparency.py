"""The probes change no result, and keep none of the user's objects alive."""

import os
import subprocess
from pathlib import Path

from harness import ENVIRONMENT, TORCHRUN, free_port
from helpers import FSDP, ok

TRAIN = """
import hashlib
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
def parallel(net): return parallelize_module(net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
def compiled(net): return torch.compile(DDP(net), backend="aot_eager")
def whole_graph(net): return torch.compile(net, backend="aot_eager", fullgraph=True)
for wrap in (DDP, fsdp1, fsdp2, parallel, compiled, whole_graph):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8)))
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(1 + rank)
    losses = []
    for batch in DataLoader(torch.randn(12, 8), 4, shuffle=True):
        loss = model(batch).square().mean()
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    weights = [(p.to_local() if hasattr(p, "to_local") else p).tolist() for p in model.parameters()]
    with open(f"{sys.argv[1]}{rank}", "a") as file:
        print(hashlib.sha1(repr((losses, weights, torch.rand(1).item())).encode()).hexdigest(), file=file)
dist.barrier()
os._exit(0)
"""


def test_results_are_bitwise_those_of_torchrun(script):
    job = script(FSDP + TRAIN, args=["ours"])
    ok(job.wait())
    assert "distdebug" not in job.logs(0)
    torchrun = [*TORCHRUN, "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, "train.py", "theirs"], env=os.environ | ENVIRONMENT, check=True)
    for rank in range(2):
        assert len(Path(f"ours{rank}").read_text().split()) == 6
        assert Path(f"ours{rank}").read_text() == Path(f"theirs{rank}").read_text()


def test_probes_do_not_keep_the_users_tensors_alive(script):
    body = """
        import weakref
        def main():
            model, big = nn.Linear(1, 1), torch.ones(1)
            alive = weakref.ref(big)
            model(big).detach()
            for name, value in {"a": torch.ones(1)}.items(): dist.all_reduce(value)
            del big
            assert alive() is None
        main()
    """
    ok(script(body).wait())


def test_probes_leave_no_frames_for_the_collector(cells):
    """Those would hold tensors, and on torch 2.9 collecting them wipes a DTensor that is still in use."""
    code = """
import gc, types
gc.collect(); gc.set_debug(gc.DEBUG_SAVEALL)
model = DDP(nn.Linear(1, 1)); optimizer = torch.optim.SGD(model.parameters())
for x in DataLoader(torch.randn(3, 1)): model(x).sum().backward(); optimizer.step(); time.sleep(0.1); dist.all_reduce(x)
gc.collect()
[each.f_code.co_name for each in gc.garbage if isinstance(each, types.FrameType)]
"""
    assert ok(cells().run(code)) == {0: [], 1: []}
