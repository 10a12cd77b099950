"""Pipelines, distributed checkpoints, threads and sharded models on real ranks. Each test's cells share one job."""

import textwrap

import pytest
from helpers import check, ok

pytestmark = pytest.mark.slow


@pytest.fixture
def runner(cells):
    def start(nproc, setup):
        job = cells(nproc)
        ok(job.run(textwrap.dedent(setup)))

        def run(cell):
            report = job.run(textwrap.dedent(cell))
            if report.status == "hung":
                job.interrupt()
            return report

        return run

    return start


PIPELINE = """
    from torch.distributed import pipelining as pp

    class Layer(nn.Linear):
        after = staticmethod(lambda x: x)
        def forward(self, x):
            return self.after(super().forward(x))

    def build(kind=pp.ScheduleGPipe, microbatches=4, stages=(rank,), count=world):
        global parts, schedule, optimizer
        parts = [nn.Sequential(Layer(2, 2)) for _ in stages]
        made = [pp.PipelineStage(part, stage, count, "cpu") for part, stage in zip(parts, stages)]
        schedule = kind(made if len(made) > 1 else made[0], microbatches, loss_fn=nn.MSELoss())
        optimizer = torch.optim.SGD(nn.ModuleList(parts).parameters(), lr=0.1)

    def train(x=None, y=None):
        x = torch.rand(8, 2) if x is None else x
        optimizer.zero_grad()
        schedule.step(*[x][rank:], target=torch.rand(len(x), 2) if y is None else y)
        optimizer.step()
"""


def test_stages_that_do_not_fit_together(runner):
    run = runner(3, PIPELINE)
    ok(run("build(pp.Schedule1F1B); train(); schedule.eval(*[torch.rand(4, 2)][rank:], target=torch.rand(4, 2))"))
    ok(run("build(pp.ScheduleInterleaved1F1B, 3, (rank, rank + 3), 6); train(torch.rand(6, 2))"))

    def first(cell, rule, ranks, *mentions):
        report = run(cell)
        check(report, report.status, rule, ranks, *mentions)
        assert [finding.rule for finding in report.findings].count(rule) == 1

    first("build(); train(); train(torch.rand(12, 2))", "microbatch-shape", [0], "2nd step", "[3,2]", "[2,2]")
    first("build(); train(); train(torch.rand(4, 2))", "microbatch-shape", [0], "forward of microbatch 0", "drop_last")
    first("build(); train(torch.rand(10, 2))", "microbatch-shape", [0], "microbatch 2", "multiple of `n_microbatches`")
    first("build(); train(); train(torch.rand(3, 2))", "microbatch-shape", [0, 1, 2], "drop_last")
    first(
        "build(microbatches=2 if rank == 1 else 4); train()",
        "schedules-differ",
        [1],
        "2 microbatches on stage 1 (rank 1)",
    )
    first("build(stages=[(1, 0, 2)[rank]]); train()", "schedules-differ", [0, 1], "expects that stage on rank 1")
    first(
        "build(); train()\nif rank: train()\nelse: schedule.eval(torch.rand(8, 2))",
        "schedules-differ",
        [0],
        "eval() on stage 0",
    )
    first(
        """
        build()
        for step in range(3):
            if rank == 2 and step == 1:
                break
            train()
        dist.barrier()
        """,
        "skipped-pipeline-step",
        [2],
        "stage 2 (rank 2) took 1 step",
        "leave the loop after `if rank == 2",
    )
    first(
        "build(); train()\nif rank == 2:\n    dist.all_reduce(torch.ones(1))",
        "stage-only-collective",
        [2],
        "stage 2 (rank 2), the last,",
        "`if rank == 2:`",
    )
    first(
        """
        part = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        schedule = pp.ScheduleGPipe(pp.PipelineStage(part, rank, world, "cpu"), 4, loss_fn=nn.MSELoss())
        train()
        """,
        "stage-only-collective",
        [0, 1, 2],
        "DDP wraps stage 2 (rank 2) in the default group",
        "remove DDP",
    )
    first(
        "build(); train()\nif rank == 1: parts[0][0].after = lambda x: 1 / 0\ntrain()",
        "exception",
        [1],
        "stage 1 (rank 1) raised in the forward of microbatch 0 of its 2nd step: ZeroDivisionError",
    )


