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
    (prelude,), (code,) = python_in(INTRODUCTION), python_in(EXAMPLES[rule])
    options = re.match(r"# (\w+=.*)", code)
    return prelude + code, eval(f"dict({options[1] if options else ''})")
