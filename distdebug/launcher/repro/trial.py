"""Runs a repro notebook's cells as a colleague would: in a new process and an empty folder, without our variables."""

import json
import os
import re
import select
import site
import subprocess
import sys
from pathlib import Path

import psutil

from distdebug.export.checking import Outcome
from distdebug.launcher import supervisor
from distdebug.launcher.lifelines import new_lifeline
from distdebug.launcher.temporary import temporary_folder
from distdebug.recording.environment import SECRET_NAME
from distdebug.views.scrubbing import Scrubber

_OF_THE_MACHINE = re.compile(
    r"(PYTHON|LD_|DYLD_|LC_|CONDA_|CUDA_|NVIDIA_|SSL_|HF_)\w*|PATH|LANG|TZ|USER|LOGNAME|VIRTUAL_ENV|(?i:\w+_proxy)"
)
_TRIED = "It was run in a new process and an empty folder."
_REPLAY = Path(__file__).with_name("replay.py")


def run(cells: list[str], seconds: float) -> Outcome:
    """Every process ends with this call, also if it is interrupted or this process is killed."""
    with temporary_folder() as temporary:
        root = Path(temporary)
        for name in ("work", "home", "tmp"):
            (root / name).mkdir()
        (root / "cells.json").write_text(json.dumps(cells))
        ended = _supervise([sys.executable, str(_REPLAY), temporary], root, seconds)
        if not ended:
            return Outcome(None, f"It was given up after {seconds:.0f} s.")
        if not (root / "outcome.json").exists():
            return Outcome(False, f"{_TRIED} That process died.")
        reproduced, detail = json.loads((root / "outcome.json").read_text())
    detail = detail.replace(f"{temporary}/work/", "").replace(f"{temporary}/home", "~")
    return Outcome(reproduced, "" if reproduced else f"{_TRIED} {Scrubber(None).whole(detail)}")


def _supervise(words: list[str], root: Path, seconds: float) -> bool:
    """Run a program, and return whether it ended in time."""
    their_lifeline, lifeline = new_lifeline()
    reports, their_reports = os.pipe()
    pipes = (their_lifeline.fileno(), their_reports)
    psutil_home = Path(psutil.__file__).parents[1]
    with (
        open(reports, "rb", buffering=0) as lines,
        subprocess.Popen(
            [sys.executable, "-I", "-S", supervisor.__file__, *map(str, pipes), psutil_home, *words],
            cwd=root / "work",
            env=_environment(root),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=pipes,
            start_new_session=True,
        ),
        lifeline,  # closed first, which has the supervisor kill whatever is left
    ):
        their_lifeline.close()
        os.close(their_reports)
        pid = lines.readline().strip()
        while select.select([lines], [], [], seconds)[0]:
            if lines.readline().split()[:1] in ([pid], []):
                return True
    return False


def _environment(root: Path) -> dict[str, str]:
    env = {k: v for k, v in os.environ.items() if _OF_THE_MACHINE.fullmatch(k) and not SECRET_NAME.search(k)}
    return env | {
        "HOME": str(root / "home"),
        "TMPDIR": str(root / "tmp"),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),  # no download is repeated
        "PYTHONUSERBASE": site.getuserbase(),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "MPLBACKEND": "Agg",
    }
