"""The timeline, its findings and the profiler. What depends on the clock uses made-up recordings."""

import json
import random
from collections import Counter
from xml.etree import ElementTree

import pytest
from helpers import check, eventually, ok
from story import Story

import distdebug
from distdebug.diagnose import assess
from distdebug.errors import UsageError
from distdebug.recording import events as ev
from distdebug.recording.phase_totals import SUMMED
from distdebug.views.figure import png
from distdebug.views.profile import Profile
from distdebug.views.timeline import Timeline, window

LINES = {"data": 1, "forward": 2, "backward": 3, "optimizer": 4, "other": 5, "span": 6}
USUAL = {"data": 0.01, "forward": 0.03, "backward": 0.05, "optimizer": 0.01, "other": 0.0}


class Training(Story):
    """A loop whose ranks meet in an all_reduce after each step."""

    def __init__(self, nproc):
        super().__init__(nproc)
        self.t, self.ranks = 1.0, range(nproc)
        for rank in self.ranks:
            self.tell(rank, ev.Started(1, ""), self.t)
            for line in LINES.values():
                self.tell(rank, ev.Site(line, (ev.Frame("train.py", line, "main", "", True),)))
            self.tell(rank, ev.Call(1, LINES["other"], "a", "all_reduce", ((256,),), "float32", sizes=(256,)))

    def run(self, steps, changes=lambda rank, step: {}, span=""):
        for step in range(steps):
            seq = next(self.ids)
            came = [self._step(rank, seq, USUAL | changes(rank, step), span) for rank in self.ranks]
            self.t = max(came) + 0.001
            for rank in self.ranks:
                self.tell(rank, ev.Completed(seq, since=came[rank]), self.t)
        return self

    def _step(self, rank, seq, seconds, span):
        if span:
            self.tell(rank, ev.Step("span", LINES["span"], span), self.t)
        self.tell(rank, ev.Step("batch", LINES["data"], since=self.t), t := self.t + seconds["data"])
        for phase in ("forward", "backward"):
            self.tell(rank, ev.Step(phase, LINES[phase]), t)
            self.tell(rank, ev.Ended(phase), t := t + seconds[phase])
        self.tell(rank, ev.Step("optimizer", LINES["optimizer"], since=t), t := t + seconds["optimizer"])
        t += seconds["other"]
        if span:
            self.tell(rank, ev.Ended("span"), t)
        self.tell(rank, ev.Issued(seq, 1, seq), t)
        return t

    def findings(self):
        for rank in self.ranks:
            self.tell(rank, ev.Finished(1), self.t)
        verdict = assess(self.recording, self.t)
        assert verdict.status == "ok"
        return verdict.findings

    def window(self, bounds=None):
        return window(self.recording, assess(self.recording, self.t).findings, bounds)


def totals(shown, rank):
    return dict(zip(SUMMED, (sum(each) * shown.slot for each in zip(*shown.shares[rank], strict=True)), strict=True))


def test_a_real_job_shows_its_phases_spans_and_waits_with_the_users_lines(script):
    job = script("""
        import distdebug
        model = DDP(nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters())
        @distdebug.span("validation")
        def validate():
            dist.all_reduce(torch.ones(256))
        with distdebug.span("epoch"):
            for batch in DataLoader(torch.ones(3, 2)):
                model(batch).sum().backward()
                optimizer.step()
            while not os.path.exists("go"):
                time.sleep(0.02)
            validate()
    """)
    eventually(lambda: "RAM of each rank: up to" in str(job.timeline()))
    open("go", "w").close()
    ok(job.wait())
    for timeline in (job.timeline(), distdebug.load(job.path).timeline()):
        for lane in timeline._window.lanes:
            assert [s.kind for s in lane if s.kind not in ("wait", "span")] == [*SUMMED[:4]] * 3
            assert [(s.text.split()[0], s.depth) for s in lane if s.kind == "span"] == [("epoch", 0), ("validation", 1)]
            assert all(s.text.endswith("model(batch).sum().backward()") for s in lane if s.kind == "backward")
        waits = [s.text for lane in timeline._window.lanes for s in lane if s.kind == "wait"]
        assert any("float32[256] (1.0 KiB)" in text and "dist.all_reduce(" in text for text in waits)
        assert "Span 'validation'" in str(timeline)


