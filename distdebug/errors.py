"""The exceptions that users see. In a notebook they show as a message, without distdebug's frames."""

import textwrap
from functools import partial

from distdebug.text.controls import visible

_WIDTH = 110


class _Shown(Exception):
    """An exception whose message may quote a job's text."""

    def __str__(self) -> str:
        return visible(super().__str__())


class UsageError(_Shown, ValueError):
    """The request cannot be carried out. The message says why in one sentence."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mUsageError\x1b[0m: {self}"]


class RankError(_Shown, RuntimeError):
    """A `%%ranks` cell, or a `spawn` with `join=True`, failed or hung. The message is the report."""

    def _render_traceback_(self) -> list[str]:
        return _as_traceback(str(self))


def shown_as(error: BaseException, text: str) -> None:
    """Have a notebook show a text in the place of an exception's traceback."""
    vars(error)["_render_traceback_"] = lambda: _as_traceback(text)


def _as_traceback(text: str) -> list[str]:
    # JupyterLab would break a long line inside a word. Indented lines are tables, and stay as they are.
    wrap = partial(textwrap.fill, width=_WIDTH, break_long_words=False, break_on_hyphens=False)
    headline, *rest = (line if line.startswith(" ") else wrap(line) for line in visible(text).splitlines())
    # Bold and not red, because JupyterLab's dark theme would draw that dark red on dark red.
    return [f"\x1b[1m{headline}\x1b[0m", *rest]
