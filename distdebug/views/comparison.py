"""What differs between the ranks in a tensor, a module or a state dict."""

from collections.abc import Iterator
from dataclasses import dataclass

from distdebug.text.words import count, paragraphs, who
from distdebug.views.display import Table, View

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
    """The differences between the ranks, which can be iterated over. There are none if the ranks agree."""

    def __init__(self, expression: str, differences: list[Difference], compared: int, sharded: int) -> None:
        self._differences = differences
        names = len({difference.name for difference in differences})
        verdict = f"{names} of {compared} values differ" if names else "nothing differs"
        verdict = "it differs" if names == compared == 1 else verdict
        left_out = f" Sharded, and so not compared: {count(sharded, 'tensor')}." if sharded else ""
        self._headline = f"{expression}: {verdict} between the ranks.{left_out}"
        rows = [[each.name, who(each.ranks), who(each.reference), each.text] for each in differences]
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS:] = [[f"… {len(rows) - _MOST_ROWS} more", "", "", ""]]
        self._table = Table(["name", "on", "against", "by"], rows)

    def __iter__(self) -> Iterator[Difference]:
        return iter(self._differences)

    def __len__(self) -> int:
        return len(self._differences)

    def _text(self) -> str:
        return paragraphs(self._headline, self._table.text() if self._differences else "")

    def _html(self) -> str | None:
        return Table([self._headline]).html() + self._table.html() if self._differences else None
