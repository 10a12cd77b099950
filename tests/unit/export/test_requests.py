"""Exports and notes that cannot be made."""

import json
import os
import shutil
import zipfile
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


@pytest.fixture
def loaded(monkeypatch):
    monkeypatch.setattr("distdebug.export.contents.Contents.picture", lambda _: "")  # matplotlib is slow to import
    return distdebug.load(shutil.copy(SAMPLES / "format-2-crash.zip", "crash.zip"))


def add_a_cell(path):
    notebook = json.loads(path.read_text())
    path.write_text(json.dumps(notebook | {"cells": [*notebook["cells"], {"source": "mine = 1"}]}))


def add_a_member(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("mine.txt", "")


def add_a_line(path):
    path.write_text(path.read_text() + "\n ")


def add_a_note(path):
    distdebug.load(path).note("mine")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("a.ipynb", change) for change in (add_a_cell, add_a_note)),
        *(("a.zip", change) for change in (add_a_member, add_a_note)),
        *((name, add_a_line) for name in ("index.html", "config.json")),
    ],
)
def test_an_export_replaces_only_an_unchanged_export(loaded, name, change):
    path = Path(name)
    path.write_text('{"mine": 1}')
    with pytest.raises(distdebug.UsageError, match="a file of your own"):
        loaded.export(path)
    path.unlink()
    loaded.export(path), loaded.export(path)
    change(path)
    changed = path.read_bytes()
    with pytest.raises(distdebug.UsageError, match="changed since"):
        loaded.export(path)
    assert path.read_bytes() == changed


@pytest.mark.parametrize("name", ["a.zip", "a.ipynb"])
def test_a_note_on_a_loaded_file_is_saved_in_it(loaded, name):
    again = distdebug.load(loaded.export(name))
    again.note("first"), again.note("second", rank=1)
    assert distdebug.load(name).report() == again.report() and again.report().notes[-1] == "Note on rank 1: second"


def test_a_note_that_cannot_be_saved_says_so(loaded):
    with pytest.warns(UserWarning, match="not saved"):
        distdebug.load(Path("crash.zip").read_bytes()).note("lost")


def test_a_loaded_recording_explains_what_it_lacks(loaded):
    with pytest.raises(distdebug.UsageError, match="`eval` needs live ranks"):
        loaded.eval("x")
    assert not hasattr(loaded, "eval") and not hasattr(loaded, "evil")
