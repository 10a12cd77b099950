"""A probe that does not fit the installed torch turns itself off, and does nothing else."""

from pathlib import Path

import pytest
from helpers import GLOO, check, ok

import distdebug

TRAIN = """
model = DDP(nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in DataLoader(torch.ones(3, 1) * rank):
    model(x).sum().backward()
    optimizer.step()
print("trained")
"""
# Each runs as the interpreter starts, and takes away something private that only distdebug needs.
MOVED = {
    "at import": ("import torch; del torch._C._dispatch_keyset_full_after", "collectives"),
    "at install": ("import torch; del torch._C.Future.wait", "waits"),
    "in a call": (
        "import torch; torch.utils.data.dataloader._BaseDataLoaderIter._distdebug_epoch = property()",
        "DataLoader",
    ),
    "in a hook": ("import torch; del torch._C._current_graph_task_id", "steps"),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("hook" in name)) for name in MOVED])
def test_a_recorded_job_survives_a_private_name_that_has_moved(cluster, name, workspace):
    code, probe = MOVED[name]
    Path("moved.py").write_text(code)
    command = ("-c", "import moved; from distdebug.cli import main; main()", "record", "--out", "out", "train.py")
    (process,) = cluster(TRAIN + "dist.destroy_process_group()", nproc=1, command=command)
    output = process.communicate()[0]
    assert process.returncode == 0 and "trained" in output, output
    assert any(f"The {probe} probe failed and is off" in note for note in distdebug.load("out").report().notes)


def test_the_other_probes_go_on_and_every_later_cell_is_told(cells):
    job = cells()
    job.run("import distdebug.probes.process.imports as i; i.sys = None")
    report = job.run("if rank: dist.barrier()")
    check(report, "hung", "conditional-collective", [0, 1])
    assert any("The imports probe failed" in note for note in report.notes), report
    assert any("The imports probe failed" in note for note in job.run("1").notes)


def test_an_exception_from_a_signal_handler_is_the_jobs_even_inside_a_probe(script):
    body = """
        import signal
        from distdebug.probes.training.steps import Steps
        def expire(*_): raise TimeoutError("the step took too long")
        signal.signal(signal.SIGALRM, expire)
        Steps.record = lambda *_: signal.raise_signal(signal.SIGALRM)
        try: torch.ones(1, requires_grad=True).backward()
        except TimeoutError: print("caught")
    """
    job = script(body, 1, prelude=GLOO)
    report = job.wait()
    ok(report)
    assert "caught" in job.logs(0) and not report.notes
