"""Batched and coalesced ops, which torch only notes at first, and issues together at the end of the batch."""

import pytest
from gpu import hung, verdict
from helpers import ok


@pytest.mark.xfail(strict=True, reason="a batch is taken for a blocking send")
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


@pytest.mark.xfail(strict=True, reason="the batch's Work is not followed")
def test_a_batched_recv_from_a_finished_rank_is_a_hang(script):
    body = """
        dist.init_process_group("nccl")
        total(); ring(); ready()
        if rank == 0:
            batch((dist.irecv, gpu(0), 1))
            torch.cuda.synchronize()
    """
    hung(verdict(script(body, hang_timeout=3)))
