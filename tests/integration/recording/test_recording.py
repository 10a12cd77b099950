"""What a real job records."""

from pathlib import Path

import distdebug


def test_a_loaded_recording_says_what_the_job_said(script):
    job = script("assert rank, 'no data'")
    report = job.wait()
    assert job.path.parent == Path("distdebug-runs").absolute()
    assert distdebug.load(job.path).report().findings == report.findings
    job.close()
    assert distdebug.load(job.path).report().to_dict() == report.to_dict()


def test_results_are_recorded_as_text():
    job = distdebug.launch(lambda: [1], out="here")
    job.wait()
    assert distdebug.load("here").report().results == {0: "[1]", 1: "[1]"}


def test_the_job_goes_on_if_its_recording_cannot_be_written(cells):
    job = cells()
    job.run("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))", timeout=10)
    assert job.run("dist.barrier(); rank", timeout=10).results == {0: 0, 1: 1}
    assert "no data" in str(job.run("raise ValueError('no data')", timeout=10))
