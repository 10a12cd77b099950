import multiprocessing
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from helpers import SUM, ok

import distdebug


def run_as_main(source):
    """Runs a program whose definitions are in `__main__`, as a notebook's are."""
    Path("main.py").write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_function_gets_arguments_and_a_ready_group_and_returns_a_value():
    def add(base, *, scale):
        import torch
        import torch.distributed as dist

        total = torch.tensor(base + dist.get_rank())
        dist.all_reduce(total)
        return {"total": total * scale, "backend": dist.get_backend()}

    job = distdebug.launch(add, 3, args=(10,), kwargs={"scale": 2}, backend="gloo")
    results = ok(job.wait())
    assert [results[rank]["total"].item() for rank in range(3)] == [66] * 3
    assert "3 ranks on gloo" in repr(job)
    with pytest.raises(distdebug.UsageError, match="have ended"):
        job.eval("1")


def test_script_runs_as_under_torchrun(workspace):
    folder = workspace / "my prójéct"
    folder.mkdir()
    (folder / "sibling.py").write_text("NAME = 'sibling'")
    source = """\
        import atexit, multiprocessing, os, sys, threading, sibling, torch.distributed as dist
        assert __name__ == "__main__" and not dist.is_initialized()
        assert multiprocessing.get_start_method(allow_none=True) is None
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR EXTRA".split()
        print(sibling.NAME, sys.argv[1:], *(os.environ[name] for name in names), "é")
        unclosed = open(f"out{os.environ['RANK']}", "w")
        unclosed.write("flushed")
        atexit.register(print, "at exit")
        threading.Timer(0.2, print, ["thread"]).start()
    """
    (folder / "train.py").write_bytes(textwrap.dedent(source).replace("\n", "\r\n").encode("utf-8-sig"))
    job = distdebug.launch(folder / "train.py", 2, args=["--lr", 0.1], env={"EXTRA": 7})
    ok(job.wait())
    assert job.logs(1) == "sibling ['--lr', '0.1'] 1 1 2 2 127.0.0.1 7 é\nthread\nat exit\n"
    assert Path("out1").read_text() == "flushed"


@pytest.mark.parametrize("init", ["'gloo'", "'gloo', init_method='tcp://localhost:1', rank=rank, world_size=2"])
def test_users_own_init_and_destroy_replace_the_ready_group(cells, init):
    job = cells()
    for _ in range(2):
        code = f"os.environ['MASTER_PORT'] = '12355'\ndist.init_process_group({init})\n{SUM}"
        assert ok(job.run(code)) == {0: 200, 1: 200}
    ok(job.run("dist.destroy_process_group()"))
    assert ok(job.run(SUM)) == {0: 200, 1: 200}
    ok(job.run("dist.destroy_process_group()"))
    assert ok(job.run("dist.get_world_size()", ranks=1)) == {1: 2}


def test_script_can_init_twice(script):
    ok(script(f"dist.destroy_process_group()\ndist.init_process_group('gloo')\n{SUM}\nassert total == 200").wait())


def test_several_jobs_at_once(cells):
    jobs = [cells(nproc) for nproc in (2, 3, 4)]
    assert distdebug.current() is jobs[2]
    assert [job.run(SUM).results[0] for job in jobs] == [200, 300, 400]
    jobs[2].close()
    assert distdebug.current() is jobs[1]


def test_ranks_draw_different_random_numbers(cells):
    job = cells()
    ok(job.run("import random, numpy"))
    for draw in ("torch.rand(1).item()", "random.random()", "numpy.random.rand()"):
        assert len(set(job.eval(draw).values())) == 2


def test_an_edited_module_takes_effect_on_the_next_launch(script):
    for value in (1, 2, 3):
        Path("settings.py").write_text(f"VALUE = {value}")
        job = script("import settings; print(settings.VALUE)", prelude="")
        ok(job.wait())
        assert job.logs(0).splitlines()[-1] == f"{value}"


def test_restart_runs_the_target_again_on_new_processes(script):
    job = script("print(os.getpid())")
    ok(job.wait())
    job.restart()
    ok(job.wait())
    assert len({line for line in job.logs(0).splitlines() if line.isdigit()}) == 2


def test_variables_last_from_cell_to_cell_until_a_restart(cells):
    job = cells(3)
    ok(job.run("x = rank * 10"))
    assert ok(job.run("x += 1\nx", ranks=[0, 2])) == {0: 1, 2: 21}
    assert job.eval("x") == {0: 1, 1: 10, 2: 21}
    job.restart()
    assert "NameError" in repr(job.eval("x")[0])


def test_values_are_copies_and_fall_back_to_their_repr(cells):
    import torch

    job, weights = cells(), torch.zeros(2)
    job.push(weights=weights)
    ok(job.run("weights += rank + 1; import threading; lock = threading.Lock()"))
    assert weights.tolist() == [0, 0]
    assert job.eval("weights", 1)[1].tolist() == [2, 2]
    assert "unlocked" in job.eval("lock")[0]


def test_wait_with_a_timeout_leaves_the_job_running(cells):
    job = cells()
    assert job.run("while not os.path.exists('go'): time.sleep(0.01)", timeout=0.1).status == "running"
    with pytest.raises(distdebug.UsageError, match="still running"):
        job.run("1")
    Path("go").touch()
    ok(job.wait())


