import pytest
from helpers import FSDP, eventually, ok

import distdebug
from distdebug.launcher import stacks

HANG = """
def exchange(size):
    dist.all_reduce(torch.ones(size))
def main():
    batch = torch.ones(3 if rank == 2 else 4)
    loader = iter(DataLoader(range(9), num_workers=1))
    for step in range(20):
        dist.barrier()
        dist.broadcast(torch.ones(2), 0)
    exchange(len(batch))
main()
"""


@pytest.fixture
def hung(script):
    job = script(HANG, 3)
    assert job.wait().status == "hung"
    return job


def test_eval_sees_the_blocked_frame_and_its_callers_and_marks_the_odd_rank(hung):
    assert hung.eval("size") == {0: 4, 1: 4, 2: 3}
    shapes = hung.eval("[tuple(batch.shape) for _ in range(1)][0]")
    assert str(shapes).splitlines()[1:] == ["   ranks 0-1  (4,)", "*  rank 2     (3,)"]


def test_eval_tells_apart_tensors_that_print_alike(cells):
    assert "not shown" in str(cells().eval("torch.ones(2) / 3 + rank * 1e-6"))


def test_eval_escapes_html_and_reports_errors_by_rank(cells):
    values = cells().eval("'<b>' * (1 // rank)")
    assert "ZeroDivisionError" in repr(values[0])
    assert values[1] == "<b>"
    assert "&lt;b&gt;" in values._repr_html_()


def test_eval_refuses_collectives_and_leaves_no_trace(cells):
    job = cells()
    assert "cannot issue collectives" in repr(job.eval("dist.barrier()", 0)[0])
    ok(job.run("dist.barrier()"))


def test_eval_has_a_time_limit(cells):
    job = cells()
    assert "no result within" in repr(job.eval("time.sleep(600)", timeout=0.2)[0])
    assert job.eval("rank") == {0: 0, 1: 1}


def test_a_rank_that_holds_the_gil_is_said_to_and_still_has_a_stack(cells):
    job = cells()
    job.run("import ctypes\nif rank: ctypes.PyDLL(None).sleep(600)", timeout=0)
    eventually(lambda: "holds the GIL" in repr(job.eval("rank", timeout=0.2)[1]))
    assert "PyDLL(None).sleep(600)" in str(job.stacks())


def test_stacks_fold_and_begin_with_the_users_line_and_include_workers(hung):
    text = str(hung.stacks())
    assert "dist.all_reduce(torch.ones(size))" in text.splitlines()[1]
    assert "ranks 0-2, DataLoader worker" in text
    assert "distdebug" not in text
    assert text.count("in exchange") <= 2  # those that issued the op, and those that were held


def test_native_frames_on_request(script):
    job = script("if rank: dist.barrier()")
    job.wait()
    assert "c10d::" in str(job.stacks(native=True))
    assert "c10d::" not in str(job.stacks())


def test_without_ptrace_the_ranks_give_their_own_stacks(hung, monkeypatch):
    def forbidden(pid, **options):
        raise stacks.SpyError("Permission denied")

    monkeypatch.setattr(stacks, "dump", forbidden)
    taken = hung.stacks()
    assert "in exchange" in str(taken)
    assert "py-spy could not read" in taken.notes[0]


def test_collectives_fold_repeats_and_mark_the_divergence(hung):
    text = str(hung.collectives())
    assert "those 2 again, 19 more times" in text
    (marked,) = [line for line in text.splitlines() if line.startswith("*")]
    assert "#41" in marked
    assert "float32[3]" in marked
    assert "float32[4]" in marked
    hung.close()
    loaded = distdebug.load(hung.path)
    assert str(loaded.collectives()) == text
    assert "in exchange" in str(loaded.stacks())


def test_collectives_of_ddp_and_fsdp_say_what_they_are_for(script):
    job = script(
        FSDP
        + "model = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))\n"
        + "model(torch.rand(3, 2)).sum().backward()\n"
        + "sharded = fsdp2(nn.Sequential(nn.Sequential(fsdp2(nn.Linear(2, 2)))))\n"
        + "sharded(torch.rand(2)).sum().backward()\n"
        + "dist.reduce(torch.ones(2, 3, dtype=torch.int32), 1, dist.ReduceOp.MAX)"
    )
    ok(job.wait())
    ops = [op for op in job.collectives() if op.rank == 0]
    wanted = {
        "DDP setup",
        "DDP buffer broadcast",
        "DDP gradients",
        "FSDP all-gather of 0.0",
        "FSDP reduce-scatter of 0.0",
    }
    assert wanted <= {op.purpose for op in ops}
    assert [op.seq for op in ops] == list(range(1, len(ops) + 1))
    assert all(op.start <= op.end and op.stack[0].file == "train.py" for op in ops)
    last = ops[-1]
    assert (last.op, last.shapes, last.dtype, last.root, last.reduce) == ("reduce", ((2, 3),), "int32", 1, "MAX")


@pytest.mark.parametrize("options", [{}, {"simulate_gpus": 3}], ids=["gloo", "simulated"])
def test_stacks_put_the_blamed_rank_first_and_hide_how_it_is_held(cells, options):
    job = cells(3, **options)
    device = "rank" if options else "'cpu'"
    assert job.run(f"dist.all_reduce(torch.ones(1 + (rank == 2), device={device}))").status == "hung"
    blamed, others = str(job.stacks()).split("\n\n")[:2]
    assert blamed.startswith("rank 2 (blamed)\n") and others.startswith("ranks 0-1\n")
    for text in (blamed, others):
        assert text.count("distributed_c10d.py") == 1 and "threading.py" not in text and "overrides.py" not in text
