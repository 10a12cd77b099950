"""Recordings that outgrow their limit, which here is tiny. Each is compared with the same recording kept whole."""

import itertools
import math
import os
import shutil
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path
from random import Random

import msgspec
import pytest
from click.testing import CliRunner
from made_up import LAUNCHER, MadeUpJob

import distdebug
from distdebug.cli import main
from distdebug.diagnose import assess
from distdebug.diagnose.damage import conclusion
from distdebug.diagnose.fsdp import parting
from distdebug.recording import events as ev
from distdebug.recording import reader, segments, summary, tails, trimming
from distdebug.recording.decoding import decode
from distdebug.recording.folder import Folder
from distdebug.recording.reader import Reader
from distdebug.recording.writer import EventWriter
from distdebug.views.report import notes

LIMIT = 64_000
TENSOR = {"shapes": ((4,),), "dtype": "float32", "sizes": (4,)}
GRADIENTS = {"issuer": ev.Issuer.DDP, "role": ev.Role.GRADIENTS, **TENSOR}
FAULTS = ("none", "batches", "steps", "backward", "no_sync", "generation", "send", "old recv", "crash")


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


class Training(MadeUpJob):
    """Trains for epochs, and keeps each writer's events. The ranks write different amounts, so they rotate apart."""

    def __init__(self, seed):
        self.events, self.random = [], Random(seed)
        super().__init__(self.random.choice([2, 3]), now=100.0)
        self._numbers, self._passes = Counter(), itertools.count(1)
        self.odd = self.random.choice(self.ranks)
        self.others = [rank for rank in self.ranks if rank != self.odd]

    def add(self, rank, event, t=None):
        self.now += 0.001
        super().add(rank, event)
        self.events.append((rank, event))

    def exchange(self, ranks, op="all_reduce", line=3, *, hangs=False, **fields):
        fields = fields or TENSOR
        ids = {}
        for rank in ranks:
            self._numbers[rank] += 1
            ids[rank] = self.issue(rank, op, seq=self._numbers[rank], line=line, wait=hangs and "blocked", **fields)
        for rank, id in () if hangs else ids.items():
            self.add(rank, ev.Completed(id, since=self.now))

    def transfer(self, rank, op, peer, *, tag=0, wait=None):
        self._numbers[rank, op, tag] += 1
        return self.issue(rank, op, seq=self._numbers[rank, op, tag], line=7, wait=wait, peer=peer, tag=tag, **TENSOR)

    def step(self, ranks, kind, line, name="", **fields):
        for rank in ranks:
            self.add(rank, ev.Step(kind, self.site(rank, line), name, **fields))

    def forward(self, ranks, **fields):
        self.step(ranks, "forward", 2, "model", wrapper="DDP", **fields)
        for rank in ranks:
            self.add(rank, ev.Ended("forward"))

    def batch(self, ranks, name, *, hangs=False):
        self.step(ranks, "batch", 1, name, since=self.now)
        self.forward(ranks)
        self.step(ranks, "backward", 3)
        self.exchange(ranks, hangs=hangs, **GRADIENTS)
        for rank in () if hangs else ranks:
            self.add(rank, ev.Ended("backward"))
            self.step([rank], "optimizer", 4, since=self.now)
            for _ in range(self.random.randint(0, 2 * rank)):
                self.add(rank, ev.Lingered(2))

    def epoch(self, batches, *, ends=True):
        name = str(next(self._passes))
        self.step(self.ranks, "loader", 1, name)
        for _ in range(batches):
            self.batch(self.ranks, name)
            for rank, id in enumerate([self.transfer(0, "send", 1), self.transfer(1, "recv", 0)]):
                self.add(rank, ev.Completed(id))
        self.step(self.ranks if ends else [], "exhausted", 1, name)
        return name

    def run(self, fault):
        odd, others, ranks = [self.odd], self.others, self.ranks
        epochs, batches = self.random.choice([(1, 90), (3, 40), (110, 1)])
        self.epoch(batches)
        early = self.transfer(1, "recv", 0, tag=5) if fault == "old recv" else None
        for _ in range(epochs - 1):
            self.epoch(batches)
        name = self.epoch(batches, ends=False)
        if fault in ("batches", "steps"):
            self.step(others if fault == "batches" else [], "exhausted", 1, name)
            self.batch(odd, name, hangs=True)
        elif fault in ("backward", "no_sync"):
            self.forward(others)
            self.forward(odd, no_sync=fault == "no_sync")
            self.step(others, "backward", 3)
            self.exchange(others, hangs=True, **GRADIENTS)
        elif fault == "generation":
            gather = {"issuer": ev.Issuer.FSDP, "role": ev.Role.PARAMETERS, **TENSOR}
            for last in [False] * 80 + [True]:
                self.forward(odd if last else ranks, grad=False)
                self.exchange(odd if last else ranks, "all_gather", hangs=last, **gather)
        elif fault == "send":
            self.transfer(0, "send", 1, wait="blocked")
        elif fault == "old recv":
            self.add(1, ev.Waiting((early,), "blocked", self.now))
        elif fault == "crash":
            self.add(self.odd, ev.Failed(self.recording.run.run, ev.Error("ValueError", "no", ())))
        for rank in self.recording.ranks:
            if not (rank.run.wait or rank.run.outcome):
                self.add(rank.number, ev.Finished(self.recording.run.run))
        return self

    def write(self, name, limit=math.inf, *, after_each=lambda: None):
        folder = folder_for(self.recording.manifest, name)
        paths = {LAUNCHER: folder.journal, **{rank: folder.events(rank) for rank in self.ranks}}
        writers = {rank: EventWriter(path, limit, rank or 0) for rank, path in paths.items()}
        for rank, event in self.events:
            writers[rank].write(event)
            after_each()
        for writer in writers.values():
            writer.close()
        return folder


