import pytest
from helpers import ok

from distdebug.recording.folder import Folder
from distdebug.recording.logs import STAMP, Log
from distdebug.views.logs import page


@pytest.fixture
def logs(workspace):
    """Makes logs from each rank's (time, bytes) writes."""

    def make(*ranks):
        folder = Folder(workspace)
        for rank, writes in enumerate(ranks):
            data = stamps = b""
            for t, written in writes:
                stamps += STAMP.pack(len(data), t)
                data += written
            folder.log(rank).write_bytes(data)
            folder.log_times(rank).write_bytes(stamps)
        return [Log(folder, rank) for rank in range(len(ranks))]

    return make


def shown(logs, size=50, **options):
    return [row.labelled() for row in page(logs, size, **options).rows]


def test_all_kinds_of_output_survive_sigkill(script):
    job = script("""
        import ctypes, logging, subprocess
        print("python", end="")
        print(" stderr", file=sys.stderr)
        logging.warning("logging")
        ctypes.CDLL(None).printf(b"C without a newline ")
        subprocess.run(["echo", "child"])
        sys.stdout.buffer.write(b"bad \\xff byte")
        os.kill(os.getpid(), 9)
    """)
    assert job.wait().status == "failed"
    assert job.logs(1).endswith("python stderr\nWARNING:root:logging\nC without a newline child\nbad � byte")


def test_real_ranks_merge_in_time_order(script):
    job = script("for turn in range(6):\n    if turn % 2 == rank: print(turn)\n    dist.barrier(); time.sleep(0.001)")
    ok(job.wait())
    assert shown(job._session.logs())[-6:] == [f"[{turn % 2}] {turn}" for turn in range(6)]


@pytest.mark.slow
def test_a_million_lines_are_all_kept_and_can_be_searched(script):
    job = script("for n in range(500_000): print('line', n)", prelude="")
    ok(job.wait())
    assert job.logs(0).count("\n") == job.logs(1).count("\n") == 500_000
    assert len(shown(job._session.logs(), 300)) == 300
    assert "line 123456" in shown(job._session.logs(), search="LINE 123456")[0]


def test_identical_lines_fold_and_each_rank_keeps_its_order(logs):
    both = logs([(1, b"a0\nsame\nb0\n")], [(2, b"a1\n"), (3, b"same\nb1\n")])
    assert shown(both) == ["[0] a0", "[1] a1", "[0-1] same", "[0] b0", "[1] b1"]


def test_lines_far_apart_in_time_do_not_fold(logs):
    assert shown(logs([(1, b"same\n")], [(100, b"same\n")])) == ["[0] same", "[1] same"]


def test_opposite_orders_lose_no_line(logs):
    assert shown(logs([(1, b"x\ny\n")], [(2, b"y\nx\n")])) in (
        ["[0] x", "[0-1] y", "[1] x"],
        ["[1] y", "[0-1] x", "[0] y"],
    )


def test_progress_bars_update_in_place(logs):
    assert shown(logs([(1, b"\r10%\r50%\r100%\ndone\r\n\r1%")])) == ["[0] 100%", "[0] done", "[0] 1%"]
    stacked = b"\router 0" + b"".join(b"\n\rinner %d\x1b[A" % n for n in range(30)) + b"\router 1"
    assert shown(logs([(1, b"first\n" + stacked)])) == ["[0] first", "[0] outer 1", "[0] inner 29"]


def test_a_very_long_line_is_cut_and_its_neighbours_stay(logs):
    before, long, after = shown(logs([(1, b"before\nstart" + b"x" * 1_000_000 + b"\nafter\n")]))
    assert (before, long[:9], after) == ("[0] before", "[0] start", "[0] after")
    assert len(long) < 3_000


def test_paging_back_visits_every_line_once(logs):
    both = logs(*([(n + rank / 2, b"%d of %d %s\n" % (n, rank, b"." * 500)) for n in range(200)] for rank in range(2)))
    seen, end = [], {}
    while end is not None:
        current = page(both, 30, end=end)
        seen, end = current.rows + seen, current.earlier
    assert [row.text.rstrip(" .") for row in seen] == [f"{n} of {rank}" for n in range(200) for rank in range(2)]
