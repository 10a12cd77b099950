"""What differs between the ranks in a tensor, a module or a state dict."""

from collections.abc import Iterator
from dataclasses import dataclass

from distdebug.text.words import count, paragraphs, who
from distdebug.views.display import View, html_table, text_table

_MOST_ROWS = 40


@dataclass(frozen=True)
class Difference:
    name: str
    ranks: list[int]
    reference: list[int]
    """The largest group of ranks that agree, which `ranks` are compared with."""
    largest: float | None
    """The largest absolute difference of an element. None if the two cannot be subtracted."""
    text: str


class Comparison(View):
    """Iterates over the differences, and has none if the ranks agree."""

    def __init__(self, expression: str, differences: list[Difference], compared: int, sharded: int) -> None:
        self._expression = expression
        self._differences = differences
        self._compared = compared
        self._sharded = sharded

    def __iter__(self) -> Iterator[Difference]:
        return iter(self._differences)

    def __len__(self) -> int:
        return len(self._differences)

    def _headline(self) -> str:
        names = len({difference.name for difference in self._differences})
        verdict = f"{names} of {self._compared} values differ" if names else "nothing differs"
        verdict = "it differs" if names == self._compared == 1 else verdict
        left_out = f" Sharded, and so not compared: {count(self._sharded, 'tensor')}." if self._sharded else ""
        return f"{self._expression}: {verdict} between the ranks.{left_out}"

    def _table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[each.name, who(each.ranks), who(each.reference), each.text] for each in self._differences]
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS:] = [[f"… {len(rows) - _MOST_ROWS} more", "", "", ""]]
        return ["name", "on", "against", "by"], rows

    def _text(self) -> str:
        return paragraphs(self._headline(), text_table(*self._table()) if self._differences else "")

    def _html(self) -> str | None:
        return html_table([self._headline()], []) + html_table(*self._table()) if self._differences else None
