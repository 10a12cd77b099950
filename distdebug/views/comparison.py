"""What differs between the ranks in a tensor, a module or a state dict."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from distdebug.text.words import count, listing, paragraphs, who
from distdebug.views.display import Table, View

_MOST_ROWS = 40

Skip = Literal["sharded", "alone", "partial", "unreadable"]
_REASONS: dict[Skip, str] = {
    "sharded": "Sharded, and so not compared",
    "alone": "Seen on one rank only, and so not compared",
    "partial": "Partial sums, and so not compared",
    "unreadable": "Not readable, and so not compared",
}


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

    def __init__(
        self, expression: str, differences: list[Difference], compared: int, skipped: Mapping[Skip, list[str]]
    ) -> None:
        self._differences = differences
        names = len({difference.name for difference in differences})
        if not compared:
            verdict = "nothing could be compared between the ranks"
        elif names:
            verdict = ("it differs" if compared == 1 else f"{names} of {compared} values differ") + " between the ranks"
        elif skipped:
            verdict = f"the ranks agree on the {count(compared, 'value')} that could be compared"
        else:
            verdict = "nothing differs between the ranks"
        left_out = (
            f" {_REASONS[why]}: {count(len(found), 'tensor' if why in ('sharded', 'partial') else 'value')}"
            f" ({listing(found, most=3)})."
            for why, found in skipped.items()
        )
        self._headline = f"{expression}: {verdict}.{''.join(left_out)}"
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
