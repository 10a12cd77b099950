"""`verify` as it is used: on a function, from the terminal, beside the user's files, and passed on as a notebook."""

import json
import os
import subprocess
from pathlib import Path

import nbformat
import pytest
from helpers import GLOO, agrees, check
from nbclient import NotebookClient

import distdebug

LOOP = """
torch.manual_seed(0)
data, model = torch.randn(64, 4), DDP(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(after_step=lambda step: None, factor=1):
    for step, x in enumerate(DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)), 1):
        optimizer.zero_grad()
        (model(x).square().mean() * factor).backward()
        optimizer.step()
        after_step(step)
"""


def write(ending):
    Path("train.py").write_text(GLOO + LOOP + ending)
    return "train.py"


def old_file(name):
    Path(name).write_text("a week of training")
    os.utime(name, (0, 0))


def test_a_function_is_verified_with_its_arguments():
    def train(scaled):
        import torch

        torch.manual_seed(0)
        data, model = torch.randn(64, 4), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
            optimizer.zero_grad()
            (model(x).square().mean() * (torch.distributed.get_world_size() if scaled else 1)).backward()
            optimizer.step()

    agrees(distdebug.verify(train, 3, args=[False], steps=2), "2 steps")
    report = distdebug.verify(train, 3, kwargs={"scaled": True})
    check(report, "ok", "gradient-scale", [0, 1, 2], "exactly 3.00 times")
    html = report._repr_html_()
    assert html.index("exactly 3.00 times") < html.index("data:image/png")


@pytest.mark.parametrize(
    "action",
    [
        "torch.save(model.state_dict(), 'best.pt')",
        pytest.param("open('best.pt', 'w')", marks=pytest.mark.slow),
        pytest.param("os.remove('best.pt')", marks=pytest.mark.slow),
        pytest.param("(open('new', 'w').close(), os.replace('new', 'best.pt'))", marks=pytest.mark.slow),
    ],
)
def test_the_job_is_stopped_before_it_harms_a_file(action):
    old_file("best.pt")
    report = distdebug.verify(write(f"train(lambda step: step == 2 and rank == 0 and {action})"))
    assert "stopped after 2 steps, because it was about to write a file at train.py:" in agrees(report, "2 steps")
    assert Path("best.pt").read_text() == "a week of training"


def test_a_temporary_file_does_not_stop_the_job():
    os.mkdir("scratch")
    os.utime("scratch", (0, 0))
    action = "__import__('tempfile').NamedTemporaryFile(dir='scratch').close()"
    report = distdebug.verify(write(f"train(lambda step: step == 2 and rank == 0 and {action})"))
    assert "about to write" not in agrees(report, "4 steps")


def test_nothing_runs_after_the_last_step_and_no_tensor_is_left():
    old_file("best.pt")
    source = (
        "torch.save({}, 'best.pt')\nassert torch.load('best.pt') == {}\n" + "try: train()\nfinally: open('ran', 'w')"
    )
    agrees(distdebug.verify(write("if rank == 0: " + source.replace("\nassert", "; assert")), out="run"))
    assert Path("best.pt").read_text() == "a week of training"
    assert not Path("ran").exists()
    assert not Path("run/verify").exists()


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("pass", "no rank took an optimizer step"),
        pytest.param("assert world == 2\ntrain()", "does not run as one process", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_compared_is_a_warning(ending, said):
    report = distdebug.verify(write(ending))
    assert check(report, "ok", "cannot-verify", [0, 1], said).severity == "warning"


@pytest.mark.slow
@pytest.mark.parametrize("hang_timeout", [None, 3])
def test_a_rank_that_never_steps_is_not_waited_for(hang_timeout):
    source = "model = model.module\nif rank == 0: train(lambda step: dist.barrier())\nwhile True: dist.barrier()"
    report = distdebug.verify(write(source), hang_timeout=hang_timeout)
    check(report, "ok", "cannot-verify", [0, 1], "some ranks never took an optimizer step")


def test_a_job_that_crashes_gets_its_own_finding():
    report = distdebug.verify(write("train(lambda step: 1 / (1 - rank))"))
    check(report, "failed", "exception", [1], "ZeroDivisionError")
    assert "Nothing was compared" in str(report)


@pytest.mark.parametrize(
    ("options", "said"),
    [({"nproc": 1}, "at least 2"), ({"steps": 0}, "steps"), ({"pause_on": "collective"}, "does not pause")],
)
def test_bad_arguments_are_refused(options, said):
    with pytest.raises(distdebug.UsageError, match=said):
        distdebug.verify(write("train()"), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "code", "rules"), [("1", 0, []), ("world", 1, ["gradient-scale"])])
def test_the_command_writes_the_json_report(factor, code, rules):
    command = ["distdebug", "verify", "-n", "2", "--steps", "2", "--json", "r.json", write(f"train(factor={factor})")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == code, done
    assert [finding["rule"] for finding in json.loads(Path("r.json").read_text())["findings"]] == rules


@pytest.mark.slow
def test_the_repro_notebook_finds_the_bug_again(tmp_path):
    distdebug.verify(write("train(factor=world)"), steps=2).export("repro.ipynb")
    notebook = nbformat.read("repro.ipynb", as_version=4)
    assert "image/png" in notebook.cells[0].attachments["comparison.png"]
    (tmp_path / "elsewhere").mkdir()
    NotebookClient(notebook, timeout=100).execute(cwd="elsewhere")
    assert "exactly 2.00 times the reference" in notebook.cells[-1].outputs[-1].data["text/plain"]
