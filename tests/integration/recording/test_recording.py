import json
import shutil
from functools import reduce
from operator import or_
from pathlib import Path

import msgspec
import pytest
from helpers import SAMPLES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import distdebug
from distdebug.recording.events import EVENT_TYPES
from distdebug.recording.migrations import upgrade


@pytest.fixture
def sample(workspace):
    return Path(shutil.copytree(SAMPLES / "format-1", workspace / "sample"))


def test_format_1_opens_whole(sample):
    job = distdebug.load(sample)
    report = job.report()
    assert (report.status, report.notes) == ("hung", [])
    assert (report.findings[0].rule, report.findings[0].ranks) == ("uneven-batches", [2])
    assert job.logs(2).startswith("rank 2 step 0\n")
    assert sum(op.purpose == "DDP gradients" for op in job.collectives()) == 13
    assert "backward()" in str(job.stacks())


@pytest.mark.parametrize(
    ("name", "rule", "ranks"),
    [
        ("format-1", "uneven-batches", [2]),
        ("format-1.ipynb", "uneven-batches", [2]),
        ("format-1-cells.zip", "device-mismatch", [1]),
        ("format-1-recorded.zip", "exception", [1]),
    ],
)
def test_every_field_of_every_sample_is_still_read(name, rule, ranks):
    job = distdebug.load(SAMPLES / name)
    finding = job.report().findings[0]
    assert (finding.rule, finding.ranks) == (rule, ranks)
    lines = [line for path in job.path.glob("*.jsonl") for line in upgrade(path.read_bytes(), 1).splitlines()]
    decoder = msgspec.json.Decoder(reduce(or_, EVENT_TYPES))
    assert lines
    assert [json.loads(msgspec.json.encode(decoder.decode(line))) for line in lines] == list(map(json.loads, lines))


def test_the_exported_samples_keep_their_notes_and_history():
    assert "Only with 33 examples." in str(distdebug.load(SAMPLES / "format-1.ipynb").report())
    assert "PRE_BACKWARD" in {each.after for each in distdebug.load(SAMPLES / "format-1-cells.zip").fsdp().transitions}


def test_a_loaded_recording_says_what_the_job_said(script):
    job = script("assert rank, 'no data'")
    report = job.wait()
    assert job.path.parent == Path("distdebug-runs").absolute()
    assert distdebug.load(job.path).report().findings == report.findings
    job.close()
    assert distdebug.load(job.path).report().to_dict() == report.to_dict()


def test_results_are_recorded_as_text():
    job = distdebug.launch(lambda: [1], out="here")
    job.wait()
    assert distdebug.load("here").report().results == {0: "[1]", 1: "[1]"}


def test_a_torn_last_record_is_left_out(sample):
    before = distdebug.load(sample).report()
    with (sample / "rank0.jsonl").open("ab") as file:
        file.write(b'{"event":"Issued","id":9')
    assert distdebug.load(sample).report() == before


def test_damage_is_named_and_the_rest_is_shown(sample):
    events = sample / "rank1.jsonl"
    events.write_bytes(b"\xff nonsense\n" + events.read_bytes())
    report = distdebug.load(sample).report()
    assert report.findings[0].rule == "uneven-batches"
    assert "rank1.jsonl has 1 damaged record" in report.notes[0]


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["launcher", "rank0", "rank2"]), st.sets(st.integers(0, 120), max_size=30))
def test_any_lost_records_still_leave_a_readable_recording(sample, name, lost):
    shutil.copytree(SAMPLES / "format-1", sample, dirs_exist_ok=True)
    events = sample / f"{name}.jsonl"
    events.write_text("".join(line for n, line in enumerate(events.read_text().splitlines(True)) if n not in lost))
    job = distdebug.load(sample)
    assert all((repr(job), str(job.collectives()), str(job.stacks())))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"format": 99}, "upgrade"),
        ({"format": 1}, "cannot be read"),
        ("text", "cannot be read"),
        (None, "not a recording"),
    ],
)
def test_what_cannot_be_opened_says_why(sample, manifest, message):
    (sample / "distdebug.json").unlink()
    if manifest:
        (sample / "distdebug.json").write_text(json.dumps(manifest))
    with pytest.raises(distdebug.UsageError, match=message):
        distdebug.load(sample)


def test_the_job_goes_on_if_its_recording_cannot_be_written(cells):
    job = cells()
    job.run("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))", timeout=10)
    assert job.run("dist.barrier(); rank", timeout=10).results == {0: 0, 1: 1}
    assert "no data" in str(job.run("raise ValueError('no data')", timeout=10))
