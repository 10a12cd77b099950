"""What an expression gave on each rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distdebug.text.words import group_ranks, who
from distdebug.views.display import View, html_table, text_table


@dataclass(frozen=True, repr=False)
class NoValue:
    """Stands for a rank on which the expression raised, took too long or could not be asked."""

    reason: str

    def __repr__(self) -> str:
        return f"<{self.reason}>"

    def __bool__(self) -> bool:
        return False


class Values(View, Mapping[int, Any]):
    """Rank -> a copy of the value. As a table, ranks with equal values share a row, and the odd ones are marked."""

    def __init__(self, expression: str, values: dict[int, Any], looks: dict[int, tuple[str, int]]) -> None:
        """`looks` holds each value's repr, and a checksum that tells apart tensors which print alike."""
        self._expression = expression
        self._values = values
        self._groups = group_ranks(looks)

    def __getitem__(self, rank: int) -> Any:
        return self._values[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def _table(self) -> tuple[list[str], list[list[str]], list[int]]:
        texts = [text for _, (text, _) in self._groups]
        rows = [
            [who(ranks), text + ("\n(differs in digits that are not shown)" if texts.count(text) > 1 else "")]
            for ranks, (text, _) in self._groups
        ]
        sizes = [len(ranks) for ranks, _ in self._groups]
        usual = sizes.index(max(sizes)) if sizes.count(max(sizes)) == 1 else None
        return ["", self._expression], rows, [index for index in range(len(rows)) if index != usual]

    def _text(self) -> str:
        return text_table(*self._table())

    def _html(self) -> str:
        return html_table(*self._table())
