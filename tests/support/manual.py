"""The pages of the manual, and the programs in docs/examples.md."""

import re

from helpers import ROOT

PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INTRODUCTION, *_SECTIONS = re.split(r"^### `([\w-]+)`$", PAGES["docs/examples.md"], flags=re.MULTILINE)
EXAMPLES = dict(zip(_SECTIONS[::2], _SECTIONS[1::2], strict=True))
"""The text under each rule's heading."""
TAKE_SECONDS = {"stuck", "timed-out", "straggler", "starved", "no-gpu"}


def python_in(text):
    return [code for language, code in FENCE.findall(text) if language == "python"]


def example(rule):
    """Return a rule's example as a whole script, and the options to launch it with."""
    return _script(*python_in(EXAMPLES[rule]))


def advice(rule):
    """Return the words of a rule's hint that the fix of its example follows."""
    return _diff(rule)[0].strip("@ \n")


def fixed_example(rule):
    """Return `example(rule)` with its diff applied."""
    (code,), lines = python_in(EXAMPLES[rule]), _diff(rule)[1:]
    before, after = ("".join(line[1:] or "\n" for line in lines if line[0] != other) for other in "+-")
    assert code.count(before) == 1, f"the diff of `{rule}` does not fit its example"
    return _script(code.replace(before, after))


def _diff(rule):
    diffs = [code for language, code in FENCE.findall(EXAMPLES[rule]) if language == "diff"]
    assert len(diffs) == 1, f"the example of `{rule}` needs its fix, as a diff that begins with @@ words of its hint @@"
    return diffs[0].splitlines(keepends=True)


def _script(code):
    (prelude,) = python_in(INTRODUCTION)
    options = re.match(r"# (\w+=.*)", code)
    return prelude + code, eval(f"dict({options[1] if options else ''})")
