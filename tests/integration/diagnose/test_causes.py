"""A finding gives the real cause, blames all who share it, and has advice that fits."""

from pathlib import Path

import pytest
import torch
from helpers import PRELUDE, check, ok

import distdebug


def test_the_kind_of_op_is_compared_before_all_to_alls_splits(script):
    body = """
        x = torch.ones(4)
        op = dist.all_reduce if rank == 3 else lambda x: dist.all_to_all_single(torch.empty(4), x)
        op(x)
    """
    check(script(body, 4).wait(), "hung", "different-op", [3], "all_reduce where ranks 0-2 called all_to_all")


def test_the_same_mistake_in_two_groups_blames_both_ranks(script):
    body = """
        group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
        if rank < 2:  # here
            dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX, group)  # here
        dist.barrier(group)
    """
    finding = check(script(body, 4).wait(), "hung", "conditional-collective", [0, 1], "and ranks 2-3 did not")
    assert finding.hint == "have every rank make the call."
    assert "only waiting" not in finding.evidence


def test_a_call_into_a_marked_library_is_named_with_its_if(script):
    Path("vendor").mkdir()
    Path("vendor/metrics.py").write_text("import torch\ndef total(x):\n    torch.distributed.all_reduce(x)\n")
    body = """
        from vendor import metrics
        for epoch in range(2):
            for step in range(2):
                dist.barrier()
            if rank == 0:  # here
                metrics.total(torch.ones(1))  # here
    """
    report = script(body, libraries="vendor").wait()
    finding = check(report, "hung", "conditional-collective", [0], "called `metrics.total` at train.py")
    assert {at.file for at in finding.locations} == {"train.py"}
    with pytest.raises(distdebug.UsageError, match=r"there is no .*absent"):
        script(body, libraries=["vendor", "absent"])


def test_an_error_on_a_line_for_one_rank_is_not_compared_with_the_others(script):
    finding = check(script("if rank == 0:\n    {}['key']\ndist.barrier()").wait(), "failed", "exception", [0])
    assert "`if rank == 0:`" in finding.hint and "compare" not in finding.hint


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_float16_is_blamed_only_where_it_is_used(script, dtype):
    body = f"""
        class Root(nn.Linear):
            def forward(self, x): return (super().forward(x) - 100).sqrt()
        model = DDP(Root(2, 2).to(torch.{dtype}))
        model(torch.rand(2, 2, dtype=torch.{dtype})).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    """
    finding = check(script(body).wait(), "ok", "non-finite", [0, 1], "sqrt")
    assert ("float16" in finding.hint) == (dtype == "float16")


def test_a_recv_into_a_larger_buffer_runs_with_a_warning_but_another_dtype_is_held(cells):
    job = cells()
    transfer = "x = torch.zeros(3, dtype={}); dist.recv(x, 0) if rank else dist.send(torch.ones(2), 1); x.tolist()"
    report = job.run(transfer.format("torch.float32"))
    check(report, "ok", "oversized-recv", [0, 1], "float32[2]", "float32[3]")
    assert report.results[1] == [1, 1, 0]
    check(job.run(transfer.format("torch.int32")), "hung", "different-dtype", [0, 1])


def test_ranks_that_train_alone_are_warned_of_although_their_batches_are_shared_memory(script):
    body = """
        model = nn.Linear(2, 2)
        batches = iter(DataLoader(torch.rand(4, 2), num_workers=1))
        batch = next(batches)
        model(batch).sum().backward()
        torch.optim.SGD(model.parameters()).step()  # here
    """
    check(script(body, prelude=PRELUDE).wait(), "ok", "separate-copies", [0, 1], "call init_process_group")


@pytest.mark.parametrize("shared", ["model", "tensor", "queue"])
def test_ranks_that_share_memory_are_no_separate_copies(shared):
    def train(rank, given):
        model = given if isinstance(given, torch.nn.Module) else torch.nn.Linear(2, 2)
        model(torch.rand(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()

    given = {
        "model": lambda: torch.nn.Linear(2, 2).share_memory(),
        "tensor": lambda: torch.zeros(1).share_memory_(),
        "queue": torch.multiprocessing.get_context("spawn").Queue,
    }[shared]()
    ok(distdebug.spawn(train, (given,), 2).wait())
