from pathlib import Path

from click.testing import CliRunner
from helpers import ok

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