@pytest.mark.parametrize("build", ["build()", "build(pp.ScheduleInterleavedZeroBubble, 4, (rank, rank + 2), 4)"])
def test_the_stage_where_a_nan_began(runner, build):
    run = runner(2, PIPELINE)
    start = f"{build}; train(); bad = torch.rand(8, 2); bad[5, 0] = torch.nan\n"
    check(run(start + "train(bad)"), "ok", "non-finite", [0], "stage 0", "2nd step", "forward of microbatch 2", "input")
    check(run(start + "train(y=bad)"), "ok", "non-finite", [1], "forward of microbatch 2", "in the loss")
    cell = start + "if rank == 1: parts[0][0].after = lambda x: {}\ntrain(); train()"
    check(run(cell.format("(-x * x).sqrt()")), "ok", "non-finite", [1], "stage 1", "forward of microbatch 0")
    check(run(cell.format("(0 * x).sqrt()")), "ok", "non-finite", [1], "stage 1", "backward of microbatch 0")
    cell = start + "if rank == 0: parts[0][0].after = lambda x: (0 * x).sqrt()\ntrain(); train()"
    check(run(cell), "ok", "non-finite", [0], "2nd step", "in the backward")


TENSOR_PARALLEL = """
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2,))

    class Gate(nn.Module):
        def forward(self, x):
            return self.apply_to(x)

    def train(fault=lambda x: x * 1, scale=1.0):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8), Gate(), nn.Linear(8, 4))
        model = parallelize_module(net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 5):
            net[1].apply_to = fault if (rank, step) == (1, 3) else lambda x: x * 1
            loss = model(torch.randn(2, 4)).square().mean() * (scale if step == 3 else 1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_the_shard_where_a_nan_began(runner):
    run = runner(2, TENSOR_PARALLEL)
    check(run("train(lambda x: x * torch.nan)"), "ok", "non-finite", [1], "3rd step", "`1`")
    check(run("train(lambda x: x + (0 * x).sqrt())"), "ok", "non-finite", [1], "3rd step", "in the backward")
    check(run("train(scale=torch.nan)"), "ok", "non-finite", [0, 1], "3rd step", "in the loss")


CHECKPOINTS = """
    import threading
    import torch.distributed.checkpoint as dcp
    state = {f"w{rank}": torch.ones(2)}

    class Gated(dcp.FileSystemWriter):
        def set_up_storage_writer(self, *args, **kwargs):
            gate.wait()
            super().set_up_storage_writer(*args, **kwargs)
