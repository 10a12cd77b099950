import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import GLOO, eventually, ok

import distdebug
from distdebug.cli import main

PROGRAM = """
def inner(value):
    name = "inner"
    breakpoint()
    value += 1
    return value
def outer():
    name = "outer"
    result = inner(rank)
    return result * 10
print(outer())
dist.barrier()
"""


def test_breakpoint_evaluate_move_between_frames_next_and_continue(script):
    job = script(PROGRAM)
    assert "Paused on ranks 0-1: breakpoint()" in str(job.wait())
    assert job.eval("name, value")[1] == ("inner", 1)
    assert "inner(rank)" in str(job.up()).splitlines()[1]
    assert job.eval("name")[1] == "outer"
    job.down()
    assert job.eval("name")[1] == "inner"
    assert "value += 1" in str(job.next())
    assert "return value" in str(job.next())
    assert job.eval("value") == {0: 1, 1: 2}
    assert "return result * 10" in str(job.next())
    ok(job.resume())
    assert job.logs(1).endswith("20\n")


def test_a_breakpoint_on_one_rank_is_no_hang_and_trips_no_timeout(script):
    body = """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=1))
        if rank: breakpoint()
        dist.barrier(group)
    """
    job = script(body, hang_timeout=0.3)
    assert "until you step rank 1" in str(job.wait())
    job.eval("time.sleep(2)", 1)  # longer than both timeouts
    assert job.report().status == "paused"
    ok(job.resume())


def test_a_breakpoint_does_not_wait_for_ranks_that_keep_running(script):
    job = script("if rank: breakpoint()\nwhile not os.path.exists('go'): time.sleep(0.01)")
    assert job.wait().status == "paused"
    Path("go").touch()
    ok(job.resume())


def test_pausing_before_each_collective(script):
    job = script("total = torch.ones(1)\nfor _ in range(4): dist.all_reduce(total)", pause_on="collective")
    assert "about to issue all_reduce #1" in str(job.wait())
    assert "all_reduce #3" in str(job.step(2))
    assert job.eval("total.item()") == {0: 4, 1: 4}
    ok(job.resume())
    assert job.step().status == "ok"


def test_the_command_line_goes_on_past_a_breakpoint(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("train.py").write_text("breakpoint(); print('after')")
    result = CliRunner().invoke(main, ["run", "train.py"])
    assert (result.exit_code, "[1] after" in result.output) == (0, True)


def test_a_step_past_the_end_says_so_and_keeps_the_ranks_and_their_last_variables(script):
    body = """
        def main():
            loss = 1.5
            breakpoint()
            loss += rank
            print("trained")
        main()
    """
    job = script(body)
    assert "job.next() runs one line" in str(job.wait())
    report = job.step()
    assert (report.status, str(report).splitlines()[0]) == ("ok", "[0-1] trained")
    assert "without reaching another pause" in report.notes[0]
    assert job.eval("loss") == {0: 1.5, 1: 2.5}
    assert "as main left it" in str(job.eval("loss"))

    job.restart()
    assert "without reaching another collective" in str(job.until("collective"))
    assert "without reaching another collective" in str(distdebug.load(job.path).report())
    assert job.resume().notes == []
    with pytest.raises(distdebug.UsageError, match="have ended"):
        job.eval("rank")


LINES = """
def double(value):
    doubled = [value * 2 for _ in range(3)]
    return doubled[0]
def main():
    for step in range(4):
        total = double(step)

        dist.barrier()
    if rank == 2:
        print("never")
main()
"""


def test_a_breakpoint_by_line_and_stepping_into_a_call(script):
    line = GLOO.count("\n") + 7
    for place, words in [("nowhere.py:3", "no file"), (line + 1, f"that has is {line + 2}"), ("train.py", "such as")]:
        with pytest.raises(distdebug.UsageError, match=words):
            script(LINES, pause_on=place)
    job = script(LINES, pause_on=f"train.py:{line}")
    assert "total = double(step)" in str(job.wait())
    assert "doubled = [" in str(job.next(into=True))
    assert "step is from the caller main" in str(job.eval("step + value"))
    assert "caller" not in str(job.eval("value, rank"))
    assert "return doubled[0]" in str(job.next(into=True))
    assert "A breakpoint came first" in str(job.until("optimizer"))
    assert job.eval("step") == {0: 1, 1: 1}
    job.resume()
    job.break_at()
    assert "dist.barrier()" in str(job.until(line + 2))
    assert job.eval("step") == {0: 2, 1: 2}
    assert f"without reaching train.py:{line + 4}" in str(job.until(line + 4))


def test_breakpoints_in_cells_running_ranks_threads_and_workers(cells):
    job = cells()
    assert "second = 2" in str(job.run("first = 1\nsecond = 2\nfirst + second", pause_on=2))
    assert "first + second" in str(job.next())
    assert ok(job.resume()) == {0: 3, 1: 3}
    assert ok(job.run("sys.gettrace()")) == {0: None, 1: None}

    Path("polling.py").write_text("import time\ndef poll():\n    while True:\n        time.sleep(0.01)\n")
    job.run("sys.path.insert(0, '.'); import polling; print('polls'); polling.poll()", timeout=0)
    eventually(lambda: all("polls" in job.logs(rank) for rank in (0, 1)))
    job.break_at("polling.py:4")
    assert "Paused on ranks 0-1" in str(job.wait())
    job.break_at()
    job.interrupt()

    threaded = """
        import threading
        def work(item):
            if rank == 0: breakpoint()
            return item
        def begin(item):
            work(item + 1)
        thread = threading.Thread(target=begin, args=(6,), name="reader"); thread.start(); thread.join()
    """
    assert "rank 0, in the thread reader" in str(job.run(threaded))
    assert (job.eval("item")[0], job.eval("item")[1].reason) == (7, "has finished, and has no `item` left")
    assert "work(item + 1)" in str(job.up())
    assert job.eval("item")[0] == 6
    assert "return item" in str(job.next())
    ok(job.resume())

    report = job.run("len(list(DataLoader(range(4), num_workers=1, collate_fn=lambda batch: breakpoint())))")
    assert ok(report) == {0: 4, 1: 4}
    assert ["num_workers=0" in note for note in report.notes] == [True]


@pytest.mark.slow
def test_a_breakpoint_in_a_spawned_worker_is_explained(cells):
    code = """
        def collate(batch): breakpoint()
        len(list(DataLoader(range(4), num_workers=1, collate_fn=collate, multiprocessing_context="spawn")))
    """
    job = cells(1)
    report = job.run(code)
    assert (ok(report), "num_workers=0" in str(report)) == ({0: 4}, True)
    assert job.eval("os.environ.get('PYTHONBREAKPOINT')") == {0: None}


def test_the_step_button_goes_one_line_at_a_breakpoint(script):
    job = script("breakpoint()\nfirst = 1\nsecond = 2")
    job.wait()
    job._buttons()["Step"]()
    assert "first = 1" in str(job.wait())


@pytest.mark.slow
def test_a_watched_command_waits_after_a_line_that_was_never_reached():
    Path("train.py").write_text(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "if dist.get_rank():\n    print('never')\nlast = 5\n"
    )
    job = distdebug.watch(f"sh -c '{sys.executable} train.py; echo afterwards'", pause_on="train.py:4")
    report = job.wait()
    assert (report.status, "without reaching train.py:4" in str(report), job.eval("last")) == ("ok", True, {0: 5})
    assert "afterwards" not in job.logs("command")
    ok(job.resume())
    assert "afterwards" in job.logs("command")
