"""Random work in a notebook never runs old code unannounced, leaks a rank, or exports a repro that wrongly is whole."""

import random
import re

import psutil
import pytest
from helpers import eventually, is_gone
from notebook_kernel import Kernel

WORK = """\
def work(quietly=False):
    import helper, torch.distributed as dist
    print("ran", {function}, helper.version(), Config.size)
    if not quietly and dist.get_rank() == 1:
        {fault}
"""
FAULTS = ["raise KeyError(Config.size)", "dist.barrier()", "pass"]
OPEN = "distdebug.launcher.session.open_jobs"


class Notebook:
    """Each public method is something that a user does, with the checks that must hold after it."""

    def __init__(self, kernel, folder, rng):
        self._kernel, self._folder, self._rng = kernel, folder, rng
        self._versions = {"function": 0, "module": 0, "setting": 0}
        self._shown = ""
        self._ranks = set()
        self._exports = 0
        self._run("class Config:\n    size = 0")
        self.edit_module(), self.edit_function(), self.launch()

    def _run(self, code, *, may_fail=False):
        status, text, _ = self._kernel.run(code)
        assert may_fail or status == "ok", f"{code}\n{text}"
        self._shown += text
        print(code, text, sep="\n")
        return text

    def _value(self, expression):
        return eval(self._kernel.text(f"print(repr({expression}))"))

    def _next(self, what):
        self._versions[what] += 1
        return self._versions[what]

    def _check_that_the_latest_ran(self):
        assert self._value("job.wait().status") in ("ok", "failed", "hung")
        latest = "ran {function} {module} {setting}".format(**self._versions)
        eventually(lambda: re.findall(r"ran .*", self._value("job.logs(1)"))[-1:] == [latest])

    def edit_function(self):
        self._run(WORK.format(function=self._next("function"), fault=self._rng.choice(FAULTS)))

    def edit_module(self):
        (self._folder / "helper.py").write_text(f"def version():\n    return {self._next('module')}\n")

    def edit_setting(self):
        self._run(f"Config.size = {self._next('setting')}")

    def toggle_autoreload(self):
        self._run(f"%reload_ext autoreload\n%autoreload {self._rng.choice([0, 2])}")

    def launch(self):
        self._run("job = distdebug.launch(work)")
        self._check_that_the_latest_ran()

    def restart(self):
        self._run("job.restart()")
        self._check_that_the_latest_ran()

    def interrupt(self):
        self._run("job.interrupt()")

    def start(self):
        self._run("%distdebug start\ndistdebug.current().push(work=work)")

    def cell(self):
        if not self._value(f"len({OPEN})"):
            self.start()
        text = self._run("%%ranks\nwork(quietly=True)")
        function, module, _ = map(int, re.search(r"ran (\d+) (\d+) (\d+)", text).groups())
        assert (function != self._versions["function"]) == ("redefined `work`" in text), text
        assert (module != self._versions["module"]) == ("helper.py has changed" in text), text

    def export(self):
        self._exports += 1
        if self._exports <= 2:  # each check starts torch anew
            self._run(f"exported = job.export('repro{self._exports}.ipynb', check=True)")
            assert self._value("exported.missing or exported.reproduced"), self._run("exported")

    def _check_for_leaks(self):
        jobs = self._value(f"[(it.number, [each.pid for each in it.workers.processes().values()]) for it in {OPEN}]")
        self._ranks |= {psutil.Process(pid) for _, pids in jobs for pid in pids}
        owned = {pid for _, pids in jobs for pid in pids}
        eventually(lambda: all(is_gone(rank) or rank.pid in owned for rank in self._ranks))
        for row, number, rest in re.findall(r"(?m)^([* ]+(\d+) +(.*))", self._run("%distdebug jobs")):
            is_reachable = row.startswith("*") or rest.startswith(("job ", "cells:"))
            assert is_reachable or f"%distdebug stop {number}`" in self._shown or f"use {number}`" in self._shown, row


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("seed", range(2))
def test_random_work_in_a_notebook(seed, workspace):
    rng, kernel = random.Random(seed), Kernel(workspace)
    actions = [name for name in vars(Notebook) if not name.startswith("_")] + ["cell", "launch", "edit_function"]
    try:
        notebook = Notebook(kernel, workspace, rng)
        for action in rng.sample(actions * 3, len(actions) * 3):
            getattr(notebook, action)()
            notebook._check_for_leaks()
    finally:
        kernel.close()
