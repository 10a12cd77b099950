"""Under NCCL the host runs ahead of its ops. These hangs are found all the same, with no `hang_timeout`."""

import pytest
from gpu import PATIENCE, hung, verdict
from helpers import ok

UNMATCHED = "if rank == 0: dist.all_reduce(gpu(100))"


@pytest.mark.xfail(strict=True, reason="a cell ends when the host returns")
def test_a_cell_is_not_over_until_its_ops_are(cells):
    hung(cells().run(UNMATCHED, timeout=PATIENCE))


@pytest.mark.xfail(strict=True, reason="a cell ends when the host returns")
def test_a_leftover_op_does_not_pair_with_the_next_cell(cells):
    job = cells()
    job.run(UNMATCHED, timeout=PATIENCE)
    assert ok(job.run("total(1)", timeout=PATIENCE)) == {0: 2, 1: 2}


@pytest.mark.xfail(strict=True, reason="a host that waits for its GPU is not seen")
def test_groups_used_in_opposite_orders_are_a_cycle(script):
    job = script("""
        dist.init_process_group("nccl")
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        total(group=groups[0]); total(group=groups[1]); ready()
        for group in groups if rank == 0 else reversed(groups):
            total(group=group)
    """)
    hung(verdict(job), "wait-cycle", ranks=[0, 1])


@pytest.mark.xfail(strict=True, reason="a host that waits for its GPU is not seen")
def test_two_ranks_that_recv_before_they_send_are_a_cycle(script):
    job = script("""
        dist.init_process_group("nccl")
        x = gpu(1)
        for op in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
            op(x, 1 - rank)
        x.item(); ready()
        dist.recv(x, 1 - rank)
        x.item()
        dist.send(x, 1 - rank)
    """)
    hung(verdict(job), "wait-cycle", ranks=[0, 1])


@pytest.mark.xfail(strict=True, reason="a host in destroy_process_group is not seen")
def test_an_op_whose_peer_is_in_destroy_process_group(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ready()
        for step in range(3 if rank == 0 else 2):
            total()
        dist.destroy_process_group()
    """)
    hung(verdict(job))


def test_a_host_that_waits_for_a_slow_peer_is_not_hung(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ready()
        if rank == 1:
            torch.cuda._sleep(3 * 10**9)
        assert total() == 2
        dist.destroy_process_group()
    """)
    ok(verdict(job))


@pytest.mark.xfail(strict=True, reason="there is no default hang_timeout")
def test_the_timeout_of_the_group_is_the_default_hang_timeout(script):
    job = script("""
        dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=4))
        total(); ready()
        if rank == 1:
            threading.Event().wait()
        total()
    """)
    hung(verdict(job), "stuck", "timed-out", ranks=[1])
    assert job.eval("rank") == {0: 0, 1: 1}