def test_a_span_does_nothing_outside_a_rank():
    with distdebug.span("alone"):
        assert distdebug.span("decorated")(abs)(-1) == 1


def test_a_wait_inside_a_phase_counts_only_as_waiting():
    story = Training(1)
    story.tell(0, ev.Step("backward", 3), 1)
    for op, since in ((1, 2), (2, 3)):
        story.tell(0, ev.Issued(op, 1, op), since)
    story.tell(0, ev.Completed(1, since=2), 4)
    story.tell(0, ev.Completed(2, since=3), 5)
    story.tell(0, ev.Ended("backward"), 8)
    story.tell(0, ev.Finished(1), 11)
    row = str(Timeline(story.window())).splitlines()[1]
    assert row.split() == ["rank", "0", "-", "-", "4.00", "s", "-", "3.00", "s", "3.00", "s"]


def test_zooming_in_keeps_the_spans_that_began_long_before():
    story = Training(1)
    story.tell(0, ev.Step("span", 6, "epoch"), story.t)
    lane = story.run(200, span="step").window((15.0, 15.01)).lanes[0]
    assert [s.text.split()[0] for s in lane if s.kind == "span"] == ["epoch", "step"]


@pytest.mark.parametrize(("nproc", "steps"), [(2, 3600), (64, 60)])
def test_a_long_run_is_downsampled_says_so_and_keeps_exact_totals(nproc, steps):
    story = Training(nproc).run(steps, lambda rank, step: {"forward": 0.929 if rank else 0.429})
    shown = story.window()
    assert shown.sampled
    assert "Downsampled" in shown.notes[0]
    assert len(json.dumps([shown.lanes, shown.shares])) < 300_000
    each_step = {"data": 0.01, "forward": 0.429, "backward": 0.05, "optimizer": 0.01, "wait": 0.501}
    assert totals(shown, 0) == pytest.approx({kind: steps * each for kind, each in each_step.items()}, abs=0.01)
    close = story.window((20.0, 23.0))
    assert not close.sampled
    assert {round(s.end - s.start, 3) for s in close.lanes[0] if s.kind == "forward"} == {0.429}
    assert png(shown).startswith("iVBORw0KGgo")  # a PNG's signature, in base64


def test_watching_a_run_gives_the_same_sums_as_reading_it_afterwards():
    def uneven(seed):
        chance = random.Random(seed)
        return lambda rank, step: {"data": chance.choice([0.01, 0.01, 2]), "backward": chance.random()}

    watched, unwatched = Training(2), Training(2)
    for seed in range(40):
        watched.run(3, uneven(seed)).tell(None, ev.Sampled({}), watched.t + 0.5)  # while the next batch loads
        watched.window()
        unwatched.run(3, uneven(seed)).tell(None, ev.Sampled({}), unwatched.t + 0.5)
    for ours, theirs in zip(watched.window().shares[0], unwatched.window().shares[0], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-6)


def test_downsampling_keeps_a_memory_spike_and_does_not_bridge_a_pause():
    story = Training(1)
    for n in range(7200):
        story.tell(None, ev.Sampled({0: (50.0, 2**33 if n == 3001 else 2**30)}), 1 + n / 2 + 600 * (n > 5000))
    values = [value for _, value in story.window().tracks[-1].series[0].points]
    assert len(values) < 400
    assert (values.count(8), values.count(None)) == (1, 1)
    assert "No GPU was found, so there are no GPU tracks." in story.window().notes


def test_the_figure_marks_a_finding_where_it_begins():
    story = Training(3).run(5)
    for rank in story.ranks:
        story.tell(rank, ev.Call(2, 5, "a", "barrier" if rank else "broadcast"))
        story.tell(rank, ev.Issued(99, 2, 6), 3.0)
        story.tell(rank, ev.Waiting((99,), "held", 3.0), 3.0)
    lanes, *tracks = Timeline(story.window()).figure().axes
    assert [line.get_xdata()[0] for line in lanes.lines] == [2.0]
    assert lanes.get_title("right").startswith("rank 0 called broadcast")
    assert [label.get_fontweight() for label in lanes.get_yticklabels()] == ["bold", "normal", "normal"]
    assert [axes.get_title("left") for axes in tracks] == [f"{x} of each rank: not available" for x in ("CPU", "RAM")]