def folder_for(manifest, name):
    folder = Folder(Path(name).absolute())
    folder.path.mkdir(exist_ok=True)
    folder.manifest.write_bytes(msgspec.json.encode(manifest))
    return folder


def read(folder):
    reading = Reader(folder)
    reading.poll()
    return reading.recording


def facts(recording):
    """Return the verdict, and all that has to be counted exactly."""
    steps = Counter()
    for rank in recording.ranks:
        for step in rank.run.all_steps:
            steps[rank.number, step.kind, step.site, step.grad, step.no_sync] += step.times
    return (
        assess(recording, math.inf),
        steps,
        [(rank.run.stacks, rank.phases.optimizer_steps, len(rank.unfinished)) for rank in recording.ranks],
        {name: +Counter(channel.counts) for name, channel in recording.channels.items()},
        recording.damaged,
    )


@pytest.mark.parametrize(("seed", "fault"), list(enumerate(FAULTS * 2)))
def test_a_cut_recording_gives_the_same_verdict_and_counts_as_a_whole_one(seed, fault, monkeypatch):
    job = Training(seed).run(fault)
    expected = facts(job.recording)
    assert expected[0].status == {"none": "ok", "crash": "failed"}.get(fault, "hung")
    cut = read(job.write("cut", LIMIT))
    assert cut.dropped and len(cut.ranks[0].ops) < len(job.recording.ranks[0].ops) / 2
    assert facts(cut) == expected
    monkeypatch.setattr(trimming, "MOST_RECORDS", 100)  # and so does a live job, which forgets by itself
    trimming.trim(job.recording)
    assert job.recording.trimmed and facts(job.recording) == expected


def test_it_keeps_its_start_and_a_coarse_timeline_and_says_what_it_dropped():
    job = Training(1).run("batches")
    cut, whole = (distdebug.load(job.write(*how).path) for how in (("cut", LIMIT), ("whole",)))
    assert list(cut.collectives())[:5] == list(whole.collectives())[:5]
    dropped = len(whole.collectives()) - len(cut.collectives())
    (note,) = cut.report().notes
    assert f"{dropped} ops" in note and "recording_limit" in note and not whole.report().notes
    ours, theirs = (each.timeline()._window for each in (cut, whole))
    for ranks in zip(ours.shares, theirs.shares, strict=True):
        coarse, exact = ([sum(slot[phase] for slot in shares) for phase in (0, 1, 3)] for shares in ranks)
        assert coarse == pytest.approx(exact, rel=0.05)
    assert sum(map(sum, ours.shares[0])) == pytest.approx(sum(map(sum, theirs.shares[0])), rel=0.01)


