"""Repro notebooks and the other exports."""

import base64
import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from helpers import CUDA, SAMPLES, ok, printed
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

import distdebug
from distdebug.export import checking

TOKEN = "q7Zp0Lw83nVx5RtYk2Hd"
HANG = "if rank: dist.barrier()"


def run_all(notebook, folder):
    """Returns the text of the last cell's output."""
    Path(folder).mkdir(exist_ok=True)
    NotebookClient(notebook, timeout=100, resources={"metadata": {"path": folder}}).execute()
    return "".join(output.get("text") or output["data"]["text/plain"] for output in notebook.cells[-1].outputs)


def rerun(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    return run_all(notebook, "empty")


def everything_in(path):
    """The file, and each file of the recording that is packed in it."""
    data = Path(path).read_bytes()
    packed = [base64.b64decode(text) for text in re.findall(rb'b64decode\(\\"([\w+/=]+)', data)]
    archives = [zipfile.ZipFile(io.BytesIO(each)) for each in (*packed, *[data] * path.endswith(".zip"))]
    return b"\n".join([data, *(archive.read(name) for archive in archives for name in archive.namelist())]).decode(
        errors="replace"
    )


def test_a_script_with_its_modules_runs_again_elsewhere(script):
    Path("lib/deep").mkdir(parents=True)
    Path("lib/__init__.py").touch()
    Path("lib/deep/sizes.py").write_bytes("# coding: latin-1\nODD = len('é')\n".encode("latin-1"))
    body = "from lib.deep.sizes import ODD\nFILE = 'corpus.csv'\nif rank == ODD * int(sys.argv[1]): dist.barrier()"
    job = script(body, 3, args=[2], env={"VERBOSE": 1, "BUCKET": "internal"})
    job.wait()
    exported = job.export("repro.ipynb")
    assert "corpus.csv" in exported.missing[0] and "BUCKET" in exported.missing[1]
    assert "corpus.csv" in nbformat.read("repro.ipynb", 4).cells[1].source
    assert "'VERBOSE': '1'" in Path("repro.ipynb").read_text()
    assert rerun("repro.ipynb").startswith("The same finding came back")
    assert distdebug.load("repro.ipynb").report().findings == job.report().findings


@pytest.mark.slow
def test_a_function_brings_its_notebook_definitions_and_cells_their_history():
    Path("first").mkdir()
    Path("first/helper.py").write_text("def width(rank): return 2 + (rank == 1)\n")
    cells = [
        "import torch, torch.distributed as dist, distdebug\nfrom torch import nn\nfrom helper import width",
        "unrelated = 'PRIVATE'",
        "from dataclasses import dataclass\n@dataclass\nclass Config:\n    scale: int = 0\nconfig = Config()",
        "config.scale = 1\nclass Net(nn.Linear):\n    def forward(self, x): return x * config.scale",
        "@torch.no_grad()\ndef train(base, *, make):\n"
        "    dist.all_reduce(Net(1, 1)(make(base.item() + config.scale * width(dist.get_rank()))))",
        "job = distdebug.launch(train, 3, args=[torch.tensor(1)], kwargs={'make': lambda n: torch.ones(n)})\n"
        "job.wait(); job.export('../function.ipynb', check=False)",
        "%load_ext distdebug\n%distdebug start -n 3\ndistdebug.current().push(width=width, times=1)",
        "%%ranks\nimport time, torch, torch.distributed as dist\nsize = 2",
        "distdebug.current().run('time.sleep(600)', timeout=0); distdebug.current().interrupt()",
        "%%ranks 1\nsize = times * width(1)",
        "%%ranks --no-raise\ndist.all_reduce(torch.ones(size))",
        "distdebug.current().export('../cells.ipynb', check=False)",
    ]
    assert "1 earlier cell" in run_all(new_notebook(cells=list(map(new_code_cell, cells))), "first")
    assert "PRIVATE" not in everything_in("function.ipynb")
    for name in ("function.ipynb", "cells.ipynb"):
        assert re.match(r"The same finding came back.*different-shape, rank 1\)", rerun(name))


@pytest.mark.slow
def test_configs_travel_by_value_and_submodules_are_imported():
    Path("first.py").write_text("""
import argparse, collections, dataclasses, datetime, enum, pathlib, xml.dom.minidom
import numpy, torch
from distdebug.launcher import repro
class Mode(enum.Enum):
    FAST = 1
@dataclasses.dataclass
class Config:
    mode: Mode
    sizes: list
Pair = collections.namedtuple("Pair", "a b")
def show(*values): print(xml.dom.minidom.Text.__name__, values)
values = [
    Config(Mode.FAST, [torch.Size([2]), Pair(1, 2)]), argparse.Namespace(out=pathlib.Path("out")), torch.device("cpu"),
    {"optimizer": torch.optim.Adam}, numpy.arange(3), numpy.float32(2), datetime.timedelta(3),
    collections.OrderedDict(a=1),
]
show(*values)
recipe = repro.of_call(show, values, {})
assert not recipe.caveats
call = f"show({', '.join(recipe.args)})"
pathlib.Path("second.py").write_text("\\n".join([*(it.code for it in recipe.excerpts), recipe.code, call]))
""")
    first, second = (subprocess.check_output([sys.executable, name]) for name in ("first.py", "second.py"))
    assert first == second


@pytest.mark.slow
def test_a_bug_from_real_gpus_falls_back_to_simulated_ones(script):
    job = script("torch.ones(2, device=device) + torch.ones(2, device='cuda:0')", prelude=CUDA, simulate_gpus=2)
    job.wait()
    job.close()
    manifest = job.path / "distdebug.json"
    manifest.write_text(manifest.read_text().replace('"simulated_gpus":2', '"simulated_gpus":0'))
    distdebug.load(job.path).export("repro.ipynb")
    assert rerun("repro.ipynb").startswith("The same finding came back")


def test_a_finding_that_does_not_come_back(script):
    first, second = script(HANG), distdebug.launch(lambda: 0)
    first.wait(), second.wait()
    assert first.reproduces(first) and not second.reproduces(first)
    assert "did not come back" in str(second.reproduces(first))


def test_no_secret_gets_out_even_from_another_shell(script):
    body = f"""
        def main():
            planted, password = os.environ["PLANTED"], "correct-horse"[::-1]
            print("using", planted, "in", os.path.expanduser("~/data"), "hf_{"aB3" * 11}")
            print("second line")
            raise ValueError(planted)
        main()
    """
    job = script(body, env={"PLANTED": TOKEN})
    report = job.wait()
    job.note(f"it printed {TOKEN}")
    assert TOKEN not in (job.path / "launcher.jsonl").read_text() + report.markdown()
    for name in ("a.ipynb", "a.html", "a.zip", "a.json"):
        done = subprocess.run(["distdebug", "export", job.path, name], capture_output=True, text=True, check=True)
        assert "value of $PLANTED" in done.stdout and "access token" in done.stdout and "home path" in done.stdout
        text = everything_in(name)
        assert "ValueError" in text
        for secret in (TOKEN, "aB3aB3", "esroh-tcerroc", f"{Path.home()}/", '"secrets"'):
            assert secret not in text, name
    assert printed(distdebug.load("a.zip"), 0).startswith("using [removed] in ~/data [removed]\nsecond line\n")


def test_notes_and_other_user_text_stay_text(script):
    nasty = "<script>alert(1)</script>\n```\n# heading $x$"
    job = script(f"print({nasty!r})\n{HANG}")
    finding = job.wait().findings[0]
    job.note(nasty, rank=1, finding=finding, at=0.5)
    assert job.report().notes == [f'Note on rank 1 at 0.5 s about "{finding.summary}": {nasty}']
    job.export("a.html"), job.export("a.ipynb")
    assert "<script" not in Path("a.html").read_text() and "&lt;script&gt;" in Path("a.html").read_text()
    texts = [cell.source for cell in nbformat.read("a.ipynb", 4).cells if cell.cell_type == "markdown"]
    for text in (*texts, job.report().markdown()):
        assert "alert" not in re.sub(r"(?ms)^(`{3,})text\n.*?^\1`*$", "", text)
    assert distdebug.load("a.ipynb").report().notes == job.report().notes


def test_the_trace_has_every_phase_and_op(script):
    job = script("model = DDP(nn.Linear(1, 1))\nfor _ in range(3): model(torch.ones(1)).backward()")
    ok(job.wait())
    items = json.loads(Path(job.export("trace.json")).read_text())["traceEvents"]
    assert sum(item["name"] == "backward" and item["dur"] > 0 for item in items) == 6
    assert (
        sum(item["ph"] == "b" for item in items) == sum(item["ph"] == "e" for item in items) >= len(job.collectives())
    )


def test_a_long_log_is_cut_in_a_notebook_and_whole_in_a_zip(script):
    job = script("for n in range(30_000): print(n, 'x' * 100)")
    job.wait()
    assert "long logs" in job.export("a.ipynb").missing[0]
    cut = distdebug.load("a.ipynb").logs(0)
    assert job.logs(0).endswith("\n" + cut) and len(cut) > 2**20
    assert distdebug.load(job.export("a.zip")).logs(1) == job.logs(1)


def test_code_is_not_run_again_where_that_could_do_harm(script, monkeypatch, tmp_path):
    monkeypatch.setattr(checking, "QUICK", 600)
    job = script(f"open({str(tmp_path / 'runs.txt')!r}, 'a').write('x')\n{HANG}")
    job.wait()
    for source, why in ((job, "could overwrite your files"), (distdebug.load(job.path), "never run unasked")):
        exported = source.export("repro.ipynb")
        assert exported.reproduced is None and why in str(exported)
        assert "Not checked" in nbformat.read("repro.ipynb", 4).cells[0].source
    assert Path("runs.txt").read_text() == "xx"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format-1-repro.ipynb", "format-2-repro.ipynb"])
def test_a_released_repro_still_runs(name):
    assert rerun(SAMPLES / name).startswith("The same finding came back")
