"""The real pynvml against a stub of NVML, with three GPUs. GPU 1 supports little, as under MIG."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
from helpers import SUPPORT
from made_up import LAUNCHER, MadeUpJob

import distdebug
from distdebug.recording import events as ev
from distdebug.recording import nvml
from distdebug.views import tracks

GIB = 2**30
STUB = r"""
#include <stdio.h>
#include <stdlib.h>
typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } Process;
enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, NO_DRIVER = 9, LOST = 15 };

static int setting(const char *name) { const char *text = getenv(name); return text ? atoi(text) : -1; }
#define GPU long index = handle - 1; if (index == setting("STUB_LOST")) return LOST

int users;
int nvmlInitWithFlags(unsigned flags) { if (setting("STUB_NO_DRIVER") > 0) return NO_DRIVER; users++; return OK; }
int nvmlShutdown(void) { users--; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return (int)index == setting("STUB_NO_HANDLE") ? LOST : OK;
}
int nvmlDeviceGetUUID(long handle, char *text, unsigned n) { GPU; snprintf(text, n, "GPU-id%ld", index); return OK; }
int nvmlDeviceGetName(long handle, char *text, unsigned n) { GPU; snprintf(text, n, "Stub"); return OK; }
int nvmlDeviceGetUtilizationRates(long handle, unsigned *rates) {
    GPU; rates[0] = 50 * index; rates[1] = 7; return index == 1 ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetPowerUsage(long handle, unsigned *milliwatts) {
    GPU; *milliwatts = 70500 + 100000 * index; return index == 1 ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMemoryInfo(long handle, bytes *memory) {
    GPU; memory[0] = 16ULL << 30; memory[2] = (index + 1ULL) << 30; memory[1] = memory[0] - memory[2]; return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *processes) {
    GPU; *count = 1;
    if (!processes) return INSUFFICIENT_SIZE;
    int pid = index == 2 && setting("STUB_PID") > 0 ? setting("STUB_PID") : 9000000 + index;
    processes[0] = (Process){pid, index == 1 ? ~0ULL : 1ULL << 29};
    return OK;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        (pytest.fail if os.environ.get("DISTDEBUG_REQUIRE_BROWSER") else pytest.skip)("gcc is not on PATH")
    path = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"], input=STUB, text=True, check=True)
    return path


@pytest.fixture
def stub(library, monkeypatch):
    """LD_LIBRARY_PATH is read only as a process starts, so here pynvml is handed the library."""
    loaded = ctypes.CDLL(str(library))
    monkeypatch.setattr(pynvml, "nvmlLib", loaded)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield
    assert ctypes.c_int.in_dll(loaded, "users").value == 0


def sample(job, t, ranks=None):
    with nvml.session() as count:
        job.add(LAUNCHER, ev.Sampled({}, tuple(nvml.read(index, ranks or {}) for index in range(count))), t)


def test_each_gpu_is_read_and_an_unsupported_field_is_none(stub):
    with nvml.session() as count:
        assert [nvml.read(index, {9000001: 4, 9000002: 5}) for index in range(count)] == [
            ev.GpuReading(0, "id0", "Stub", 0, GIB, 16 * GIB, 70.5),
            ev.GpuReading(1, "id1", "Stub", None, 2 * GIB, 16 * GIB, None, {4: None}),
            ev.GpuReading(2, "id2", "Stub", 100, 3 * GIB, 16 * GIB, 270.5, {5: GIB // 2}),
        ]


def test_without_a_driver_there_are_no_gpus(stub, monkeypatch):
    monkeypatch.setenv("STUB_NO_DRIVER", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert nvml.visible_count() == 0


@pytest.mark.parametrize(
    ("visible", "count"), [(None, 3), ("2,0", 2), ("0, 1, 2", 3), ("0,-1,1", 1), ("", 0), ("1,3", 1), ("GPU-id2", 1)]
)
def test_visible_devices_are_counted_as_cuda_counts_them(stub, monkeypatch, visible, count):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert nvml.visible_count() == count


@pytest.mark.parametrize("how", ["STUB_LOST", "STUB_NO_HANDLE"])
def test_a_lost_gpu_leaves_a_gap_and_a_note(stub, monkeypatch, how):
    job, ranks = MadeUpJob(2, "nccl"), {9000000: 0, 9000002: 1}
    sample(job, 1, ranks)
    monkeypatch.setenv(how, "2")
    sample(job, 2, ranks)
    assert job.track("GPU power") == {"GPU 0 (rank 0)": [70.5, 70.5], "GPU 2 (rank 1)": [270.5, None]}
    assert tracks.gpu_notes(job.recording) == ["GPU 2 stopped answering NVML: see nvidia-smi and dmesg."]


PROGRAM = """
import json, os, distdebug
from helpers import eventually
with distdebug.launch("train.py", 1, backend="gloo") as job:
    os.environ["STUB_PID"] = str(job.eval("__import__('os').getpid()")[0])
    eventually(lambda: "GPU memory of each rank: up to 512 MiB" in str(job.timeline()))
print(json.dumps([series.name for series in distdebug.load(job.path).timeline()._window.tracks[0].series]))
"""


def test_a_job_records_the_gpu_that_its_rank_is_on(library):
    Path("train.py").write_text("import threading; threading.Event().wait()")
    paths = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "LD_LIBRARY_PATH": str(library.parent), "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout) == ["GPU 2 (rank 0)"]


@pytest.mark.slow
def test_a_recorded_job_has_gpu_tracks(library, cluster):
    body = """
        os.environ["STUB_PID"] = str(os.getpid() * rank)
        import distdebug; distdebug.record("out")
        while '"gpus"' not in next(__import__("pathlib").Path("out").glob(f"*/rank{rank}.jsonl")).read_text():
            time.sleep(0.05)
        dist.barrier()
    """
    for process in cluster(body, command=["train.py"], LD_LIBRARY_PATH=str(library.parent)):
        process.communicate()
    figure = distdebug.load("out").timeline().figure()
    texts = {text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))}
    assert any("GPU utilisation" in text for text in texts) and any("GPU power" in text for text in texts), texts
