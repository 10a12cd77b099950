"""Output, values, files and versions of torch at their worst."""

import sys
from pathlib import Path

import pytest
import watched
from helpers import PRELUDE, SUM, check, ok, printed

import distdebug


def test_a_100_mb_line_and_invalid_utf8(script):
    job = script("os.write(1, b'\\xff\\xfe first\\n'); rank or print('x' * 100_000_000); print('last')")
    ok(job.wait())
    shown = str(job.logs())
    assert "first" in shown and "last" in shown and len(shown) < 10_000
    assert len(job.logs(0)) > 100_000_000 and printed(job, 1) == "\ufffd\ufffd first\nlast\n"


def test_values_that_are_huge_or_misbehave(cells):
    job = cells()
    assert len(ok(job.run("torch.zeros(30_000_000)"))[1]) == 30_000_000
    assert "generator" in ok(job.run("(n for n in ())"))[0]
    job.run("class Raises:\n    def __repr__(self): raise KeyError\n    def __reduce__(self): raise KeyError")
    assert "repr raised KeyError" in ok(job.run("Raises()"))[0]
    job.run("class Blocks:\n    def __repr__(self): time.sleep(600)\n    def __reduce__(self): raise KeyError")
    assert "no result within" in job.eval("Blocks()", timeout=0.2)[0].reason
    assert "repr did not return" in ok(job.run("Blocks()"))[0]
    assert ok(job.run(SUM))[0] == 200


def test_input_fails_instead_of_waiting(script):
    report = script("if rank: input('go on?')  # here\ndist.barrier()").wait()
    check(report, "failed", "exception", [1], "EOFError", "no keyboard")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: ("# -*- coding: latin-1 -*-\n" + text).encode("latin-1"),
    ],
    ids=["CRLF", "BOM", "coding line"],
)
def test_scripts_as_people_save_them(encode):
    path = Path("mes expériences/train é.py")
    path.parent.mkdir()
    path.write_bytes(encode(PRELUDE + "dist.init_process_group('gloo')\nif rank == len('é'):\n    dist.barrier()\n"))
    job = distdebug.launch(path, 3, out="résultats 1")
    (finding,) = job.wait().findings
    assert (finding.rule, finding.ranks, finding.locations[0].file) == ("conditional-collective", [1], str(path))
    assert "`if rank == len('é'):`" in str(finding)
    assert distdebug.load(job.export("à voir.ipynb")).report().findings == [finding]


@pytest.mark.slow
def test_a_probe_that_does_not_fit_says_so_and_the_rest_go_on():
    Path("sitecustomize.py").write_text(
        "import torch.nn.modules.module as module\ndel module.register_module_module_registration_hook\n"
    )
    job = distdebug.start(2, env={"PYTHONPATH": Path.cwd()})
    assert "The parameters probe failed and is off" in str(job.wait())
    assert job.run(PRELUDE + "if rank: dist.barrier()").status == "hung"


def test_opening_stderr_anew_erases_nothing_and_keeps_the_order(script):
    body = """
        for n in range(0, 60, 3):
            print(n)
            os.system(f"echo {n + 1} > /dev/stderr")
            with open("/dev/stdout", "w") as again:
                print(n + 2, file=again)
        os.write(1, b"x" * 2**20)
        os.kill(os.getpid(), 9)
    """
    job = script(body, 1)
    assert job.wait().status == "failed"
    assert printed(job, 0).split() == [*map(str, range(60)), "x" * 2**20]


def test_a_watched_command_and_its_ranks_may_open_stderr_anew():
    watched.write("print('one'); os.system('echo two > /dev/stderr'); print('three')")
    job = watched.watch(["sh", "-c", f"echo before; {sys.executable} train.py; echo after > /dev/stderr"])
    assert job.wait().status == "ok"
    assert (job.logs(1), job.logs("command")) == ("one\ntwo\nthree\n", "before\nafter\n")


def test_a_report_shows_a_result_whose_repr_raises():
    class Broken:
        def __repr__(self):
            raise AttributeError

    report = distdebug.launch(Broken, 1).wait()
    assert "Rank 0 returned <Broken whose repr raised AttributeError>" in str(report)


def test_a_lost_file_of_a_launched_rank_is_reported(script):
    with script("assert rank != 1; dist.barrier()", 3, out="run") as job:
        job.wait()
    Path("run/rank1.jsonl").unlink()
    assert "There is no record of rank 1" in str(distdebug.load("run").report())