"""


def test_checkpoints(runner):
    run = runner(2, CHECKPOINTS)
    ok(run("dcp.save(state, checkpoint_id=['one', './one/'][rank]); dcp.load(state, checkpoint_id='one')"))
    ok(run("dcp.save(state, checkpoint_id=f'own{rank}', no_dist=True)"))
    ok(run("dcp.async_save(state, checkpoint_id='two').result(); dist.barrier()"))
    report = run("dcp.load({'w0' if rank == 0 else 'absent': torch.ones(2)}, checkpoint_id='one')")
    check(report, "failed", "checkpoint-error", [1], "Missing key", "Rank 0 raised CheckpointException only because")
    report = run("path = f'ck{rank}'\ndcp.save(state, checkpoint_id=path)\ndcp.load(state, checkpoint_id=path)")
    check(report, "failed", "checkpoint-error", [1], "The paths differ", "ck0", "ck1", "path = f'ck{rank}'")
    report = run("dcp.async_save(state, checkpoint_id='one/.metadata/x').exception()")
    check(report, "ok", "checkpoint-error", [0, 1], "was not written", "dcp.async_save(")


def test_threads_that_share_a_group(runner):
    run = runner(2, CHECKPOINTS)
    save = "gate = threading.Event(); saving = dcp.async_save(state, storage_writer=Gated('ck'), process_group={})\n"
    then = "dist.barrier(); gate.set(); saving.result()"
    ok(run("group = dist.new_group()\n" + save.format("group") + then))
    check(run(save.format(None) + then), "ok", "threads-share-group", [0, 1], "still using", "process_group=group")
    crossing = """
        gate = threading.Event()
        def count():
            gate.wait(); dist.all_reduce(torch.ones(1))
        thread = threading.Thread(target=count); thread.start()
        if rank == 0: gate.set(); thread.join()
        dist.all_reduce(torch.ones(1)); gate.set(); thread.join()
    """
    check(run(crossing), "ok", "threads-share-group", [0, 1], "mixed unrelated values")
    ok(run("it = threading.Thread(target=dist.barrier)\nif rank: it.start(); it.join()\nelse: dist.barrier()"))
    report = run(save.format(None) + "if rank == 0: gate.set(); saving.result()\n" + then)
    check(report, "hung", "threads-share-group", [0, 1], "thread of the async_save", "the main thread on rank 1")


SHARDED = """
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    mesh, x = dist.init_device_mesh("cpu", (world,)), torch.ones(2, 12)

    class Net(nn.Module):
        def __init__(self, run):
            super().__init__()
            self.up, self.down, self.run = nn.Linear(12, 24), nn.Linear(24, 12), run
            self.register_buffer("table", torch.ones(24))
        def forward(self, x):
            return self.run(self, self.up(x))

    def add(module, h):
        return h + module.table
    def split(run, **options):
        return parallelize_module(Net(run), mesh, {"up": ColwiseParallel(**options)})
    def rowwise(run, **options):
        return parallelize_module(Net(run), mesh, {"down": RowwiseParallel(**options)})
    def halved(run):
        return fully_shard(Net(run), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
"""


def test_errors_are_traced_to_the_parallelism_that_caused_them(runner):
    run = runner(2, SHARDED)
    for cell, rule, *mentions in [
        ("split(lambda m, h: h.unflatten(1, (6, 4)))(x)", "split-output", "12 of the 24 output features of `up`"),
        ("split(lambda m, h: h.view(2, -1, 8))(x)", "split-output", "heads a multiple of 2"),
        ("split(lambda m, h: m.down(h))(x)", "split-output", "RowwiseParallel"),
        ("split(lambda m, h: h.view(7, 5))(x)", "exception"),
        ("rowwise(lambda m, h: m.down(h))(x)", "whole-input", "`down` take 12 features", "given all 24"),
        ("rowwise(lambda m, h: m.down(h[:, :5]))(x)", "exception"),
        ("halved(lambda m, h: m.down(add(m, h)))(x)", "uncast-tensor", "possible source is the buffer `table`"),
        ("halved(lambda m, h: h @ m.table)(x)", "uncast-tensor", "the buffer `table` stayed in float32"),
        ("halved(lambda m, h: h @ torch.ones(24))(x)", "uncast-tensor", "`dtype=x.dtype`"),
        ("Net(lambda m, h: h.bfloat16() @ m.table)(x)", "exception"),
        (
            "half = MixedPrecision(torch.bfloat16); net = Net(lambda m, h: h @ m.table)\n"
            "FullyShardedDataParallel(net, device_id=torch.device('cpu'), mixed_precision=half)(x)",
            "uncast-tensor",
            "`table`",
        ),
        ("split(lambda m, h: m.down(h), use_local_output=False)(x)", "mixed-dtensor", "`down.", "parallel plan"),
        (
            "split(lambda m, h: h * m.table, use_local_output=False)(x)",
            "mixed-dtensor",
            "buffer `table`",
            "DTensor `h`",
        ),
        ("split(None).load_state_dict(Net(None).state_dict())", "mixed-dtensor", "set_model_state_dict"),
        (
            "net = split(None)\nfor p in net.parameters(): p.grad = torch.ones_like(p)\n"
            "torch.optim.SGD(net.parameters(), foreach=True).step()",
            "mixed-dtensor",
            "foreach=False",
        ),
    ]:
        check(run(cell), "failed", rule, [0, 1], *mentions)
    ok(run("rowwise(lambda m, h: m.down(h), input_layouts=torch.distributed.tensor.Replicate())(x)"))


def test_tensors_that_to_empty_left_unwritten(runner):
    run = runner(2, SHARDED)
    empty = (
        "with torch.device('meta'): net = Net(lambda m, h: {})\nfully_shard(net, mesh=mesh).to_empty(device='cpu')\n"
    )
    weights = "for p in net.parameters(): p.data.zero_()\n"
    ok(run(empty.format("h") + weights + "net.table.data.zero_(); net(x)"))
    ok(run(empty.format("m.table.copy_(h[0].detach())") + weights + "net(x)"))
    check(run(empty.format("h") + weights + "net(x)"), "ok", "uninitialised", [0, 1], "1 buffer", "`table`")
    report = run(empty.format("h") + "net.up.reset_parameters(); net.table.zero_(); net(x)")
    check(report, "ok", "uninitialised", [0, 1], "2 parameters", "`down.weight`, `down.bias`")
    # The memory stays as to_empty left it.
    unmarked = """
        torch.use_deterministic_algorithms(True)  # which fills new memory with a known value
        net = nn.Linear(12, 1, device="meta").to_empty(device="cpu")
        torch.equal(net.weight.data.view(torch.int32), torch.empty(1, 12).view(torch.int32))
    """
    assert run(unmarked).results == {0: True, 1: True}
