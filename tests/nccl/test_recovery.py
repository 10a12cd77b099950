"""An interrupt aborts NCCL's communicators, and the ranks go on with new ones."""

from gpu import PATIENCE, hung
from helpers import ok

LONE_OP = "if rank == 0: total(100)"


def hang_and_interrupt(job, code):
    hung(job.run(code, timeout=PATIENCE))
    report = job.interrupt()
    assert report.status == "interrupted", report
    assert all(finding.rule != "cannot-interrupt" for finding in report.findings), report
    return report


def gives(job, code):
    return ok(job.run(code, timeout=3 * PATIENCE))


def test_after_a_failed_cell(cells):
    job = cells()
    assert job.run("total(100); assert rank; total(100)", timeout=PATIENCE).status == "failed"
    assert gives(job, "total()") == {0: 2, 1: 2}


def test_a_rank_that_waits_for_its_gpu(cells):
    job = cells()
    hang_and_interrupt(job, LONE_OP)
    assert gives(job, "total()") == {0: 2, 1: 2}


def test_an_op_queued_behind_that_of_another_group(cells):
    """Aborting one communicator waits for the other's kernel, so they have to be aborted together."""
    job = cells("other = dist.new_group([0, 1]); total(); total(group=other)")
    hang_and_interrupt(job, "if rank == 0: x = gpu(100); dist.all_reduce(x, group=other); dist.all_reduce(x); x.item()")
    assert gives(job, "total() + total(group=other)") == {0: 4, 1: 4}


def test_a_first_collective_in_which_nccl_is_still_starting(cells):
    job = cells(setup="")
    hang_and_interrupt(job, LONE_OP)
    assert gives(job, "total()") == {0: 2, 1: 2}


def test_new_group_works_afterwards(cells):
    job = cells()
    hang_and_interrupt(job, LONE_OP)
    assert gives(job, "total(group=dist.new_group([0, 1]))") == {0: 2, 1: 2}


def test_new_group_works_afterwards_when_torch_splits_it_from_the_default_group(cells):
    job = cells('dist.init_process_group("nccl", device_id=device); total()')
    hang_and_interrupt(job, LONE_OP)
    assert gives(job, "total(group=dist.new_group([0, 1]))") == {0: 2, 1: 2}


def test_a_step_queued_behind_the_aborted_op_is_prevented_or_reported(cells):
    job = cells("""
        class Assign(torch.optim.Optimizer):  # its step is a copy, which the stand-in carries out too
            def step(self):
                weight.data.copy_(weight.grad)

        weight = nn.Parameter(gpu(0))
        weight.grad = gpu(100)
        optimizer = Assign([weight], {})
        total()
    """)
    report = hang_and_interrupt(job, "if rank == 0: dist.all_reduce(weight.grad); optimizer.step(); weight.item()")
    prevented = gives(job, "weight.item()")[0] == 0
    assert prevented or any("optimizer" in note for note in report.notes), report
