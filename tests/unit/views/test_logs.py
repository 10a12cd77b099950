"""Merging, folding and paging, on made-up logs."""

from made_up import write_logs

from distdebug.views.logs import page


def shown(logs, size=50, **options):
    return [row.labelled() for row in page(logs, size, **options).rows]


def test_identical_lines_fold_and_each_rank_keeps_its_order():
    both = write_logs([(1, b"a0\nsame\nb0\n")], [(2, b"a1\n"), (3, b"same\nb1\n")])
    assert shown(both) == ["[0] a0", "[1] a1", "[0-1] same", "[0] b0", "[1] b1"]


def test_lines_far_apart_in_time_do_not_fold():
    assert shown(write_logs([(1, b"same\n")], [(100, b"same\n")])) == ["[0] same", "[1] same"]


def test_opposite_orders_lose_no_line():
    assert shown(write_logs([(1, b"x\ny\n")], [(2, b"y\nx\n")])) in (
        ["[0] x", "[0-1] y", "[1] x"],
        ["[1] y", "[0-1] x", "[0] y"],
    )


def test_progress_bars_update_in_place():
    assert shown(write_logs([(1, b"\r10%\r50%\r100%\ndone\r\n\r1%")])) == ["[0] 100%", "[0] done", "[0] 1%"]
    stacked = b"\router 0" + b"".join(b"\n\rinner %d\x1b[A" % n for n in range(30)) + b"\router 1"
    assert shown(write_logs([(1, b"first\n" + stacked)])) == ["[0] first", "[0] outer 1", "[0] inner 29"]


def test_a_very_long_line_is_cut_and_its_neighbours_stay():
    before, long, after = shown(write_logs([(1, b"before\nstart" + b"x" * 1_000_000 + b"\nafter\n")]))
    assert (before, long[:9], after) == ("[0] before", "[0] start", "[0] after")
    assert len(long) < 3_000


def test_a_search_covers_the_whole_of_a_long_line():
    for before in (3_000, 100_000, 1_000_000):
        logs = write_logs([(1, b"first\n" + b"x" * before + b" Needle " + b"y" * 300_000 + b"\nlast\n")])
        (found,) = shown(logs, search="needle")
        assert "x Needle y" in found and len(found) < 3_000


def test_paging_back_visits_every_line_once():
    both = write_logs(
        *([(n + rank / 2, b"%d of %d %s\n" % (n, rank, b"." * 500)) for n in range(200)] for rank in range(2))
    )
    seen, end = [], {}
    while end is not None:
        current = page(both, 30, end=end)
        seen, end = current.rows + seen, current.earlier
    assert [row.text.rstrip(" .") for row in seen] == [f"{n} of {rank}" for n in range(200) for rank in range(2)]