def test_a_live_job_says_what_it_has_forgotten_of_its_latest_run(monkeypatch):
    job = Training(1).run("none")
    whole = sum(len(rank.ops) for rank in job.recording.ranks)
    monkeypatch.setattr(trimming, "MOST_RECORDS", 100)
    trimming.trim(job.recording)
    (note,) = notes(job.recording, "ok", job.now)
    assert f"{whole - sum(len(rank.ops) for rank in job.recording.ranks)} ops" in note
    job.add(LAUNCHER, ev.RunStarted(2, tuple(job.ranks), cell=True))
    assert not notes(job.recording, "ok", job.now)


def test_the_forwards_of_an_fsdp_unit_are_counted_in_full(monkeypatch):
    job = Training(1)
    for rank in job.ranks:
        job.add(rank, ev.Unit(7, "model", "layers.0", "FSDP2", 1, 2))
    for ranks in [job.ranks] * 300 + [[job.odd]]:
        job.exchange(job.ranks)
        for rank, states in itertools.product(ranks, [("IDLE", "FORWARD"), ("FORWARD", "IDLE")]):
            job.add(rank, ev.Transition(7, *states))
    whole = parting(job.recording.ranks, stopped=True).table()
    assert "301 forwards" in whole and "300 forwards" in whole
    cut = read(job.write("cut", LIMIT))
    monkeypatch.setattr(trimming, "MOST_RECORDS", 100)
    trimming.trim(job.recording)
    for recording in (cut, job.recording):
        found = parting(recording.ranks, stopped=True)
        assert found.dropped and found.table() == whole


def test_exports_and_zips_of_a_cut_recording_say_the_same():
    job = distdebug.load(Training(1).run("batches").write("cut", LIMIT).path)
    job.export("exported.zip")
    shutil.make_archive("zipped", "zip", "cut")
    assert distdebug.load("exported.zip").report() == distdebug.load("zipped.zip").report() == job.report()


@pytest.mark.parametrize("every", [25, 700])
def test_a_reader_follows_a_writer_and_starts_again_if_it_is_overtaken(every):
    job = Training(2).run("batches")
    follower, writes = Reader(folder_for(job.recording.manifest, "cut"), live=True), itertools.count()
    recording = follower.recording
    job.write("cut", LIMIT, after_each=lambda: next(writes) % every or follower.poll())
    follower.poll()
    assert follower.recording is recording and facts(recording) == facts(job.recording)
    assert bool(recording.dropped) == (every == 700)


@pytest.mark.parametrize("restarts", [False, True])
def test_each_run_has_its_own_counts(restarts):
    job = Training(3)
    job.epoch(60, ends=False)
    job.add(LAUNCHER, ev.Interrupted(midway=True))
    job.add(LAUNCHER, ev.RunStarted(2, tuple(job.ranks), fresh=restarts))
    for rank in job.ranks:
        if restarts:
            job._sites, job._calls, job._numbers, job._ids = set(), {}, Counter(), itertools.count(1)
            job.add(rank, ev.Started(2, ""))
            job.add(rank, ev.Group("a", "a", tuple(job.ranks), "gloo", True))
        job.add(rank, ev.RunBegan())
    assert facts(read(job.run("batches").write("cut", LIMIT))) == facts(job.recording)


def test_a_writer_that_is_killed_at_any_step_of_a_rotation_leaves_all_that_it_wrote(monkeypatch):
    path, copies, written = Path("live/rank0.jsonl"), [], 0
    path.parent.mkdir()

    def copying(original):
        def call(*args, **kwargs):
            copies.append((shutil.copytree("live", f"copy{len(copies)}"), written))
            return original(*args, **kwargs)

        return call

    with monkeypatch.context() as patch, closing(EventWriter(path, 16_000)) as writer:
        patch.setattr("_thread.start_new_thread", lambda function, args: function())
        for owner, name in ((os, "dup2"), (os, "fsync"), (Path, "replace"), (Path, "unlink"), (segments, "summarize")):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        for written in range(1, 100):
            writer.write(ev.Step("optimizer", 1, since=written, t=written))
    assert len(copies) > 20
    for copy, steps in copies:
        first = Path(copy, path.name)
        assert _steps_in(first) == steps
        with closing(EventWriter(first, 16_000)) as writer:  # the next process goes on from there
            for n in range(40):
                writer.write(ev.Step("optimizer", 1, since=100 + n, t=100 + n))
        assert _steps_in(first) == steps + 40 and len(os.listdir(copy)) == 4


