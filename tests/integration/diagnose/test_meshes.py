"""Findings on a 2x2 mesh. All the cells share one job."""

from helpers import check, ok
from mesh_programs import BUGS, CORRECT, SETUP


def test_a_2x2_mesh(cells):
    job = cells(4)
    ok(job.run(SETUP))
    for name, (code, (rule, ranks, *words)) in BUGS.items():
        report = job.run(code)
        print(name, report, sep="\n")
        check(report, "ok", rule, ranks, *words)
        assert (len(report.findings), report.notes) == (1, []), report
    for name, code in CORRECT.items():
        print(name)
        ok(report := job.run(code))
        assert report.notes == []

    # A group keeps its dimension's name when an interrupt rebuilds it.
    for _ in range(2):
        report = job.run("train(split(net()), batches(dp, 4 + (rank == 1), 8))")
        check(report, "hung", "different-shape", [0, 1], "in the tp group of ranks 0-1", "[5, 8]", "`model.3`")
        job.interrupt()
    assert "The tp group of ranks 2-3" in str(job.collectives())
