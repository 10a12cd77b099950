"""`distdebug clean` on the folders that `distdebug record` writes."""

import os
import subprocess
from pathlib import Path

from click.testing import CliRunner
from helpers import eventually

from distdebug.cli import main

WAITS_FOR_A_LINE = "import torch; open('started', 'w').close(); input()"


def test_a_recorded_job_is_spared_until_its_ranks_have_ended():
    Path("train.py").write_text(WAITS_FOR_A_LINE)
    env = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    command = ["distdebug", "record", "--out", "runs", "train.py"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE) as rank:
        eventually(Path("started").exists, timeout=90)
        assert "its job is still open" in CliRunner().invoke(main, ["clean", "runs"]).output
        assert len(os.listdir("runs")) == 1
        rank.communicate(b"\n")
    assert "Deleted 1 recording" in CliRunner().invoke(main, ["clean", "runs"]).output
    assert os.listdir("runs") == []
