"""The magics, in a real kernel."""

import re

import psutil
import pytest
from helpers import eventually, is_gone
from notebook_kernel import Kernel


def test_prints_and_last_expressions_fold(kernel):
    assert kernel.run("%%ranks\nprint('hello')\nrank // 2")[:2] == ("ok", "[0-2] hello\nranks 0-1: 0\nrank 2: 1")
    assert kernel.run("%%ranks 0,2\nrank")[1] == "rank 0: 0\nrank 2: 2"
    assert kernel.run("%%ranks 1-2\nrank;")[1] == ""


def test_rich_displays(kernel):
    cell = "from IPython.display import HTML, display\ndisplay(HTML('<i>x</i>'))\n"
    cell += "import matplotlib.pyplot as p\np.plot([1]);"
    _, text, outputs = kernel.run("%%ranks 0\n" + cell)
    assert [set(data) - {"text/plain"} for data in outputs] == [set(), {"text/html"}, set(), {"image/png"}], text


def test_a_failed_cell_is_an_error_with_the_editors_line_number(kernel):
    status, text, _ = kernel.run("%%ranks\nx = 1\nx / (rank - 1)\ndist.barrier()")
    assert status == "error"
    assert text.startswith("Failed: rank 1 raised ZeroDivisionError")
    number = int(kernel.run("len(In) - 2")[1])
    assert re.search(rf"In\[{number}\]:3 .* x / \(rank - 1\)", text)
    assert "distdebug/" not in text


def test_a_hang_is_an_error_unless_no_raise(kernel):
    assert kernel.run("%%ranks\nif rank: dist.barrier()")[0] == "error"
    status, text, _ = kernel.run("%%ranks --no-raise\nif rank: dist.barrier()")
    assert status == "ok" and "\nHang: ranks 1-2 reached barrier" in text
    assert "Interrupted" in kernel.run("%distdebug interrupt")[1]


def test_the_stop_button_frees_ranks_that_wait_for_a_slow_one(kernel):
    def stop_once_explained(text):
        if "for rank 2, which is at In[" in text and not pressed:
            pressed.append(kernel.manager.interrupt_kernel())

    pressed = []
    status, text, _ = kernel.run("%%ranks\ntime.sleep(600 * (rank == 2))\ndist.barrier()", stop_once_explained)
    assert status == "error" and "The ranks were freed" in text and "Traceback" not in text
    assert re.search(r"ranks 0-1 were at +In\[\d+\]:3 +dist.barrier\(\)\n +rank 2 was at +In\[\d+\]:2", text)
    assert kernel.run("%%ranks\nt = torch.tensor(rank); dist.all_reduce(t); t")[1] == "ranks 0-2: tensor(3)"


def test_a_notebook_function_fails_with_its_cells_source(kernel):
    kernel.run("import inspect\ndef work():\n    print(inspect.getsource(work))\n    raise KeyError('gone')")
    _, text, _ = kernel.run("with distdebug.launch(work) as job:\n    print(job.wait(), job.logs(0))")
    assert re.search(r"In\[\d+\]:4 +in work +raise KeyError", text)
    assert "def work():" in text


@pytest.mark.parametrize(
    "line", ["%distdebug start -n 0", "%distdebug go", "%%ranks 7\n1", "%%ranks x\n1", "%%ranks\n1 +"]
)
def test_bad_magics_get_one_sentence(kernel, line):
    status, text, _ = kernel.run(line)
    assert (status, text[:11], text.count("\n")) == ("error", "UsageError:", 0)


def test_stop_then_ranks_says_how_to_start(kernel):
    kernel.run("%distdebug stop")
    assert "%distdebug start" in kernel.run("%%ranks\n1")[1]


@pytest.mark.slow
@pytest.mark.parametrize("now", [False, True])
def test_nothing_outlives_a_kernel_that_is_shut_down_or_killed(now):
    kernel = Kernel()
    kernel.run("%distdebug start -n 2")
    kernel.run("%%ranks 0\nimport torch; torch.distributed.barrier()")
    family = psutil.Process(kernel.manager.provisioner.pid).children(recursive=True)
    assert len(family) >= 4
    kernel.close(now)
    eventually(lambda: all(map(is_gone, family)), timeout=3)


def test_a_cell_with_a_note_shows_its_value_once(kernel):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))"
    status, text, _ = kernel.run(f"%%ranks\nimport resource; {limit}; 6 * 7")
    assert status == "ok" and "is incomplete" in text and text.count("42") == 1
