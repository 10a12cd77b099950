"""Damages each file of a recording in turn, and checks what `distdebug report` then says."""

import json
from pathlib import Path

from click.testing import CliRunner

from distdebug.cli import main


def report_of(folder):
    """Return the exit code, the JSON report and the text."""
    Path("report.json").unlink(missing_ok=True)
    result = CliRunner().invoke(main, ["report", "--json", "report.json", str(folder)], catch_exceptions=False)
    return result.exit_code, Path("report.json").exists() and json.loads(Path("report.json").read_text()), result.output


def versions(data, random, cuts, between_records):
    """Yield None for a deleted file, and then beginnings of the file."""
    yield None
    for point in (random.randrange(1, len(data) - 1) for _ in range(cuts) if len(data) > 2):
        yield data[: point + (data[point - 1] == ord("\n"))]
        if between_records:
            yield data[: data.rfind(b"\n", 0, point) + 1]


def blame(report):
    return {(each["rule"], *each["ranks"]) for each in report["findings"] if each["severity"] != "info"}


def check_each_file(folder, random, cuts=2, *, concluded=False):
    """If the launcher has `concluded`, the verdict has to stay as it was, even after a cut between two records."""
    whole_code, whole, _ = report_of(folder)
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        holds_events = ".jsonl" in file.name
        for version in versions(data, random, cuts if holds_events else 1, concluded and holds_events):
            file.unlink() if version is None else file.write_bytes(version)
            code, report, text = report_of(folder)
            file.write_bytes(data)
            context = f"{file.name} {'deleted' if version is None else f'cut to {len(version)} bytes'}:\n{text}"
            if file.name == "distdebug.json":
                assert code == 2 and "distdebug.json" in text, context
                continue
            assert report, context
            if holds_events and file.name != "notes.jsonl":
                assert f"{file.name.partition('.')[0]}.jsonl" in text or "There is no record of" in text, context
            assert {rule for rule, *_ in blame(report)} <= {rule for rule, *_ in blame(whole)}, context
            assert bool(code) >= bool(whole_code) and (code == 1) <= (whole_code == 1), context
            if concluded:
                assert (code, report["status"]) == (whole_code, whole["status"]), context
                assert file.name.startswith("launcher") or blame(report) == blame(whole), context