def test_definitions_in_main_travel_with_their_globals_and_come_back_as_themselves():
    run_as_main("""
        import dataclasses, inspect, multiprocessing, torch, distdebug
        (torch.ones(1, requires_grad=True) * 2).sum().backward()
        SCALE = 3
        @dataclasses.dataclass
        class Result:
            value: int
            def scaled(self): return self.value * SCALE
        def work(): return Result(torch.distributed.get_rank() * SCALE)
        result = distdebug.launch(work).wait().results[1]
        SCALE = 5
        assert type(result) is Result and result.scaled() == 15

        shared = "the notebook's"
        def look(): return shared, only_on_ranks, SCALE
        with distdebug.start(2) as job:
            job.run("shared = 'the rank'; only_on_ranks = 1")
            assert job.run(look).results[0] == ("the rank", 1, 5)
            SCALE = 6
            job.push(look=look)
            assert job.eval("look()")[1] == ("the rank", 1, 6)
        assert multiprocessing.get_start_method(allow_none=True) is None
    """)


def test_spawn_gives_each_rank_an_interpreter_and_does_not_rerun_main():
    output = run_as_main("""
        import distdebug
        print("main ran")
        job = distdebug.launch(lambda: hash("text"), start_method="spawn", env={"PYTHONHASHSEED": "random"})
        assert len(set(job.wait().results.values())) == 2 and "main ran" not in job.logs(0), job
    """)
    assert output == "main ran\n"


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_classes_from_a_cell_work_in_dataloader_workers(cells, context):
    job = cells(2)
    code = f"""
        import collections
        Sample = collections.namedtuple("Sample", "square")
        OFFSET = 1
        class Squares(Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return Sample(index**2 + OFFSET)
        loader = DataLoader(Squares(), batch_size=4, num_workers=1, multiprocessing_context={context!r})
        [(type(batch) is Sample, batch.square.tolist()) for batch in loader]
    """
    assert ok(job.run(code, ranks=0)) == {0: [(True, [1, 2, 5, 10])]}


def test_a_cells_source_shows_in_inspect_and_tracebacks(cells):
    job = cells()
    ok(job.run("def divide(n):\n    return 1 / n\nimport inspect"))
    assert job.eval("inspect.getsource(divide)")[0] == "def divide(n):\n    return 1 / n\n"
    assert "return 1 / n" in str(job.run("divide(0)"))


def test_launching_leaves_the_callers_start_method_alone(cells):
    before = multiprocessing.get_start_method(allow_none=True)
    cells()
    assert multiprocessing.get_start_method(allow_none=True) == before


def test_importing_distdebug_loads_neither_torch_nor_widgets():
    run_as_main("""
        import sys, distdebug
        distdebug.launch, distdebug.load
        assert not {"torch", "ipywidgets", "anywidget", "matplotlib"} & set(sys.modules)
    """)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (print, {"nproc": 0}, "from 1 to 64"),
        (print, {"nproc": 65}, "from 1 to 64"),
        (print, {"nproc": "2"}, "whole number"),
        ("absent.py", {}, "no script"),
        (3, {}, "must be a function"),
        (print, {"args": "text"}, "list or a tuple"),
        (print, {"args": (1, threading.Lock())}, r"Cannot send args\[1\]"),
        (print, {"kwargs": {"end": threading.Lock()}}, r"Cannot send kwargs\['end'\]"),
        (print, {"backend": "mpi"}, "backend must be"),
        (print, {"backend": "nccl", "nproc": 64}, "needs a GPU"),
        (print, {"start_method": "fork"}, "start_method"),
        (print, {"hang_timeout": -1}, "positive number"),
        (print, {"env": {"A": None}}, "text or a number"),
        (print, {"out": "/dev/null/run"}, "Cannot write"),
        (print, {"out": Path(__file__).parent}, "not empty"),
    ],
)
def test_bad_input_gets_one_sentence_before_anything_starts(workspace, target, options, message):
    with pytest.raises(distdebug.UsageError, match=message) as raised:
        distdebug.launch(target, **options)
    assert "\n" not in str(raised.value)
    assert not list(workspace.iterdir())


def test_bad_commands_leave_the_ranks_usable(cells):
    job = cells()
    for bad in (
        lambda: job.run("1", ranks=[2]),
        lambda: job.run("def"),
        lambda: job.eval("x = 1"),
        lambda: job.logs(5),
    ):
        with pytest.raises(distdebug.UsageError):
            bad()
    with pytest.raises(distdebug.UsageError, match="`lock`"):
        job.push(lock=threading.Lock())
    assert ok(job.run(SUM)) == {0: 200, 1: 200}


@pytest.mark.slow
def test_decorated_and_redefined_names_in_main_mean_what_they_meant():
    program = """
import distdebug, torch, torch.distributed as dist
config = 7  # also the name of a submodule of torch's
class Net: size = 1
class Net(Net): size = 2
@torch.no_grad()
def evaluate(): return torch.is_grad_enabled()
def main(): return evaluate(), Net.size, config + dist.get_rank()
print(distdebug.launch(main, 1).wait().results[0])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(False, 2, 7)\n"
