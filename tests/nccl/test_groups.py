"""Every group is watched, however it was made. If one cannot be, the report says so."""

import re

import pytest
from gpu import PATIENCE, hung, verdict


def test_a_mismatch_in_the_default_group(script):
    job = script("""
        dist.init_process_group("nccl")
        total(); ready()
        dist.all_reduce(gpu(1, 4 + rank))
        torch.cuda.synchronize()
    """)
    hung(verdict(job), "different-shape")


def test_a_mismatch_in_a_split_group(script):
    job = script("""
        dist.init_process_group("nccl", device_id=device)
        pair = dist.split_group(split_ranks=[[0, 1]])
        total(group=pair); ready()
        dist.all_reduce(gpu(1, 4 + rank), group=pair)
        torch.cuda.synchronize()
    """)
    hung(verdict(job), "different-shape")


def test_a_mismatch_in_a_mesh_that_is_split_from_an_eager_communicator(script):
    body = """
        dist.init_process_group("nccl", device_id=device)
        mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        total(group=mesh.get_group("tp")); ready()
        dist.all_reduce(gpu(1, 5 if rank == 3 else 4), group=mesh.get_group("tp"))
        torch.cuda.synchronize()
    """
    job = script(body, nproc=4)
    hung(report := verdict(job), "different-shape")
    assert "the tp group of ranks 2-3" in str(report)
    assert "dp=2 x tp=2" in str(job.mesh())


OWN_BACKEND = """
store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
group = backend = dist.ProcessGroupNCCL(store, rank, world)
"""
# As inference servers do, to keep a group out of torch.distributed's global state.
OWN_GROUP = f"""{OWN_BACKEND}
group = dist.ProcessGroup(store, rank, world)
group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
group._register_backend(device, dist.ProcessGroup.BackendType.NCCL, backend)
"""


@pytest.mark.parametrize(
    "setup",
    ["group = dist.group.WORLD._get_backend(device)", OWN_BACKEND, OWN_GROUP],
    ids=["the default group's backend", "a backend made by hand", "a group made by hand"],
)
def test_ops_outside_the_known_groups_are_recorded_or_admitted(cells, setup):
    job = cells(setup)
    report = job.run("x = gpu(1, 7); group.allreduce([x]).wait(); x.tolist()[0]", timeout=3 * PATIENCE)
    assert report.results == {0: 2, 1: 2}, report
    recorded = any(op.op == "all_reduce" for op in job.collectives())
    admitted = any(re.search(r"(not|un) ?(be )?(see|watch|record)", note) for note in report.notes)
    assert recorded or admitted, report
