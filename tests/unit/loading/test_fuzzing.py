"""The readers of recordings and dumps, given anything."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from helpers import SAMPLES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import distdebug
from distdebug.loading import flight_recorder
from distdebug.recording.folder import Folder

SAMPLE = SAMPLES / "format-1"
FUZZING = settings(
    max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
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


def read_everything(path):
    with suppress(distdebug.UsageError):
        job = distdebug.load(path)
        assert all((repr(job), str(job.collectives()), str(job.stacks()), str(job.timeline()), str(job.fsdp())))


@FUZZING
@given(st.sampled_from(["launcher.jsonl", "rank0.jsonl", "rank2.jsonl", "distdebug.json"]), st.randoms(), JSON)
def test_a_recording_with_any_value_in_any_field_is_read_or_refused(name, random, value):
    shutil.copytree(SAMPLE, "sample", dirs_exist_ok=True)
    records = [json.loads(line) for line in (SAMPLE / name).read_text().splitlines()]
    for record in random.sample(records, min(len(records), 8)):
        record[random.choice(sorted(record))] = value
    Path("sample", name).write_text("".join(json.dumps(record) + "\n" for record in records))
    read_everything("sample")


@FUZZING
@given(st.randoms(), JSON)
def test_a_dump_with_any_value_in_any_field_is_read_or_refused(random, value):
    folder = Folder(Path("converted"))
    shutil.rmtree(folder.path, ignore_errors=True)
    folder.path.mkdir()
    for rank, name in enumerate(["nccl:all_reduce", "nccl:send 1->0"]):
        entry = {
            "process_group": ["0", "default_pg"],
            "collective_seq_id": 1,
            "profiling_name": name,
            "is_p2p": rank > 0,
        }
        entry |= {"time_created_ns": 10**18, "input_sizes": [[2]], "input_dtypes": ["Float"], "state": "scheduled"}
        damaged = entry | {random.choice(sorted(entry)): value}
        Path(f"trace_{rank}").write_text(json.dumps({"version": "2.10", "entries": random.sample([entry, damaged], 2)}))
    problems = list(flight_recorder.convert([Path("trace_0"), Path("trace_1")], folder))
    assert folder.manifest.exists() or len(problems) == 2
    read_everything(folder.path)
