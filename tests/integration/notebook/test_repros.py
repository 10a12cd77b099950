"""Repros of each kind of job, exported from a real kernel and checked in a new process."""

import json
import re
from pathlib import Path

import psutil
import pytest
from helpers import GLOO, eventually, is_gone
from notebook_kernel import Kernel

import distdebug

SECRET = "q7Zp0Lw83nVx5RtYk2Hd"
DEFINITIONS = [
    "from __future__ import annotations\nimport os, torch, torch.distributed as dist",
    "unrelated = 'PRIVATE'",
    "class Config:\n    examples = 4\n    def again(self) -> Config: return Longer()\nclass Longer(Config): pass",
    "%%time\nclass Rows:\n    def __init__(self, first): self.items = [first]",
    "rows = Rows(0)\nfor n in range(2):\n    rows.items.append(n)",
    "Config.examples = 5\nConfig.rows = rows\nos.environ['ODD_RANK'] = '1'",
    f"api_key = '{SECRET}'\noriginal = Rows(api_key)",
    "\ndef train(extra):\n    size = Config().again().examples + len(Config.rows.items) + extra.items[0]\n"
    "    if size == 9 and original and dist.get_rank() == int(os.environ['ODD_RANK']):\n        dist.barrier()",
]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    kernel = Kernel(folder := tmp_path_factory.mktemp("repros"))
    kernel.folder = folder
    for cell in DEFINITIONS:
        kernel.text(cell)
    yield kernel
    kernel.close()


def exported(kernel, options=""):
    """Returns what the export said, its mark in the notebook, and the notebook's text."""
    said = kernel.text(f"job.export('repro.ipynb'{options})")
    written = json.loads((kernel.folder / "repro.ipynb").read_text())
    return said, written["metadata"]["distdebug_repro"], "\n".join("".join(it["source"]) for it in written["cells"])


def test_the_run_that_went_wrong_is_exported_and_another_can_be_chosen(kernel):
    kernel.run("%%ranks\nx = torch.ones(2); print('be' + 'fore')\nif rank == 1: dist.barrier()")
    kernel.text("job = distdebug.current(); job.note('since Monday', finding=0)")
    kernel.run("%%ranks\nx.shpe")
    kernel.text("%%ranks\nprint(x.shape)")
    said = kernel.text("job.export('looked.zip')")
    assert re.search(r"It shows run 3\..*run=3 +In\[\d+\] +hung.*run=5 +In\[\d+\] +ok", said, re.DOTALL), said
    shown = kernel.text("distdebug.load('looked.zip').report()")
    assert shown.startswith("Hang:") and "Try:" in shown and "since Monday" in shown and "2 later runs" in shown
    for source, run in (("job", -1), ("distdebug.load('looked.zip')", 5)):
        assert kernel.text(f"distdebug.load({source}.export('last.zip', run={run})).report().status") == "'ok'"
    assert "There is no run 9. Choose" in kernel.run("job.export('last.zip', run=9)")[1]
    kernel.text("job.export('looked.ipynb', check=False)")
    text = kernel.text("print(open('looked.ipynb').read())")
    assert "[0-2] before" in text and "x.shape" not in text and "torch.Size" not in text


@pytest.mark.slow
def test_a_launch_is_repeated_from_the_cells_that_matter(notebook):
    notebook.text("job = distdebug.launch(train, 2, args=[Rows(1)]); job.wait()")
    family = psutil.Process(notebook.manager.provisioner.pid)
    before = set(family.children(recursive=True))
    said, mark, text = exported(notebook)
    assert mark["reproduced"] is True and "Checked:" in said and "Checked:" in text, said
    assert not set(family.children(recursive=True)) - before and not (notebook.folder / "repro-code").exists()
    assert "Config.examples = 5" in text and "args=[Rows(1)]" in text and "PRIVATE" not in text
    assert mark["missing"] == ["What was scrubbed from In[8]:1, which now reads: api_key = '[removed]'"]
    loaded = distdebug.load(notebook.folder / "repro.ipynb")
    assert SECRET not in text + "".join(path.read_text(errors="replace") for path in loaded.path.iterdir())
    line = loaded.report().findings[0].locations[0].line
    page = loaded.export("page.html").path.read_text()
    assert all(f"{line:4} > {' ' * 8}dist.barrier()" in each.replace("&gt;", ">") for each in (text, page))
    assert "distdebug.launch(train, nproc=2, args=[Rows(1)]" in page


@pytest.mark.slow
def test_pushes_functions_and_cells_are_repeated_in_their_order(notebook):
    notebook.text("job.close(); job = distdebug.start(2); job.push(extra=Rows(0), train=train)")
    notebook.text("%%ranks\n!echo hello\n%time extra.items[0] += 1")
    notebook.text("def go(): train(extra)\nassert job.run(go).status == 'hung'")
    notebook.text("%%ranks\nextra.items")
    said, mark, text = exported(notebook)
    assert mark["reproduced"] is True and "!echo hello" in text, said


@pytest.mark.slow
def test_a_watched_command_gets_the_variables_that_a_cell_set(notebook):
    (notebook.folder / "train.py").write_text(GLOO + "if rank == int(os.environ['ODD_RANK']): dist.barrier()\n")
    command = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    notebook.text(f"job.close(); job = distdebug.watch('{command} train.py'); job.wait()")
    said, mark, _ = exported(notebook)
    assert (mark["reproduced"], mark["missing"]) == (True, []), said


@pytest.mark.slow
def test_a_repro_that_fails_another_way_says_so_and_touches_no_file(notebook):
    (notebook.folder / "sizes.txt").write_text("0")
    notebook.text(
        "def work(rank):\n    with open('runs.txt', 'a') as file: file.write('x')\n"
        "    1 / int(open('sizes.txt').read())"
    )
    notebook.text("job.close(); job = distdebug.spawn(work); job.wait()")
    said, mark, text = exported(notebook)
    assert mark["reproduced"] is False and "sizes.txt" in mark["missing"][0]
    assert all("does NOT reproduce" in each and "FileNotFoundError" in each for each in (said, text))
    assert (notebook.folder / "runs.txt").read_text() == "x"


@pytest.mark.slow
def test_a_check_that_is_stopped_leaves_no_process(notebook):
    notebook.text("def work():\n    import time\n    time.sleep(0 if os.path.exists('sizes.txt') else 600)\n    1 / 0")
    notebook.text("job.close(); job = distdebug.launch(work, 1); job.wait(); job.close()")
    family = psutil.Process(notebook.manager.provisioner.pid)
    before = set(family.children(recursive=True))
    request = notebook.client.execute("job.export('stopped.ipynb')")
    started = eventually(lambda: (new := set(family.children(recursive=True)) - before) and len(new) > 2 and new, 90)
    notebook.manager.interrupt_kernel()
    assert notebook.client.get_shell_msg(timeout=60)["parent_header"]["msg_id"] == request
    eventually(lambda: all(map(is_gone, started)))
    assert not list(Path(notebook.folder).glob("stopped.*"))
