"""Flight Recorder dumps, as ProcessGroupNCCL writes them under plain torchrun."""

import textwrap
from pathlib import Path

from gpu import passes_under_torchrun

import distdebug

START = """
def settle():
    torch.cuda.synchronize()
    dist.group.WORLD._wait_for_pending_works()  # it is the watchdog that marks an op as completed

def dump():
    pathlib.Path(f"dumps/nccl_trace_rank_{rank}").write_bytes(torch._C._distributed_c10d._dump_nccl_trace())
    signal(f"dumped{rank}"); wait_for(f"dumped{1 - rank}")
    os._exit(0)

dist.init_process_group("nccl")
total()
"""


def report_on_dumps(body):
    Path("dumps").mkdir()
    passes_under_torchrun(START + textwrap.dedent(body), env={"TORCH_FR_BUFFER_SIZE": "2000"})
    return distdebug.load("dumps").report()


def test_correct_coalesced_ops_are_quiet():
    report = report_on_dumps("""
        dist.all_gather([gpu(0, 2), gpu(0, 3)], gpu(1, 2 + rank))  # uneven sizes make it coalesced broadcasts
        ring(); ring()
        total(); settle(); dump()
    """)
    assert not report.findings, report


def test_a_correct_scatter_is_quiet():
    report = report_on_dumps("""
        dist.scatter(gpu(0, 4), [gpu(1, 4), gpu(2, 4)] if rank == 0 else None, src=0)
        total(); settle(); dump()
    """)
    assert not report.findings, report


def test_a_batched_recv_that_nobody_sends_to_is_found():
    report = report_on_dumps("""
        ring(); settle()
        if rank == 0:
            batch((dist.isend, gpu(0), 1), (dist.irecv, gpu(0), 1))
        else:
            batch((dist.irecv, gpu(0), 0)); settle()
        dump()
    """)
    assert any("waited in recv" in finding.summary for finding in report.findings), report


def test_an_extra_ddp_step_is_put_down_to_ddp():
    report = report_on_dumps("""
        model, x = DDP(nn.Linear(2, 2).to(device)), gpu(1, 2)
        for step in range(3):
            model(x).sum().backward()
        settle()
        if rank == 0:
            model(x).sum().backward()
        dump()
    """)
    assert report.findings, report
    assert "DDP" in str(report.findings[0]), report