@pytest.mark.parametrize(
    ("phase", "span", "words"),
    [
        ("data", "", "data loading at train.py:1"),
        ("backward", "", "backward at train.py:3"),
        ("backward", "step", "backward at train.py:3"),
        ("other", "step", "the span 'step' at train.py:6"),
        ("other", "", "other code"),
    ],
)
def test_a_straggler_is_named_with_its_phase(phase, span, words):
    story = Training(4).run(40, lambda rank, step: {phase: USUAL[phase] + 0.07 * (rank == 2)}, span)
    (finding,) = story.findings()
    assert (finding.family, finding.rule, finding.severity, finding.ranks) == ("slow", "straggler", "info", [2])
    assert "waited 2.8 s" in finding.summary
    assert f"longer in {words}." in finding.summary


def test_ranks_starved_by_their_loader_are_named():
    (finding,) = Training(2).run(20, lambda rank, step: {"data": 0.27}).findings()
    assert (finding.rule, finding.ranks) == ("starved", [0, 1])
    assert "75% of the time waiting for the DataLoader at train.py:1" in finding.summary


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(lambda rank, step: {}, id="even"),
        pytest.param(lambda rank, step: {"forward": random.Random(f"{rank} {step}").uniform(0, 0.3)}, id="jitter"),
        pytest.param(lambda rank, step: {"forward": 0.5 * (rank == step % 4)}, id="taking turns"),
        pytest.param(lambda rank, step: {"other": 30 * (rank == 0 and step == 50)}, id="one checkpoint"),
        pytest.param(lambda rank, step: {"data": 30 if step == 0 else 0.01}, id="workers starting"),
        pytest.param(lambda rank, step: {"other": 0.015 * (rank == 0)}, id="a little logging"),
    ],
)
def test_a_job_without_a_lasting_loss_stays_quiet(changes):
    assert Training(4).run(100, changes).findings() == []


def test_out_of_memory_shows_what_held_it_and_the_timeline_has_the_simulated_gpu(cells):
    job = cells(1, simulate_gpus=1, simulate_gpu_memory="16MiB")
    report = job.run("model, kept = nn.Linear(256, 256).cuda(), []\nwhile True: kept.append(model(model.weight))")
    finding = check(report, "failed", "out-of-memory", [0], "with their graphs", "parameters of `model`")
    assert finding.hint.startswith("keep less in `kept`")
    assert "Simulated GPU memory: up to" in str(job.timeline())
    finding = check(job.run("torch.empty(2**40, device='cuda')"), "failed", "out-of-memory", [0], "asked for at once")
    assert "kept" not in finding.hint


def test_profile_finds_each_ranks_own_line(cells):
    job = cells()
    job.run("def spin():\n while True: pass\ndef nap():\n while True: time.sleep(1)")
    job.run("print('begun', flush=True); (spin, nap)[rank]()", timeout=0)
    eventually(lambda: all("begun" in job.logs(rank) for rank in range(2)))
    profile = job.profile(1)
    for rank, code in enumerate(("while True: pass", "while True: time.sleep(1)")):
        assert code in str(profile).split("\n\n")[rank]
        assert code in "".join(ElementTree.fromstring(profile.svg(rank)).itertext())
    job.close()
    with pytest.raises(UsageError, match="ended"):
        job.profile(1)


def test_a_flame_graph_escapes_code_and_reaches_the_users_frames_in_a_deep_model():
    plumbing = tuple(ev.Frame("torch/module.py", 1, f"Module.{name}") for name in ("_wrapped_call_impl", "_call_impl"))
    stack = (*(*plumbing, ev.Frame("torch/layer.py", 1, "forward")) * 20, ev.Frame("net.py", 7, "f", "a <b> c", True))
    profile = Profile({0: Counter({stack: 5})})
    assert "net.py:7 a &lt;b&gt; c" in profile._repr_html_()
    with pytest.raises(UsageError, match="Rank 1"):
        profile.svg(1)


def test_span_as_a_decorator_needs_a_name():
    assert distdebug.span("load")(lambda: 3)() == 3
    with pytest.raises(distdebug.UsageError, match="needs a name"):
        distdebug.span(print)
