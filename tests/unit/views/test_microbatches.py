"""A pipeline on the timeline, on a made-up recording whose times are exact."""

from made_up import MadeUpJob

from distdebug.recording import events as ev
from distdebug.views.figure import draw


def test_each_stage_shows_its_microbatches_and_its_bubble():
    job = MadeUpJob(2)
    first, second = ev.Microbatch(0, 0, "forward"), ev.Microbatch(1, 0, "forward")
    recv = job.issue(1, "recv", peer=0, microbatch=second, wait=None, t=1)
    job.add(0, ev.StageRan(first, since=1), 4)
    job.add(1, ev.Completed(recv, since=1), 4)
    job.add(1, ev.StageRan(second, since=4), 4.5)
    job.add(1, ev.StageRan(ev.Microbatch(1, 0, "backward"), since=4.5), 5)
    job.now = 5
    shown = job.finish().timeline_window()
    drawn = [[(it.labels[-1], it.start, it.end) for it in lane if it.kind != "other"] for lane in shown.lanes]
    assert drawn == [[("F0", 1, 4)], [("F0", 4, 4.5), ("B0", 4.5, 5), ("bubble", 1, 4)]]
    assert "0% on stage 0 (rank 0), 75% on stage 1 (rank 1)" in shown.notes[0]
    assert "50% on stage 1" in job.timeline_window((3, 5)).notes[0]
    assert [text.get_text() for text in draw(shown).axes[0].texts] == ["F0", "F0", "B0"]
