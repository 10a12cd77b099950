"""Decides whether to try a repro notebook, and puts the outcome into words."""

import ast
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from distdebug.export import rerun
from distdebug.export.contents import Contents
from distdebug.recording import events as ev

QUICK = 20.0
"""The most seconds for which a job may have run, if its repro is to be tried unasked."""
_PATIENCE = 90
"""Seconds for importing torch and running the notebook's own cells, whose time no recording has."""
_LOCAL_LAUNCHERS = re.compile(r"python[\d.]*|torchrun|accelerate|fabric")
_PATH = re.compile(r"(?:^|[\s=>'\"]|file://)((?:/[\w.-]+)+|\.\.(?=/|$))")
_DEFAULT_PORT = 29500
_ASK = "Pass check=True (in a terminal, --check) to run it"


@dataclass(frozen=True)
class Outcome:
    reproduced: bool | None
    """None if the notebook was not run, or not to its end."""
    detail: str

    def __str__(self) -> str:
        return {
            True: "Checked: run in a new process and an empty folder, this repro gave the same result.",
            False: "This repro does NOT reproduce.",
            None: "Not checked, so this repro may not reproduce.",
        }[self.reproduced] + f" {self.detail}".rstrip()


Runner = Callable[[list[str], float], Outcome]
"""Runs a repro's code cells, within some seconds."""


def check(
    contents: Contents, cells: list[str], run: Runner, wanted: bool | None, *, live: bool, is_open: bool
) -> Outcome:
    """`live` says that the job is this process's own, and `is_open` that its ranks are still there."""
    if not contents.has_code:
        return Outcome(False, "The recording does not hold the code that was run.")
    if wanted is False:
        return Outcome(None, "The check was turned off.")
    if wanted is None and (reason := next(_objections(contents, live, is_open), None)):
        return Outcome(None, f"{reason} {_ASK}.")
    return run(cells, rerun.timeout(contents) + 120 if wanted else _PATIENCE + 2 * contents.seconds)


def _objections(contents: Contents, live: bool, is_open: bool) -> Iterator[str]:
    """Yield the reasons not to run a job's code a second time unasked."""
    recording = contents.recording
    if not live:
        yield "A loaded recording's code is never run unasked."
    if not any(finding.severity != "info" for finding in contents.report.findings):
        yield "This run has no finding to look for."
    if contents.seconds > QUICK:
        yield f"The job ran for {contents.seconds:.0f} s."
    if contents.gpus and not recording.manifest.simulated_gpus:
        yield "A second run would take memory on the job's GPUs."
    commands = [each.recipe.args for each in recording.provenance.commands if each.recipe.kind == "command"]
    for program in (PurePosixPath(words[0]).name for words in commands):
        if recording.unjoined[1:] or not _LOCAL_LAUNCHERS.fullmatch(program):
            yield f"`{program}` may reach beyond this machine."
    constants = list(_constants(contents))
    for path in (path for text in constants for path in _PATH.findall(text)):
        top = "/".join(path.split("/")[:2])
        if path == ".." or (top not in ("/dev", "/proc", "/sys") and os.path.exists(top)):
            yield f"The code names {path}, outside its folder, where a second run could overwrite your files."
    calls = (call for rank in recording.ranks for call in rank.run.events(ev.RendezvousBegan))
    for port in {call.port for call in calls if call.port} if is_open and commands else ():
        if port == _DEFAULT_PORT or any(re.search(rf"\b{port}\b", text) for text in constants):
            yield f"The job still holds port {port}: close it first."


def _constants(contents: Contents) -> Iterator[str]:
    """Yield the strings and numbers in everything that the notebook runs, but for docstrings."""
    nodes = [node for tree in rerun.trees(contents) for node in ast.walk(tree)]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return (str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
