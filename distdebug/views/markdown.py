"""Text as Markdown that shows it as text, whatever it holds."""

import re
import textwrap

from distdebug.text.controls import visible

_WIDTH = 110


def block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}{language}\n{visible(text)}\n{fence}"


def inline(text: str) -> str:
    ticks = "`" * (_longest_run(text) + 1)
    return f"{ticks} {' '.join(visible(text).split())} {ticks}"


def prose(text: str) -> str:
    """Return a code block with long sentences wrapped. Indented lines are tables and code, and stay as they are."""
    lines = (line if line.startswith(" ") else textwrap.fill(line, _WIDTH) for line in visible(text).splitlines())
    return block("\n".join(lines))


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
