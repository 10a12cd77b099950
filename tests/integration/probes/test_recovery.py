import signal
import textwrap
import threading
from pathlib import Path

import pytest
from helpers import FSDP, SUM, check, eventually, ok, printed

import distdebug

HANGS = {
    "collective": "if rank: dist.all_reduce(torch.ones(1))",
    "held mismatch": "dist.all_reduce(torch.ones(1 + rank))",
    "send cycle": "dist.send(torch.ones(1), (rank + 1) % world)",
    "recv from any source": "dist.recv(torch.ones(1))",
    "subgroup": "dist.barrier(pair if rank == 0 else None)",
    "new_group": "if rank: dist.new_group()",
    "half-made group": "if rank < 2: dist.new_group([0, 1])\ndist.new_group()",
    "init_process_group": "if rank: dist.init_process_group('gloo')",
    "caught errors": "for _ in range(rank * 9):\n    try: dist.barrier()\n    except Exception: pass",
}


@pytest.mark.parametrize("hang", HANGS)
def test_interrupt_frees_the_ranks_and_keeps_their_variables(cells, hang):
    job = cells(3)
    ok(job.run("kept = rank + 1; pair = dist.new_group([0, 1])"))
    assert job.run(HANGS[hang]).status == "hung"
    assert job.interrupt().status == "interrupted"
    assert job.eval("kept") == {0: 1, 1: 2, 2: 3}
    assert ok(job.run(SUM)) == {0: 300, 1: 300, 2: 300}
    ok(job.run("dist.barrier(dist.new_group())"))
    if hang != "init_process_group":
        assert ok(job.run(SUM.replace("(total)", "(total, group=pair)"), ranks=[0, 1])) == {0: 200, 1: 200}


def test_after_a_failed_cell_no_collective_pairs_with_a_stale_one(cells):
    job = cells()
    assert job.run("assert rank; dist.all_reduce(torch.tensor(1.0))").status == "failed"
    assert ok(job.run(SUM)) == {0: 200, 1: 200}
    assert job.run("assert rank; dist.all_reduce(torch.tensor(1.0), async_op=True)").status == "failed"
    assert ok(job.run(SUM)) == {0: 200, 1: 200}


STEP = "model.zero_grad(); model(torch.full((4, 2), rank + 1.0)).square().sum().backward()\n"


@pytest.mark.parametrize("options", ["", "static_graph=True", "find_unused_parameters=True"])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("other", ["pass", "dist.barrier()"])
def test_ddp_keeps_working_after_an_interrupt_in_its_backward(cells, options, steps_before, other):
    job = cells()
    ok(job.run(f"model = DDP(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {options})\n" + STEP * steps_before))
    assert job.run(f"if rank: time.sleep(0.1); {STEP}else: {other}").status == "hung"
    gradients = ok(job.run(STEP * 3 + "[p.grad.tolist() for p in model.parameters()]"))
    assert gradients[0] == gradients[1]


@pytest.mark.parametrize("shard", ["fsdp1", "fsdp2"])
def test_fsdp_keeps_working_or_is_named_as_beyond_repair(cells, shard):
    job = cells()
    build = f"model = {shard}(nn.Sequential({shard}(nn.Linear(2, 2)), {shard}(nn.Linear(2, 2))))\n"
    ok(job.run(FSDP + build + STEP))
    assert job.run("if rank: dist.barrier()").status == "hung"
    assert job.interrupt().notes == []
    ok(job.run(STEP))

    assert job.run(f"if rank: {STEP}").status == "hung"
    notes = job.interrupt().notes
    if not job.eval("hasattr(model, 'reset_iter_state')")[0]:
        assert "`model`" in notes[0]
        assert "builds and shards it" in notes[0]
        ok(job.run(build))
    ok(job.run(STEP * 2))


def test_interrupt_stops_running_code_and_runs_its_finally(cells):
    job = cells()
    job.run("try:\n    print('in')\n    while True: time.sleep(rank)\nfinally:\n    cleaned = True", timeout=0)
    eventually(lambda: printed(job, 0) and printed(job, 1))
    assert job.interrupt().status == "interrupted"
    assert job.eval("cleaned") == {0: True, 1: True}


def test_keyboard_interrupt_during_wait_interrupts_the_ranks(cells):
    job, main = cells(), threading.get_ident()
    threading.Thread(
        target=lambda: eventually(lambda: "in\n" in job.logs(0)) and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        job.run("time.sleep(0.2); print('in'); time.sleep(600)")
    assert job.report().status == "interrupted"
    assert ok(job.run(SUM)) == {0: 200, 1: 200}


def test_interrupt_during_start_up():
    job = distdebug.start(3)
    job.interrupt()
    assert ok(job.run("import torch, torch.distributed as dist\n" + SUM)) == {0: 300, 1: 300, 2: 300}


def test_a_rank_that_cannot_be_freed_is_reported_and_can_be_tried_again(cells):
    job = cells()
    stubborn = """
        while rank and not os.path.exists("go"):
            try: print("in"); time.sleep(600)
            except KeyboardInterrupt: pass
    """
    job.run(stubborn, timeout=0)
    eventually(lambda: printed(job, 1))
    check(job.interrupt(), "hung", "cannot-interrupt", [1], "restart()")
    Path("go").touch()
    assert ok(job.run(SUM)) == {0: 200, 1: 200}


def test_a_hung_script_can_be_interrupted_and_its_globals_used(script):
    job = script("kept = 5\nif rank: dist.barrier()")
    assert job.wait().status == "hung"
    assert ok(job.run(f"{SUM} + kept")) == {0: 205, 1: 205}


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_hang_recover_and_all_reduce_a_hundred_times(cells):
    job = cells(3)
    hangs = [code for name, code in HANGS.items() if name != "init_process_group"]
    ok(job.run("pair = dist.new_group([0, 1])"))
    for round in range(100):
        assert job.run(hangs[round % len(hangs)]).status == "hung", round
        assert job.interrupt().status == "interrupted", round
        assert ok(job.run(SUM)) == {0: 300, 1: 300, 2: 300}, round


def test_an_interrupt_in_the_last_lines_of_init_process_group():
    Path("train.py").write_text(
        textwrap.dedent("""
            import os, time, torch, torch.distributed as dist
            c10d, original = dist.distributed_c10d, dist.distributed_c10d._update_default_pg

            def stall(group):
                c10d._update_default_pg = original
                open("stalled", "w").close()
                time.sleep(600)

            if os.environ["RANK"] == "0":
                c10d._update_default_pg = stall
            dist.init_process_group("gloo")
            dist.barrier()
        """)
    )
    job = distdebug.launch("train.py", 2)
    eventually(Path("stalled").exists)
    assert job.interrupt().status == "interrupted"
    assert ok(job.run(SUM)) == {0: 200, 1: 200}


@pytest.mark.slow
def test_an_interrupt_waits_for_a_slow_clean_up(cells):
    job = cells(2)
    code = """
        import time

        class Loader:
            def __del__(self):
                time.sleep(5)  # as a DataLoader does for a worker that does not end

        def train(loader):
            open(f"training{rank}", "w").close()
            time.sleep(600)

        train(Loader())
    """
    job.run(textwrap.dedent(code), timeout=0)
    eventually(lambda: len(job.eval("__import__('glob').glob('training?')")[0]) == 2)
    assert job.interrupt().status == "interrupted"
    assert ok(job.run(SUM)) == {0: 200, 1: 200}
