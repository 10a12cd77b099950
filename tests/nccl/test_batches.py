"""Batched and coalesced ops, which torch only notes at first, and issues together at the end of the batch."""

from gpu import hung, verdict
from helpers import ok


def test_a_batch_is_quiet_when_it_has_to_wait_for_nccl_to_start(script):
    body = """
        dist.init_process_group("nccl")
        assert ring() == 1 - rank
        dist.destroy_process_group()
    """
    ok(verdict(script(body, env={"STANDIN_INIT_MS": 2000})))


def test_coalesced_collectives_are_quiet(script):
    job = script("""
        dist.init_process_group("nccl")
        tensors = [gpu(1), gpu(2, 2)]
        with dist._coalescing_manager(device=device, async_ops=True) as works:
            for tensor in tensors:
                dist.all_reduce(tensor)
        works.wait()
        assert [tensor.tolist() for tensor in tensors] == [[2], [4, 4]]
        dist.destroy_process_group()
    """)
    ok(verdict(job))


def test_a_batched_recv_from_a_finished_rank_is_a_hang(script):
    body = """
        dist.init_process_group("nccl")
        total(); ring(); ready()
        if rank == 0:
            batch((dist.irecv, gpu(0), 1))
            torch.cuda.synchronize()
    """
    hung(verdict(script(body)))


def test_a_first_batch_that_leaves_a_rank_out_is_explained_and_can_be_interrupted(cells):
    job = cells(setup="", nproc=3)
    report = job.run("if rank < 2: batch((dist.irecv if rank else dist.isend, gpu(0), 1 - rank))", timeout=10)
    assert hung(report).ranks == [2], report
    assert job.interrupt().status == "interrupted"
    assert ok(job.run("total(), ring()", timeout=30)) == {0: (3, 2), 1: (3, 0), 2: (3, 1)}


def test_a_ring_in_which_one_rank_sends_the_wrong_way(script):
    body = """
        dist.init_process_group("nccl")
        total(); ring(); ready()
        step, got = -1 if rank == 1 else 1, gpu(0)
        batch((dist.isend, gpu(0), (rank + step) % world), (dist.irecv, got, (rank - 1) % world))
        got.item()
    """
    finding = hung(verdict(script(body, nproc=3)))
    assert 1 in finding.ranks and "check the peers" in finding.hint


def test_a_batch_with_a_buffer_of_the_wrong_size(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ring(); ready()
        batch((dist.isend, gpu(0, 4), 1 - rank), (dist.irecv, gpu(0, 4 + rank), 1 - rank))
        torch.cuda.synchronize()
    """)
    hung(verdict(job), "different-shape")


def test_a_send_outside_a_batch_never_meets_a_recv_in_one(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ready()
        dist.send(gpu(0), 1) if rank == 0 else batch((dist.irecv, gpu(0), 0))
        torch.cuda.synchronize()
    """)
    assert "at both ends" in hung(verdict(job), "wait-cycle").hint


def test_an_interrupt_says_that_a_batch_which_was_connecting_needs_a_restart(cells):
    job = cells()
    hung(job.run("batch((dist.irecv, gpu(0), 1 - rank))", timeout=10))
    assert "job.restart()" in str(job.interrupt())
