"""Renaming what a program itself names changes no verdict, no blame and no location."""

import textwrap
from pathlib import Path

import pytest
from helpers import GLOO
from legal_programs import LEGAL
from manual import EXAMPLES, INTRODUCTION, TAKE_SECONDS, example, python_in
from renaming import SCHEMES, rename
from spelling_programs import GPU, PROGRAMS

import distdebug

(PRELUDE,) = python_in(INTRODUCTION)
CASES = {
    **{rule: (rule, *example(rule)) for rule in EXAMPLES if python_in(EXAMPLES[rule]) and rule not in TAKE_SECONDS},
    **{name: (None, GLOO + textwrap.dedent(body), {}) for name, body in LEGAL.items()},
    **{
        name: (rule, PRELUDE + body, {"simulate_gpus": 3} if body.startswith(GPU) else {})
        for name, (rule, body) in PROGRAMS.items()
    },
}
"""By name: the rule that the program gives (None if it is correct), its source, and its launch options."""
QUICK = {
    ("a rank guard inside another if", "meaningless"),
    ("two metrics from two lines", "loaded"),
    ("a placeholder of zeros in a variable", "meaningless"),
    ("a scheduler on one rank", "meaningless"),
    ("sys.exit in a handler", "loaded"),
    ("torch.load in a helper", "all_words_at_once"),
    ("a factory call without a device", "loaded"),
    ("a tensor attribute", "underscored"),
}

originals = {}


def verdict(source, options):
    Path("train.py").write_text(source)
    with distdebug.launch("train.py", 3, **options) as job:
        report = job.wait(timeout=60).to_dict()
    findings = [(each["rule"], each["ranks"], each["locations"]) for each in report["findings"]]
    return report["status"], findings


@pytest.mark.parametrize(
    ("name", "scheme"),
    [pytest.param(name, it, marks=() if (name, it) in QUICK else pytest.mark.slow) for name in CASES for it in SCHEMES],
)
def test_renaming_changes_nothing(name, scheme):
    rule, source, options = CASES[name]
    if name not in originals:
        originals[name] = verdict(source, options)
    status, findings = originals[name]
    assert [each[0] for each in findings[:1]] == [rule] if rule else (status, findings) == ("ok", [])
    assert verdict(rename(source, SCHEMES[scheme], seed=name), options) == originals[name]
