"""Reading a recording that is whole, torn, damaged or not a recording at all."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import SAMPLES

import distdebug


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


def test_a_torn_last_record_is_left_out_with_a_note(sample):
    before = distdebug.load(sample).report()
    with (sample / "rank0.jsonl").open("ab") as file:
        file.write(b'{"event":"Issued","id":9')
    after = distdebug.load(sample).report()
    assert (after.status, after.findings) == (before.status, before.findings)
    assert after.notes == ["rank0.jsonl is cut short, so the record of rank 0 is incomplete."]


def test_damage_is_named_and_the_rest_is_shown(sample):
    events = sample / "rank1.jsonl"
    events.write_bytes(b"\xff nonsense\n" + events.read_bytes())
    report = distdebug.load(sample).report()
    assert report.findings[0].rule == "uneven-batches"
    assert "rank1.jsonl has 1 damaged record" in report.notes[0]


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


def test_events_of_a_later_release_are_not_called_damaged(sample):
    before = distdebug.load(sample).report()
    with (sample / "rank0.jsonl").open("a") as file:
        file.write('{"event":"MeshMade","t":1,"shape":[2,2]}\n{"event":"Resumed","t":1,"new_field":3}\n' * 2)
    after = distdebug.load(sample).report()
    (note,) = after.notes
    assert "later release" in note and "2 records (MeshMade)" in note and "damaged" not in note
    assert after.status == before.status
