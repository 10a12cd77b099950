"""`cuda:0` on two nodes is two GPUs."""

from made_up import MadeUpJob

from distdebug.recording import events as ev


def two_nodes_of_two(used, gpus_on_a_node=4):
    """`used` gives each rank's GPUs."""
    job = MadeUpJob(4, "nccl")
    for rank, indices in enumerate(used):
        job.add(rank, ev.Started(1, "", node="ab"[rank // 2], local_rank=rank % 2))
        uses = tuple(ev.GpuUse(f"cuda:{index}", 2**20) for index in indices)
        job.add(rank, ev.UsedGpus(uses, f"cuda:{rank % 2}", gpus_on_a_node, chosen=True))
    return job


def test_ranks_on_different_nodes_do_not_share_a_gpu():
    assert two_nodes_of_two([[0], [1], [0], [1]]).finish().verdict() == ("ok", [])


def test_a_foreign_gpu_is_found_on_any_node_and_its_owner_is_on_that_node():
    job = two_nodes_of_two([[0], [1], [0], [0, 1]], gpus_on_a_node=2).finish()
    assert job.verdict() == ("ok", [("memory-on-another-gpu", [3])])
    assert "rank 2's GPU" in job.assess().findings[0].summary


def test_nccls_refusal_blames_by_local_rank():
    job = two_nodes_of_two([[0], [1], [0], [0]], gpus_on_a_node=2)
    for rank in job.ranks:
        job.issue(rank, "all_reduce", wait=None)
    for rank in (2, 3):
        job.add(rank, ev.Failed(1, ev.Error("DistBackendError", "Duplicate GPU detected : rank 2 and rank 3")))
    finding = job.assess().findings[0]
    assert (finding.rule, finding.ranks) == ("shared-gpu", [3])
    assert finding.summary.startswith("ranks 2-3 are on cuda:0") and "fewer GPUs" not in finding.evidence
