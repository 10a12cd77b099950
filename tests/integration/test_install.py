"""The package as users get it."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_quick_start_runs_from_a_wheel_outside_the_checkout(workspace, monkeypatch):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", CHECKOUT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", *workspace.glob("*.whl")], check=True)
    monkeypatch.setenv("PYTHONPATH", str(workspace / "site"))
    copy = "import pathlib, distdebug.cli.lab as lab; lab.copy_notebooks(pathlib.Path('lessons')); print(lab.__file__)"
    assert str(workspace / "site") in subprocess.check_output([sys.executable, "-c", copy], text=True)
    notebook = nbformat.read(min(Path("lessons").glob("*.ipynb")), 4)
    NotebookClient(notebook, resources={"metadata": {"path": "lessons"}}).execute()
    states = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"].values()
    assert any("render" in each["state"].get("_esm", "") and each["state"]["_css"] for each in states)