def _events_in(path):
    return decode(b"".join(segments.whole_lines(path)))


def _steps_in(path):
    return sum(event.times for event in _events_in(path) if isinstance(event, ev.Step))


def test_threads_lose_nothing_in_a_rotation():
    def work():
        for _ in range(500):
            writer.write(ev.Step("optimizer", 1, since=1.0))

    with closing(EventWriter(Path("rank0.jsonl"), LIMIT)) as writer:
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert _steps_in(Path("rank0.jsonl")) == 1500


def test_no_kind_of_event_outgrows_the_limit_and_rare_kinds_are_all_kept(monkeypatch):
    monkeypatch.setattr(summary, "MOST_NEEDED", 20)
    monkeypatch.setattr(summary, "_MOST_SAMPLES", 16)
    with closing(EventWriter(Path("rank0.jsonl"), LIMIT)) as writer:
        for n in range(1, 1001):
            events = [ev.Call(n, 1, "a", "send", tag=n), ev.Issued(-n - 10**6, n, 1), ev.Completed(-n - 10**6)]
            events += [ev.Sampled({}), ev.InputChecksum(1, "model", n, n), *[ev.Notice(str(n))] * (n % 50 == 0)]
            for event in events:
                writer.write(event)
    assert sum(file.stat().st_size for file in Path().glob("rank0.*")) < LIMIT
    events = _events_in(Path("rank0.jsonl"))
    assert sum(isinstance(event, ev.Notice) for event in events) == 20
    checked = [event.nth for event in events if isinstance(event, ev.InputChecksum)]
    assert checked[:15] == list(range(1, 16)) and checked[-15:] == list(range(986, 1001))


def test_the_launchers_journal_is_bounded_too():
    job = Training(0)
    launcher = Reader(job.write("job"), live=True)
    launcher.poll()
    launcher.journal_limit = LIMIT
    for n in range(1500):
        launcher.append(ev.Exited(0, 3, t=n) if n == 700 else ev.Sampled({0: (1.0, n), 1: (1.0, n)}, t=n))
        launcher.poll()
    assert sum(file.stat().st_size for file in Path("job").glob("launcher.*")) < LIMIT
    loaded = read(launcher.folder)
    assert (loaded.ranks[0].exited.code, loaded.samples[-1].t, len(launcher.recording.samples)) == (3, 1499, 1499)


def test_a_lost_segment_is_damage():
    folder = Training(1).run("none").write("cut", LIMIT)
    next(folder.path.glob("rank1.jsonl.1-*")).unlink()
    assert list(read(folder).damaged) == ["rank1.jsonl"]


