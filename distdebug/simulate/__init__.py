"""Simulated GPUs: CPU tensors whose storage carries a device, under CUDA's rules for mixing devices.

Wrapper subclasses, a PrivateUse1 backend and FakeTensor all break in backward. A tag on the storage does not,
and leaves the values exactly as the CPU computes them.
"""

import os

from distdebug.probes.patches import Patches
from distdebug.recording.sources import SourceFiles
from distdebug.simulate import (
    amp,
    attention,
    collectives,
    cuda_api,
    libraries,
    memory_api,
    nccl,
    rng,
    streams,
    tensors,
    threads,
    unsupported,
)
from distdebug.simulate.gpus import GPUS


def install(patches: Patches, count: int, capacity: int | None, files: SourceFiles | None = None) -> None:
    import torch._dynamo  # noqa: F401  (must be imported before `is_available` says yes)

    GPUS.configure(count, capacity, files or SourceFiles(os.getcwd()))
    cuda = (tensors, cuda_api, rng, memory_api, streams, amp, attention)
    for concern in (*cuda, nccl, collectives, libraries, unsupported, threads):
        concern.install(patches)
