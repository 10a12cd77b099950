"""The timeline's GPU tracks, from made-up NVML readings."""

import pytest
from made_up import LAUNCHER, MadeUpJob

from distdebug.recording import events as ev
from distdebug.views import tracks
from distdebug.views.timeline import Timeline

GIB = 2**30


def sample(job, t, ranks=None):
    """Add a reading of three GPUs, of which GPU 1 supports little, as under MIG. `ranks` maps a GPU to its rank."""
    used = {index: {rank: None if index == 1 else GIB // 2} for index, rank in (ranks or {}).items()}
    readings = (
        ev.GpuReading(0, "id0", "Stub", 0, GIB, 16 * GIB, 70.5, used.get(0, {})),
        ev.GpuReading(1, "id1", "Stub", None, 2 * GIB, 16 * GIB, None, used.get(1, {})),
        ev.GpuReading(2, "id2", "Stub", 100, 3 * GIB, 16 * GIB, 270.5, used.get(2, {})),
    )
    job.add(LAUNCHER, ev.Sampled({}, readings), t)


def test_reordered_gpus_are_matched_to_ranks_by_uuid():
    job = MadeUpJob(2, "nccl")
    job.add(0, ev.GpuMemory("cuda:0", "id2", GIB, 2 * GIB))
    job.add(1, ev.GpuMemory("cuda:1", "id0", GIB, 3 * GIB))
    sample(job, 1)  # as in a container, no process id is a rank's
    assert job.track("GPU utilisation") == {"GPU 0 (cuda:1 of rank 1)": [0], "GPU 2 (cuda:0 of rank 0)": [100]}
    assert job.track("GPU memory of each rank") == {"rank 1 on GPU 0": [None], "rank 0 on GPU 2": [None]}
    assert job.track("Reserved by torch") == {"rank 0 on cuda:0": [2], "rank 1 on cuda:1": [3]}


def test_a_missing_field_is_shown_as_missing():
    job = MadeUpJob(1, "nccl")
    sample(job, 1, {1: 0})
    timeline = Timeline(job.timeline_window())
    for line in ("GPU utilisation: not available", "out of 16.0 GiB: up to 2 GiB", "NVML gives no power for GPU 1."):
        assert line in str(timeline)
    assert "GPU power: not available" in [axes.get_title("left") for axes in timeline.figure().axes]


@pytest.mark.parametrize(
    ("backend", "wait", "seconds", "said"),
    [
        ("nccl", "device", 2, True),
        ("nccl", "device", 0.1, False),
        ("nccl", "held", 2, False),
        ("nccl", None, 2, False),
        ("gloo", "blocked", 2, False),
    ],
)
def test_a_gpu_that_is_busy_only_with_waiting_is_pointed_out(backend, wait, seconds, said):
    job = MadeUpJob(2, backend)
    job.issue(0, "all_reduce", wait=wait)
    sample(job, seconds, {2: 0, 0: 1})
    notes = [note.partition(":")[0] for note in tracks.busy_only_waiting(job.recording)]
    assert notes == ["GPU 2 reads 100% only because rank 0 waits in all_reduce"] * said
