"""`verify` on CUDA tensors."""

import pytest
from gpu import ON_STANDIN
from helpers import SUPPORT, agrees

import distdebug

pytestmark = pytest.mark.skipif(ON_STANDIN, reason="the stand-in's kernels compute nothing")


def verify(switches):
    return distdebug.verify(SUPPORT / "training_switches.py", args=["gpus", *switches.split()], backend="nccl")


@pytest.mark.parametrize("switches", ["accumulate clip scaler dropout", "bf16", "fsdp1 clip", "fsdp2 clip", "tp"])
def test_a_correct_job_agrees(switches):
    assert "TF32" in agrees(verify(switches))


def test_gradients_that_are_not_averaged_are_found():
    assert "exactly 2.00 times" in verify("by-hand unaveraged").findings[0].summary
