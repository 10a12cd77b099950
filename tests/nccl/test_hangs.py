"""Under NCCL the host runs ahead of its ops. These hangs are found all the same, with no `hang_timeout`."""

import pytest
from gpu import PATIENCE, hung, needs_two_gpus, verdict
from helpers import ok

UNMATCHED = "if rank == 0: dist.all_reduce(gpu(100))"


def test_a_cell_is_not_over_until_its_ops_are(cells):
    hung(cells().run(UNMATCHED, timeout=PATIENCE))


def test_a_leftover_op_does_not_pair_with_the_next_cell(cells):
    job = cells()
    job.run(UNMATCHED, timeout=PATIENCE)
    assert ok(job.run("total(1)", timeout=PATIENCE)) == {0: 2, 1: 2}


def test_groups_used_in_opposite_orders_are_a_cycle(script):
    job = script("""
        dist.init_process_group("nccl")
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        total(group=groups[0]); total(group=groups[1]); ready()
        for group in groups if rank == 0 else reversed(groups):
            total(group=group)
    """)
    hung(verdict(job), "wait-cycle", ranks=[0, 1])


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


def test_ops_that_are_all_issued_but_queued_in_opposite_orders_are_a_cycle(script):
    job = script("""
        dist.init_process_group("nccl")
        groups, x = [dist.new_group([0, 1]), dist.new_group([0, 1])], gpu(1)
        total(group=groups[0]); total(group=groups[1]); ready()
        for group in groups if rank == 0 else reversed(groups):
            dist.all_reduce(x, group=group)
        if x:
            print("reduced")
    """)
    hung(verdict(job), "wait-cycle", ranks=[0, 1])


def test_an_irecv_before_an_isend_on_both_ranks_is_a_cycle(script):
    job = script("""
        dist.init_process_group("nccl")
        x, y = gpu(1, 2**22), gpu(2, 2**22)
        for op in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
            op(x, 1 - rank)
        torch.cuda.synchronize(); ready()
        for work in [dist.irecv(x, 1 - rank), dist.isend(y, 1 - rank)]:
            work.wait()
        x.cpu()
    """)
    assert "batch_isend_irecv" in hung(verdict(job), "wait-cycle", ranks=[0, 1]).hint


def test_async_ops_in_opposite_orders_are_no_cycle_while_the_hosts_wait_for_long_kernels(script):
    job = script("""
        dist.init_process_group("nccl")
        groups, x, y = [dist.new_group([0, 1]), dist.new_group([0, 1])], gpu(1), gpu(1)
        total(group=groups[0]); total(group=groups[1]); ready()
        first = dist.all_reduce(x, group=groups[rank], async_op=True)
        torch.cuda._sleep(10**9)
        y.item()
        dist.all_reduce(y, group=groups[1 - rank], async_op=True).wait()
        torch.cuda._sleep(10**9)
        first.wait()
        assert (x.item(), y.item()) == (2, 2)
    """)
    ok(verdict(job))


@pytest.mark.parametrize("streams", ["side, default", "default, side"])
def test_a_host_that_waits_for_one_stream_does_not_wait_for_an_op_on_another(script, streams):
    job = script(f"""
        dist.init_process_group("nccl")
        groups, x, y = [dist.new_group([0, 1]), dist.new_group([0, 1])], gpu(1), gpu(1)
        total(group=groups[0]); total(group=groups[1]); ready()
        default, side = torch.cuda.current_stream(), torch.cuda.Stream()
        first, second = {streams}
        with torch.cuda.stream(first):
            dist.all_reduce(x, group=groups[rank])
        with torch.cuda.stream(second):
            torch.cuda._sleep(10**9)
            y.item()
            dist.all_reduce(y, group=groups[1 - rank])
        torch.cuda.synchronize()
    """)
    ok(verdict(job))


def test_a_rank_in_destroy_process_group_with_ddp_s_ops_still_followed_can_be_inspected(script):
    job = script("""
        dist.init_process_group("nccl")
        model = DDP(nn.Linear(1, 1).to(device)); ready()
        for step in range(4 + 2 * rank):
            x = torch.ones(1).to(device)
            model(x).sum().backward()
        dist.destroy_process_group()
    """)
    hung(verdict(job))
    assert job.eval("step")[0] == 3


def test_a_rank_that_saves_a_tensor_behind_an_unmatched_op(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); x = gpu(1); ready()
        if rank == 0:
            dist.all_reduce(x)
            torch.save(x, "x.pt")
        dist.destroy_process_group()
    """)
    hung(verdict(job))


def test_a_host_that_only_sleeps_may_still_issue_on_another_stream(script):
    job = script("""
        dist.init_process_group("nccl")
        groups, x, y = [dist.new_group([0, 1]), dist.new_group([0, 1])], gpu(1), gpu(1)
        total(group=groups[0]); total(group=groups[1]); ready()
        dist.all_reduce(x, group=groups[rank])
        time.sleep(1)  # long enough for a wrong verdict
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(y, group=groups[1 - rank])
        torch.cuda.synchronize()
    """)
    ok(verdict(job))


def test_an_exception_behind_a_destroy_process_group_that_waits_is_shown(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ready()
        try:
            assert rank == 0, "bad shard"
            total()
        finally:
            dist.destroy_process_group()
    """)
    report = verdict(job)
    assert (report.status, report.findings[0].ranks) == ("failed", [1]) and "bad shard" in str(report), report


@needs_two_gpus
def test_a_rank_that_changes_its_gpu_within_a_group(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ready()
        dist.all_reduce(torch.ones(1).to("cuda:0"))
    """)
    assert "had used cuda:1" in hung(verdict(job), "different-gpu", ranks=[1]).summary
