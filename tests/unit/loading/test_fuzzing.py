"""The readers of recordings and Flight Recorder dumps, given damaged input."""

import json
import shutil
from functools import cache
from pathlib import Path
from random import Random

import pytest
from helpers import SAMPLES
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import distdebug
from distdebug.loading import flight_recorder
from distdebug.recording.folder import Folder

FUZZING = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 3)
    | st.integers(-(2**63), 2**63)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
RANDOM = st.randoms(use_true_random=True)
"""Hypothesis seeds it."""
BROKEN_JOBS = st.sampled_from(
    [
        "format-1",
        *(f"format-1-{name}.zip" for name in ("crash", "exit", "fsdp-state", "gpus", "recorded", "stuck", "libraries")),
        "format-1-record-hang",
    ]
)
"""Samples of jobs that failed or hung."""
STATUSES = {"running", "ok", "failed", "hung", "paused", "interrupted"}


@cache
def original(name):
    return distdebug.load(SAMPLES / name)


def copy_of(name, random, pattern="*.jsonl"):
    """Copy a sample to a fresh folder, and return one of its files."""
    shutil.rmtree("sample", ignore_errors=True)
    shutil.copytree(original(name).path, "sample")
    return random.choice(sorted(Path("sample").glob(pattern)))


def read_everything(path):
    """Return the loaded job, after checking that its report is well formed and that every view shows."""
    job = distdebug.load(path)
    report = job.report()
    assert report.status in STATUSES
    assert json.loads(json.dumps(report.to_dict()))["status"] == report.status
    assert all(0 <= rank < job.nproc for finding in report.findings for rank in finding.ranks), report
    assert all(map(str, (job, job.collectives(), job.stacks(), job.timeline(), job.fsdp(), job.placement())))
    return job


def content(job, rank):
    return job.logs(rank), [(op.op, op.seq, op.shapes, op.stack) for op in job.collectives() if op.rank == rank]


def check_damaged(name, file):
    """Damage to one file of events never refuses the recording, hides its failure, or changes another rank's data."""
    job = read_everything("sample")
    report = job.report()
    assert report.status != "ok" or report.findings or report.notes, report
    for rank in range(job.nproc):
        if file.name != f"rank{rank}.jsonl":
            assert content(job, rank) == content(original(name), rank)
    return report


def write_records(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def read_records(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@FUZZING
@given(BROKEN_JOBS, RANDOM, JSON)
def test_any_value_in_any_field_of_events(name, random, value):
    file = copy_of(name, random)
    records = read_records(file)
    for record in random.sample(records, min(len(records), 8)):
        # The launcher's times have a test of their own, below.
        record[random.choice([key for key in sorted(record) if (file.name, key) != ("launcher.jsonl", "t")])] = value
    write_records(file, records)
    check_damaged(name, file)


DROPPED = pytest.mark.xfail(strict=True, reason="the reader drops what ranks wrote after the close, with no note")


@pytest.mark.parametrize(("event", "seconds"), [("RunStarted", 3600), pytest.param("Closed", -3600, marks=DROPPED)])
def test_a_wrong_time_from_the_launcher_loses_no_op_without_a_note(event, seconds):
    file = copy_of("format-1", Random(0), "launcher.jsonl")
    write_records(file, [it | {"t": it["t"] + seconds * (it["event"] == event)} for it in read_records(file)])
    job = read_everything("sample")
    assert job.report().notes or content(job, 0) == content(original("format-1"), 0), job.report()


@FUZZING
@given(BROKEN_JOBS, RANDOM)
def test_a_value_of_the_wrong_type_is_named_in_a_note(name, random):
    file = copy_of(name, random)
    records = read_records(file)
    record = random.choice(records)
    record[random.choice([key for key in sorted(record) if isinstance(record[key], int | float)])] = "a text"
    write_records(file, records)
    assert any(file.name in note and "damaged" in note for note in check_damaged(name, file).notes)


@FUZZING
@given(BROKEN_JOBS, RANDOM, st.binary(max_size=20))
def test_a_line_that_is_not_json_is_named_in_a_note(name, random, junk):
    file = copy_of(name, random)
    lines = file.read_bytes().splitlines()
    number = random.randrange(len(lines))
    lines[number] = lines[number][: random.randrange(len(lines[number]))] + b"\x00" + junk
    file.write_bytes(b"\n".join(lines) + b"\n")
    assert any(file.name in note and "damaged" in note for note in check_damaged(name, file).notes)


@FUZZING
@given(BROKEN_JOBS, RANDOM, st.sampled_from([0.02, 0.2, 0.9]))
def test_lost_records(name, random, share):
    file = copy_of(name, random)
    write_records(file, [record for record in read_records(file) if random.random() > share])
    check_damaged(name, file)


@FUZZING
@given(BROKEN_JOBS, RANDOM)
def test_a_file_that_is_cut_short(name, random):
    file = copy_of(name, random)
    file.write_bytes(file.read_bytes()[: random.randrange(file.stat().st_size)])
    check_damaged(name, file)


@FUZZING
@given(BROKEN_JOBS, RANDOM, JSON)
def test_a_manifest_with_any_value_in_any_field_is_read_or_refused_by_name(name, random, value):
    file = copy_of(name, random, "distdebug.json")
    (manifest,) = read_records(file)
    field = random.choice(sorted(manifest))
    write_records(file, [manifest | {field: value}])
    try:
        distdebug.load("sample")
    except distdebug.UsageError as error:
        assert "sample" in str(error)
        assert type(value) is not type(manifest[field]) or field in ("format", "nproc", "source")
        return
    report = read_everything("sample").report()
    assert report.status != "ok" or report.findings or report.notes, report


@FUZZING
@given(RANDOM, JSON, st.sampled_from(["nccl:all_reduce", "nccl:send 1->0"]))
def test_a_dump_with_any_value_in_any_field_is_read_or_named_and_spoils_no_other(random, value, op):
    folder = Folder(Path("converted"))
    shutil.rmtree(folder.path, ignore_errors=True)
    folder.path.mkdir()
    good = {"process_group": ["0", "default_pg"], "collective_seq_id": 1, "profiling_name": "nccl:all_reduce"}
    good |= {"time_created_ns": 10**18, "input_sizes": [[2]], "input_dtypes": ["Float"], "state": "scheduled"}
    entry = good | {"profiling_name": op, "is_p2p": "send" in op}
    damaged = entry | {random.choice(sorted(entry)): value}
    for rank, entries in enumerate([[good], random.sample([entry, damaged], 2)]):
        Path(f"trace_{rank}").write_text(json.dumps({"version": "2.10", "entries": entries}))
    problems = list(flight_recorder.convert([Path("trace_0"), Path("trace_1")], folder))
    job = read_everything(folder.path)
    assert all("trace_1" in problem for problem in problems)
    assert [(op.op, op.shapes) for op in job.collectives() if op.rank == 0] == [("all_reduce", ((2,),))]
    assert problems or any(op.rank == 1 for op in job.collectives())
    assert job.report().status != "ok"
