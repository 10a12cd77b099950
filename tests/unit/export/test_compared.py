"""The report that `verify` and `diff` share."""

import dataclasses
import json
import shutil
from pathlib import Path

import nbformat
import pytest
from helpers import SAMPLES
from matplotlib.figure import Figure

import distdebug
from distdebug.export.compared import ComparisonReport
from distdebug.export.notebook import recording_cell

SECRET = "hf_" + "A1b2" * 9


@pytest.fixture
def report():
    job = distdebug.load(SAMPLES / "format-2-drift.zip")
    where = job.report().findings[0].locations
    finding = distdebug.Finding("silent", "made-up", "error", [0], f"<b> got {SECRET}", "", "", where, differs="data")
    return ComparisonReport(
        "ok",
        [finding],
        notes=["Two steps were compared."],
        _heading="Two runs",
        _sessions=[job._session],
        _draw=lambda: Figure(figsize=(1, 1)),
        _cells=lambda copies: [recording_cell("first", copies[0].zipped)],
    )


def test_shows_the_finding_above_the_picture(report):
    html = report._repr_html_()
    assert html.index("Differs: &lt;b&gt; got") < html.index("Two steps") < html.index("data:image/png;base64,iVBOR")
    assert "Finished" not in str(report)


def test_only_a_finding_that_says_what_differs_has_that_key(report):
    assert report.to_dict()["findings"][0]["differs"] == "data"
    assert "differs" not in distdebug.load(SAMPLES / "format-2-drift.zip").report().to_dict()["findings"][0]


def test_exports_a_scrubbed_notebook_and_loses_nothing(report):
    Path("mine.ipynb").write_text("{}")
    for name, words in [("mine.ipynb", "would be lost"), ("a.zip", "ends in .ipynb"), ("no/a.ipynb", "Cannot write")]:
        with pytest.raises(distdebug.UsageError, match=words):
            report.export(name)
    report.export("repro.ipynb")
    exported = report.export("repro.ipynb")
    text = exported.path.read_text()
    nbformat.validate(json.loads(text))
    assert SECRET not in text and exported.removed == ["access token, in 1 place"]
    assert f"{report.findings[0].locations[0].line:4} > " in text and "image/png" in text
    assert distdebug.load(exported.path).nproc == report._sessions[0].nproc
    assert Path("mine.ipynb").read_text() == "{}"


def test_what_was_removed_from_both_recordings_is_added_up(report):
    jobs = []
    for times in (1, 2):
        folder = shutil.copytree(report._sessions[0].folder.path, f"run{times}")
        Path(folder, "rank0.log").write_text(f"{SECRET}\n" * times)
        jobs.append(distdebug.load(folder))
    both = dataclasses.replace(report, _sessions=[job._session for job in jobs])
    assert both.export("repro.ipynb").removed == ["access token, in 4 places"]