@pytest.mark.parametrize("fault", ["none", "batches", "crash"])
def test_a_segment_that_is_cut_or_deleted_is_named_and_gets_nobody_blamed(fault):
    job = Training(1).run(fault)
    job.add(LAUNCHER, ev.Closed())
    folder = job.write("cut", LIMIT)
    whole = distdebug.load(folder.path).report()
    *earlier, last = sorted(
        folder.path.glob("rank1.jsonl*"),
        key=lambda path: (path.suffix != ".jsonl", "-" not in path.name, len(path.name), path.name),
    )
    for file in (*earlier, last):
        data = file.read_bytes()
        between_records = data[: data.index(b"\n", len(data) // 2) + 1]
        for version in (None, b"", between_records[:-1], *[between_records] * (file != last)):
            file.unlink() if version is None else file.write_bytes(version)
            report = distdebug.load(folder.path).report()
            file.write_bytes(data)
            (note,) = (note for note in report.notes if "the record of rank 1 is incomplete" in note)
            assert note.startswith(f"{file.name} is "), note
            assert {it.summary for it in report.findings} <= {it.summary for it in whole.findings}, report
            assert report.status == whole.status or "does not show how the run ended" in str(report), report


@pytest.mark.parametrize("fault", ["none", "batches"])
def test_zeros_in_the_middle_of_a_file_give_no_finding_and_no_count_that_is_wrong(fault):
    job = Training(1).run(fault)
    job.add(LAUNCHER, ev.Closed())
    folder = job.write("cut", LIMIT)
    whole, file = distdebug.load(folder.path).report(), folder.events(1)
    data = file.read_bytes()
    for start in range(len(data) // 8, len(data) - 1000, len(data) // 8):
        file.write_bytes(data[:start] + bytes(512) + data[start + 512 :])
        report = distdebug.load(folder.path).report()
        assert "the record of rank 1 is incomplete" in str(report), report
        assert all(it in whole.findings for it in report.findings), report


def test_the_launchers_verdict_is_given_without_the_counts_that_a_gap_has_made_wrong():
    job = Training(1).run("batches")
    job.add(LAUNCHER, ev.Closed())
    folder = job.write("cut", LIMIT)
    recording, (whole,) = read(folder), distdebug.load(folder.path).report().findings
    Reader(folder).append(conclusion(recording, "hung", [whole]))
    next(folder.path.glob("rank1.jsonl.1-*")).unlink()
    (finding,) = distdebug.load(folder.path).report().findings
    assert (finding.summary, finding.hint) == (whole.summary, whole.hint) and "forward" not in finding.evidence


@pytest.fixture
def _over_the_limit(monkeypatch):
    for name, value in {"LARGEST": 50_000, "_READ_OF_LARGER": 0, "_LEAST_READ": 4000, "BLOCK": 1000}.items():
        monkeypatch.setattr(reader, name, value)
    monkeypatch.setattr(tails, "BLOCK", 1000)


@pytest.mark.usefixtures("_over_the_limit")
@pytest.mark.parametrize(
    ("format", "fault"), [(2, "batches"), (2, "crash"), (1, "batches"), (1, "none"), (1, "old recv")]
)
def test_a_recording_over_the_readers_limit_is_read_with_a_summary_of_its_middle(format, fault):
    job = Training(1).run(fault)
    job.recording.manifest.format = format
    recording = read(job.write("whole"))
    assert recording.dropped and not recording.is_only_end and facts(recording) == facts(job.recording)


@pytest.mark.usefixtures("_over_the_limit")
@pytest.mark.parametrize("fault", ["send", "crash"])
def test_format_1_over_the_limit_is_reported_from_its_end_if_that_is_enough(fault):
    job = Training(1).run(fault)
    job.recording.manifest.format = 1
    loaded = distdebug.load(job.write("whole").path)
    recording, (verdict, _, _, counts, _) = read(Folder(loaded.path)), facts(job.recording)
    assert recording.is_only_end and len(recording.ranks[0].ops) < 20
    assert (loaded.report().status, loaded.report().findings) == (verdict.status, verdict.findings)
    assert facts(recording)[3:] == (counts, {})
    assert "the report is from its last" in str(loaded.report()) and "was not read" in str(loaded.timeline())


@pytest.mark.usefixtures("_over_the_limit")
@pytest.mark.parametrize("defined", ["site", "call"])
def test_the_middle_is_read_after_all_if_the_end_refers_to_it(defined):
    job = Training(1)
    for _ in range(2):
        job.epoch(60)
        if defined == "site":
            job.step(job.ranks, "optimizer", 9, since=job.now)
        else:
            job.exchange(job.ranks, "broadcast", line=9)
    job.add(0, ev.Failed(1, ev.Error("ValueError", "no", ())))
    job.recording.manifest.format = 1
    recording = read(job.write("whole"))
    assert not recording.is_only_end and facts(recording) == facts(job.recording)


def test_clean_deletes_a_recording_whose_rank_was_killed_while_it_summarized():
    folder = Training(1).run("none").write("cut", LIMIT)
    Path(f"{folder.events(0)}.draft").touch()
    CliRunner().invoke(main, ["clean", "--keep", "0", "."], catch_exceptions=False)
    assert not folder.path.exists()


def test_the_fingerprints_just_after_each_save_outlast_the_others():
    with closing(EventWriter(Path("rank0.jsonl"), LIMIT)) as writer:
        for n in range(1000):
            writer.write(ev.StepFingerprint(update=n, since_checkpoint=n % 100 + 1, weights=[10**9] * 10))
    kept = {event.update for event in _events_in(Path("rank0.jsonl")) if isinstance(event, ev.StepFingerprint)}
    assert len(kept) < 200 and kept >= {save + step for save in range(0, 1000, 100) for step in (0, 1)}
