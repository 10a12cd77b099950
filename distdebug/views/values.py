"""What an expression gave on each rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from distdebug.text.words import group_ranks, who
from distdebug.views.display import Table, TableView


@dataclass(frozen=True, repr=False)
class NoValue:
    """The value of a rank on which the expression raised, took too long or could not be asked."""

    reason: str

    def __repr__(self) -> str:
        return f"<{self.reason}>"

    def __bool__(self) -> bool:
        return False


class Values(TableView, Mapping[int, Any]):
    """Maps each rank to a copy of its value. In the table, equal values share a row, and the odd ones are marked."""

    def __init__(self, expression: str, values: dict[int, Any], looks: dict[int, tuple[str, int]]) -> None:
        """`looks` holds each value's repr, and a checksum that tells apart tensors which print alike."""
        self._values = values
        groups = group_ranks(looks)
        texts, sizes = [text for _, (text, _) in groups], [len(ranks) for ranks, _ in groups]
        rows = [
            [who(ranks), text + ("\n(differs in digits that are not shown)" if texts.count(text) > 1 else "")]
            for ranks, (text, _) in groups
        ]
        usual = sizes.index(max(sizes)) if sizes.count(max(sizes)) == 1 else None
        self._tables = [Table(["", expression], rows, [index for index in range(len(rows)) if index != usual])]

    def __getitem__(self, rank: int) -> Any:
        return self._values[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
