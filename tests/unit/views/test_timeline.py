"""The timeline, on made-up recordings whose times are exact."""

import json
import random

import pytest
from made_up import LAUNCHER, MadeUpJob

from distdebug.recording import events as ev
from distdebug.recording import trimming
from distdebug.recording.phase_totals import SUMMED
from distdebug.views.figure import png
from distdebug.views.timeline import Timeline


def totals(shown, rank):
    return dict(zip(SUMMED, (sum(each) * shown.slot for each in zip(*shown.shares[rank], strict=True)), strict=True))


def test_a_wait_inside_a_phase_counts_only_as_waiting():
    job = MadeUpJob(1, now=1.0)
    job.begin(0, "backward", 1)
    first, second = (job.issue(0, "all_reduce", seq=seq, wait=None, t=t) for seq, t in ((1, 2), (2, 3)))
    job.add(0, ev.Completed(first, since=2), 4)
    job.add(0, ev.Completed(second, since=3), 5)
    job.add(0, ev.Ended("backward"), 8)
    job.add(0, ev.Finished(1), 11)
    row = str(Timeline(job.timeline_window())).splitlines()[1]
    assert row.split() == ["rank", "0", "-", "-", "4.00", "s", "-", "3.00", "s", "3.00", "s"]


def test_other_code_is_drawn_with_its_line_but_a_pause_and_an_idle_rank_are_not():
    job = MadeUpJob(1, now=1.0)
    job.add(0, ev.Lingered(job.site(0, 7)), 2)
    job.add(0, ev.Paused("breakpoint", "", job.site(0, 8)), 3)
    job.add(0, ev.Unpaused(), 10)
    job.add(0, ev.Finished(1), 11)
    job.add(LAUNCHER, ev.RunStarted(2, (0,), cell=True), 20)
    job.add(0, ev.Finished(2), 21)
    shown = job.timeline_window()
    assert [(s.kind, s.start, s.end) for s in shown.lanes[0]] == [("other", 0, 2), ("other", 9, 10), ("other", 19, 20)]
    assert ["train.py:7" in s.text for s in shown.lanes[0]] == [True, False, False]
    header, row = str(Timeline(shown)).splitlines()[:2]
    assert header.split()[-4:] == ["other", "code", "not", "running"]
    assert row.split()[-4:] == ["4.00", "s", "16.00", "s"]


def test_thinning_out_a_live_job_keeps_its_gpu_peaks(monkeypatch):
    monkeypatch.setattr(trimming, "_MOST_SAMPLES", 10)
    job = MadeUpJob(1, now=1.0)
    for n in range(100):
        job.add(LAUNCHER, ev.Sampled({}), 1 + n)
        job.add(0, ev.GpuMemory("cuda:0", "", 2**20 * (40 if n == 33 else 1), 0), 1 + n)
    trimming.trim(job.recording)
    values = job.track("Allocated by torch")["rank 0 on cuda:0"]
    assert (max(values), len(values) < 10) == (40, True)


def test_zooming_in_keeps_the_spans_that_began_long_before():
    job = MadeUpJob(1, now=1.0)
    job.begin(0, "span", name="epoch")
    lane = job.train(200, span="step").timeline_window((15.0, 15.01)).lanes[0]
    assert [s.text.split()[0] for s in lane if s.kind == "span"] == ["epoch", "step"]


@pytest.mark.parametrize(("nproc", "steps"), [(2, 3600), (64, 60)])
def test_a_long_run_is_downsampled_says_so_and_keeps_exact_totals(nproc, steps):
    job = MadeUpJob(nproc, now=1.0).train(steps, lambda rank, step: {"forward": 0.929 if rank else 0.429})
    shown = job.timeline_window()
    assert shown.sampled
    assert "Downsampled" in shown.notes[0]
    assert len(json.dumps([shown.lanes, shown.shares])) < 300_000
    each_step = {"data": 0.01, "forward": 0.429, "backward": 0.05, "optimizer": 0.01, "wait": 0.501, "other": 0}
    assert totals(shown, 0) == pytest.approx({kind: steps * each for kind, each in each_step.items()}, abs=0.01)
    close = job.timeline_window((20.0, 23.0))
    assert not close.sampled
    assert {round(s.end - s.start, 3) for s in close.lanes[0] if s.kind == "forward"} == {0.429}
    assert png(shown).startswith("iVBORw0KGgo")  # a PNG's signature, in base64


def test_watching_a_run_gives_the_same_sums_as_reading_it_afterwards():
    def uneven(seed):
        chance = random.Random(seed)
        return lambda rank, step: {"data": chance.choice([0.01, 0.01, 2]), "backward": chance.random()}

    watched, unwatched = MadeUpJob(2, now=1.0), MadeUpJob(2, now=1.0)
    for seed in range(40):
        watched.train(3, uneven(seed)).add(LAUNCHER, ev.Sampled({}), watched.now + 0.5)  # while the next batch loads
        watched.timeline_window()
        unwatched.train(3, uneven(seed)).add(LAUNCHER, ev.Sampled({}), unwatched.now + 0.5)
    for ours, theirs in zip(watched.timeline_window().shares[0], unwatched.timeline_window().shares[0], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-6)


def test_downsampling_keeps_a_memory_spike_and_does_not_bridge_a_pause():
    job = MadeUpJob(1, now=1.0)
    for n in range(7200):
        job.add(LAUNCHER, ev.Sampled({0: (50.0, 2**33 if n == 3001 else 2**30)}), 1 + n / 2 + 600 * (n > 5000))
    values = [value for _, value in job.timeline_window().tracks[-1].series[0].points]
    assert len(values) < 400
    assert (values.count(8), values.count(None)) == (1, 1)
    assert "No GPU was found, so there are no GPU tracks." in job.timeline_window().notes


def test_the_figure_marks_a_finding_where_it_begins():
    job = MadeUpJob(3, now=1.0).train(5)
    for rank in job.ranks:
        job.issue(rank, "barrier" if rank else "broadcast", seq=6, line=5, wait="held", t=3.0)
    lanes, *tracks = Timeline(job.timeline_window()).figure().axes
    assert [line.get_xdata()[0] for line in lanes.lines] == [2.0]
    assert lanes.get_title("right").startswith("rank 0 called broadcast")
    assert [label.get_fontweight() for label in lanes.get_yticklabels()] == ["bold", "normal", "normal"]
    assert [axes.get_title("left") for axes in tracks] == [f"{x} of each rank: not available" for x in ("CPU", "RAM")]
