"""Findings, `compare` and `mesh` on a 2x2 mesh."""

import re

import pytest
from helpers import check, ok
from mesh_programs import ALL, BUGS, CORRECT, SETUP
from watched import watch_program

import distdebug

ON_TWO_RANKS = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
model(torch.ones(3, 2) * rank).sum().backward()  # here
dist.destroy_process_group()
"""


def test_a_2x2_mesh(cells):
    job = cells(4)
    ok(job.run(SETUP))
    for name, (code, (rule, ranks, *words)) in BUGS.items():
        report = job.run(code)
        print(name, report, sep="\n")
        check(report, "ok", rule, ranks, *words)
        assert (len(report.findings), report.notes) == (1, []), report
    for name, code in CORRECT.items():
        print(name)
        ok(report := job.run(code))
        assert report.notes == []

    ok(job.run("hsdp1, hsdp2, model = hybrid(net(rank == 3)), fully_shard(net(rank == 3), mesh=mesh), both(net(tp))"))
    for name in ("hsdp1", "hsdp2", "hsdp2.state_dict()"):
        assert {(*each.reference, *each.ranks) for each in job.compare(name)} == {(1, 3)}
    comparison = job.compare("model")
    assert {each.name for each in comparison} == {"0.weight", "0.bias"}
    assert "Sharded, and so not compared: 3 tensors (1.weight, 1.bias, 3.weight)" in str(comparison)

    ok(job.run("model(data).sum().backward(); table = distribute_tensor(data, mesh, [Replicate(), Shard(1)])"))
    shown = re.sub(" +", " ", "\n".join(str(job.mesh(name)) for name in ("", "table", "model.1.weight", "hsdp1.1.w")))
    print(shown)
    for line in (
        "dp=1 2 3",
        "model.0.weight float32[8,8] dp: Shard(0), tp: a copy (not in the plan)",
        "model.3 forward all_reduce tp DTensor float32[24,8]",
        "model.1 backward all_reduce tp DTensor",
        "model backward reduce_scatter dp FSDP",
        "ranks 1, 3 [0:24, 4:8]",
        "rank 2 [4:8, 0:8]",
        "ranks 1, 3 flat [104:128]",
    ):
        assert line in shown

    # A group keeps its dimension's name when an interrupt rebuilds it.
    for _ in range(2):
        report = job.run("train(split(net()), batches(dp, 4 + (rank == 1), 8))")
        check(report, "hung", "different-shape", [0, 1], "in the tp group of ranks 0-1", "[5, 8]", "`model.3`")
        job.interrupt()
    report = job.run("if dp == 0: dist.all_reduce(data, group=mesh.get_group('dp'))")
    assert "ranks 0-1 reached all_reduce" in str(report) and "in their dp groups" in str(report), report
    assert "The dp group of ranks 1, 3" in str(job.collectives())
    job.interrupt()

    report = job.run("train(both(net()), batches(dp)[: 2 + dp])\ndist.barrier()")
    check(report, "hung", "uneven-loop", ALL, "ranks 0-1 came to", "less often than ranks 2-3")
    job.interrupt()
    report = job.run("dist.broadcast(data, 0, mesh.get_group('tp'))")
    check(report, "failed", "rank-outside-group", [2, 3], "the tp group of ranks 2-3")
    assert "On rank 3" not in str(report)


@pytest.mark.slow
def test_a_mesh_under_watch():
    job = watch_program(f"init(rank)\n{ON_TWO_RANKS}")
    check(job.wait(), "ok", "different-batches", [0, 1], "the default group (tp)")


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_mesh_under_record(cluster):
    for rank in cluster(ON_TWO_RANKS):
        rank.communicate()
    job = distdebug.load("out")
    check(job.report(), "ok", "different-batches", [0, 1], "the default group (tp)")
    assert "rank 1  [2:4, 0:2]" in str(job.mesh("0.weight"))
