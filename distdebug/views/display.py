"""The base of every view, and tables in both text and HTML."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, TypeVar

from distdebug.text.controls import visible
from distdebug.text.words import columns, paragraphs, shorten

# Translucent, so that the text stays readable in both themes.
_MARKED = "background:rgba(255,152,0,0.28);font-weight:600"
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;font-family:var(--jp-code-font-family,monospace)"
AnyView = TypeVar("AnyView", bound="View")
AnyPanel = TypeVar("AnyPanel", bound="Panel")
_SIMULATED = "(The GPUs are simulated.)"


class View:
    """Data that shows as its `str`, in a terminal and in a notebook. Subclasses give `_text`, and may give `_html`.

    Users get hold of views, so whatever is not in docs/reference.md has an underscore or is a module's function.
    Control characters are made visible here, so a subclass may use a job's text as it is.
    """

    _simulated = False

    def _text(self) -> str:
        raise NotImplementedError

    def _html(self) -> str | None:
        return None

    def __str__(self) -> str:
        text = visible(self._text())
        return f"{text}\n\n{_SIMULATED}" if self._simulated else text

    def _repr_html_(self) -> str:
        html = visible(self._html() or "") or wrapped(self._text())
        return f"{html}<p>{_SIMULATED}</p>" if self._simulated else html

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


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]] = ()
    marked: Collection[int] = ()
    """The indices of the rows to highlight."""
    title: str = ""

    def text(self) -> str:
        lines = [["", *self.header]]
        for index, row in enumerate(self.rows):
            cells = [visible(cell).splitlines() or [""] for cell in row]
            for line in range(max(map(len, cells))):
                mark = "*" if index in self.marked and line == 0 else ""
                lines.append([mark, *(shorten(cell[line], 160) if line < len(cell) else "" for cell in cells)])
        return (self.title and f"{self.title}\n") + columns(lines, indent="")

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str], marked: bool = False) -> str:
            style = f"{_CELL};{_MARKED}" if marked else _CELL
            return "<tr>" + "".join(f'<{tag} style="{style}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

        body = "".join(line("td", row, index in self.marked) for index, row in enumerate(self.rows))
        # The classes keep MathJax from reading a user's dollar signs as mathematics.
        return (self.title and f"<p><b>{escape(self.title)}</b></p>") + (
            f'<table class="tex2jax_ignore mathjax_ignore"><thead>{line("th", self.header)}</thead>'
            f"<tbody>{body}</tbody></table>"
        )


class TableView(View):
    """A view that shows as `_tables`, or as the sentence `_empty` if there are none."""

    _tables: Sequence[Table] = ()
    _empty = ""

    def _text(self) -> str:
        return paragraphs(*(table.text() for table in self._tables)) or self._empty

    def _html(self) -> str | None:
        return "".join(table.html() for table in self._tables) or None


def wrapped(text: str) -> str:
    """Return text as HTML that wraps between words. JupyterLab wraps plain text inside them."""
    style = "margin:0;white-space:pre-wrap;word-break:normal;overflow-wrap:break-word"
    return f'<pre class="tex2jax_ignore mathjax_ignore" style="{style}">{escape(visible(text))}</pre>'


def tables_of(view: TableView) -> Sequence[Table]:
    return view._tables


def labelled(view: AnyView, *, simulated: bool) -> AnyView:
    """Make a view say so if the job's GPUs are simulated."""
    vars(view)["_simulated"] = simulated  # some views are frozen
    return view


def with_widget(panel: AnyPanel, show: Callable[[str], None]) -> AnyPanel:
    """Make a panel display itself in a notebook by calling `show` with the name of its tab."""
    panel._show = show
    return panel
