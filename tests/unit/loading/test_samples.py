"""Recordings that earlier releases saved still open, and still mean what they meant."""

import json
from functools import reduce
from operator import or_

import msgspec
import pytest
from helpers import SAMPLES
from samples import expected_path, sample_paths, summary

import distdebug
from distdebug.recording.events import Event
from distdebug.recording.migrations import upgrade


def test_the_exported_samples_keep_their_notes_and_history():
    assert "Only with 33 examples." in str(distdebug.load(SAMPLES / "format-1.ipynb").report())
    assert "PRE_BACKWARD" in {each.after for each in distdebug.load(SAMPLES / "format-1-cells.zip").fsdp().transitions}


KINDS_IN_FORMAT_1 = 48
every_sample = pytest.mark.parametrize("path", sample_paths(), ids=lambda path: path.name)


def records_in(path):
    """Return each event of a sample as a line of JSON in the current format."""
    job = distdebug.load(path)
    version = json.loads((job.path / "distdebug.json").read_text())["format"]
    lines = (line for file in job.path.glob("*.jsonl*") for line in upgrade(file.read_bytes(), version).splitlines())
    return [line for line in lines if line]


@every_sample
def test_a_sample_says_what_its_own_release_said(path):
    assert summary(distdebug.load(path)) == json.loads(expected_path(path).read_text())


@every_sample
def test_a_sample_is_not_taken_for_damaged_and_every_view_shows_it(path):
    job = distdebug.load(path)
    assert not [note for note in job.report().notes if "damaged" in note or "later release" in note]
    for view in (job, job.collectives(), job.stacks(), job.timeline(), job.fsdp(), job.placement()):
        assert str(view)


@every_sample
def test_every_field_of_a_sample_is_still_read(path):
    lines = records_in(path)
    decoder = msgspec.json.Decoder(reduce(or_, Event.__subclasses__()))
    assert lines
    for line in lines:
        assert holds(decoder.decode(line), json.loads(line)), line


def holds(value, written):
    """Whether a decoded value has every field that was written, whatever the defaults are."""
    if isinstance(written, dict) and isinstance(value, msgspec.Struct):
        return all(holds(getattr(value, name), part) for name, part in written.items() if name != "event")
    if isinstance(written, list):
        parts = msgspec.structs.astuple(value) if isinstance(value, msgspec.Struct) else value
        return len(parts) == len(written) and all(map(holds, parts, written))
    return json.loads(msgspec.json.encode(value)) == written


def test_the_samples_hold_every_kind_of_event_of_format_1():
    jobs = [distdebug.load(path) for path in sample_paths() if path.name.startswith("format-1")]
    lines = (line for job in jobs for file in job.path.glob("*.jsonl") for line in file.read_bytes().splitlines())
    assert len({json.loads(line)["event"] for line in lines}) == KINDS_IN_FORMAT_1
