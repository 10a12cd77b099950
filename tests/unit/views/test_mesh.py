"""`job.mesh()` on a recording."""

import re

import pytest
from made_up import MadeUpJob
from made_up_mesh import write_64_ranks

import distdebug
from distdebug.recording import events as ev
from distdebug.views.mesh import Mesh


def test_64_ranks_fit_on_a_page():
    write_64_ranks("out")
    job = distdebug.load("out")
    text = re.sub(" +", " ", str(job.mesh()))
    assert "dp_replicate=1 dp_shard=3 56 57 58 59 60 61 62 63" in text
    assert "tp [0-7], [8-15] and 6 more DTensor shards model" in text
    assert "model.layers.{0-11}.norm.weight float32[4096] dp_replicate: Replicate(), dp_shard: Shard(0), tp: a" in text
    assert "model.layers.{0-11}.down forward all_reduce tp DTensor float32[8,4096]" in text
    assert len(text.splitlines()) < 30
    assert re.search(r"ranks 9, 41 +\[1024:2048, 1792:3584\]", str(job.mesh("layers.3.down")))
    assert "No recorded parameter" in str(job.mesh("head"))
    with pytest.raises(distdebug.UsageError, match="part of a tensor's name"):
        job.mesh(3)


def test_a_long_dimension_is_folded_into_rows():
    job = MadeUpJob(20)
    job.add(0, ev.Mesh(("a", "b"), (2, 10), tuple(range(20)), ("a", "b")))
    assert re.search(r"a=1 +b=8-9 +18 +19\n", str(Mesh(job.recording)))


def test_a_job_without_a_mesh_says_so():
    assert "3 ranks, with no DeviceMesh" in str(Mesh(MadeUpJob(3).recording))
