"""The base of every view, and tables in both text and HTML."""

from collections.abc import Callable, Collection, Sequence
from html import escape
from typing import Any, TypeVar

from distdebug.text.words import columns, shorten

# Translucent, so that the text stays readable in both themes.
_MARKED = "background:rgba(255,152,0,0.28);font-weight:600"
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;font-family:var(--jp-code-font-family,monospace)"


AnyView = TypeVar("AnyView", bound="View")
_SIMULATED = "(The GPUs are simulated.)"


class View:
    """Shows as its `str`, in a terminal and in a notebook. Subclasses give `_text`, and may give `_html`."""

    _simulated = False

    def _labelled(self: AnyView, *, simulated: bool) -> AnyView:
        vars(self)["_simulated"] = simulated
        return self

    def _text(self) -> str:
        raise NotImplementedError

    def _html(self) -> str | None:
        return None

    def __str__(self) -> str:
        return f"{self._text()}\n\n{_SIMULATED}" if self._simulated else self._text()

    def _repr_html_(self) -> str | None:
        html = self._html()
        return f"{html}<p>{_SIMULATED}</p>" if html and self._simulated else html

    def __repr__(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Panel(View):
    """A view that shows in a notebook as one tab of the dashboard, live."""

    _tab: str
    _show: Callable[[str], None] | None = None

    def _ipython_display_(self) -> None:
        if self._show is None:
            print(self)
        else:
            self._show(self._tab)


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], marked: Collection[int] = ()) -> str:
    lines = [["", *header]]
    for index, row in enumerate(rows):
        cells = [cell.splitlines() or [""] for cell in row]
        for line in range(max(map(len, cells))):
            mark = "*" if index in marked and line == 0 else ""
            lines.append([mark, *(shorten(cell[line], 160) if line < len(cell) else "" for cell in cells)])
    return columns(lines, indent="")


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]], marked: Collection[int] = ()) -> str:
    def line(tag: str, cells: Sequence[str], style: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line("td", row, f"{_CELL};{_MARKED}" if i in marked else _CELL) for i, row in enumerate(rows))
    # The classes keep MathJax from reading a user's dollar signs as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><thead>{line("th", header, _CELL)}</thead>'
        f"<tbody>{body}</tbody></table>"
    )
