"""Exports and notes that cannot be made."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import SAMPLES

import distdebug


def test_bad_requests_lose_nothing():
    job = distdebug.load(shutil.copytree(SAMPLES / "format-1", "sample"))
    Path("mine.ipynb").write_text("{}")
    for call, words in [
        (lambda: job.export("a.pdf"), "ends in"),
        (lambda: job.export("nowhere/a.zip"), "Cannot write"),
        (lambda: job.export("mine.ipynb"), "would be lost"),
        (lambda: job.note(""), "some text"),
        (lambda: job.note("x", rank=9), "no rank 9"),
        (lambda: job.note("x", finding=4), "no finding 4"),
        (lambda: distdebug.load("mine.ipynb"), "mine.ipynb cannot be read"),
        (lambda: distdebug.load(b"junk"), "cannot be read as a zip"),
    ]:
        with pytest.raises(distdebug.UsageError, match=words):
            call()
    assert sorted(os.listdir()) == ["mine.ipynb", "sample"] and Path("mine.ipynb").read_text() == "{}"
