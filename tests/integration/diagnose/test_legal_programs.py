"""Correct programs that look suspicious neither block nor alarm."""

import pytest
from helpers import ok
from legal_programs import LEGAL


@pytest.mark.parametrize("name", LEGAL)
def test_quiet(script, name):
    report = script(LEGAL[name], 3).wait()
    ok(report)
    assert not any("probe" in note for note in report.notes)
