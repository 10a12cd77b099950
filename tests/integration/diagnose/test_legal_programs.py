"""Correct programs that look suspicious neither block nor alarm, and compute what they do without distdebug."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import ENVIRONMENT, TORCHRUN, free_port
from helpers import FSDP, ok

LEGAL = {
    "async ops in opposite orders": """
        groups = [dist.new_group(), dist.new_group()][:: -1 if rank else 1]
        works = [dist.all_reduce(torch.ones(2), group=group, async_op=True) for group in groups]
        time.sleep(0.3 * rank)
        for work in works: work.wait()
    """,
    "an async op across a transfer": """
        if rank == 0:
            work = dist.barrier(async_op=True); time.sleep(0.4); dist.send(torch.ones(1), 1); work.wait()
        else:
            if rank == 1: dist.recv(torch.ones(1), 0)
            dist.barrier()
    """,
    "roles on different lines": """
        for step in range(3):
            if rank == step: dist.broadcast(torch.ones(2), step)
            else: dist.broadcast(torch.empty(1, 2), step)
            if rank: dist.all_reduce(torch.ones(1))
            else: dist.all_reduce(torch.rand(1))
    """,
    "a placeholder where there is no data": """
        for step in range(3):
            if (rank, step) == (1, 2):
                dist.all_reduce(torch.zeros(1))
                continue
            dist.all_reduce(torch.ones(1))
    """,
    "a flag that says when a rank is done": """
        def run():
            for step in range(3 + rank):
                going = torch.ones(1); dist.all_reduce(going)
                if going < world: return
            dist.all_reduce(torch.tensor([0.0]))
        run()
    """,
    "a loop over each rank's own keys": """
        for name, value in {f"file{rank}{n}": torch.ones(1) for n in range(2)}.items(): dist.all_reduce(value)
    """,
    "join": """
        model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), find_unused_parameters=True)
        with model.join():
            for batch in DataLoader(torch.rand(4 + 2 * rank, 2), 2): model(batch).sum().backward()
    """,
    "uneven all_to_all": """
        out = torch.empty(6, 2)
        dist.all_to_all_single(out, torch.ones(3 * (rank + 1), 2), [1, 2, 3], [rank + 1] * 3)
    """,
    "recv from any source": """
        if rank == 0:
            time.sleep(0.3)
            dist.recv(torch.ones(1)); dist.recv(torch.ones(1)); dist.recv(torch.ones(5), 1)
        else:
            time.sleep(0.3 * rank); dist.send(torch.ones(1), 0)
        if rank == 1:
            time.sleep(0.8); dist.send(torch.ones(5), 0)
        dist.barrier()
    """,
    "a thread that sends while the main one waits": """
        import threading
        def later():
            time.sleep(0.6); dist.send(torch.ones(1), (rank + 1) % world)
        threading.Thread(target=later).start()
        dist.recv(torch.ones(1), (rank - 1) % world)
    """,
    "a wait with a timeout that is caught": """
        import datetime
        if rank == 0:
            try: dist.irecv(torch.ones(1), 1).wait(datetime.timedelta(seconds=0.6))
            except RuntimeError: pass
    """,
    "groups of one, and groups made only by their members": """
        dist.barrier(dist.new_group([rank]))
        if rank: dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))
    """,
    "objects, sparse tensors and rooted ops": """
        dist.all_gather_object([None] * world, "x" * rank)
        dist.broadcast_object_list([list(range(rank))], 1)
        dist.gather_object(rank, None if rank else [None] * world)
        dist.scatter(torch.ones(2), [torch.ones(2)] * world if rank == 2 else None, src=2)
        dist.reduce(torch.ones(2), 1)
        dist.all_reduce(torch.eye(3)[rank].to_sparse())
        dist.monitored_barrier()
        send = dist.P2POp(dist.isend, torch.ones(1), (rank + 1) % world)
        ops = [send, dist.P2POp(dist.irecv, torch.ones(1), (rank - 1) % world)]
        for work in dist.batch_isend_irecv(ops): work.wait()
    """,
    "a world of its own": """
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1 + rank))
    """,
    "TorchScript": """
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        for model in (torch.jit.script(net), torch.jit.trace(net, torch.rand(3, 2)), DDP(torch.jit.script(net))):
            model(torch.rand(3, 2)).sum().backward()
    """,
    "a timer that sends later": """
        import threading
        threading.Timer(0.6, dist.send, (torch.ones(1), (rank + 1) % world)).start()
        dist.recv(torch.ones(1), (rank - 1) % world)
    """,
    "data moved as bytes": """
        dist.broadcast(torch.empty(8, dtype=torch.uint8) if rank else torch.ones(2), 0)
    """,
    "a fork and a pool": """
        import multiprocessing
        with multiprocessing.Pool(1) as pool: assert pool.map(abs, [-1]) == [1]
        if (child := os.fork()) == 0: sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        dist.barrier()
    """,
}


@pytest.mark.parametrize("name", LEGAL)
def test_quiet(script, name):
    report = script(LEGAL[name], 3).wait()
    ok(report)
    assert not any("probe" in note for note in report.notes)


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
