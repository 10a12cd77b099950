"""What an expression gave on each rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from distdebug.text.controls import visible
from distdebug.text.words import group_ranks, who
from distdebug.views.display import Table, TableView


@dataclass(frozen=True, repr=False)
class NoValue:
    """The value of a rank on which the expression raised, took too long or could not be asked."""

    reason: str

    def __repr__(self) -> str:
        return f"<{visible(self.reason)}>"

    def __bool__(self) -> bool:
        return False


class Appearance(NamedTuple):
    """How a rank's value is shown. The fields are those of `rank.protocol.Parcel`."""

    text: str
    checksum: int
    borrowed: tuple[tuple[str, str], ...]
    remembered: tuple[tuple[str, str], ...]

    @property
    def origin(self) -> str:
        """Say which variables are not from the frame that the rank is in."""
        said = [f"{name} is from the caller {function}" for name, function in self.borrowed]
        said += [f"{name} is as {function} left it, which has finished" for name, function in self.remembered]
        return "; ".join(said)


class Values(TableView, Mapping[int, Any]):
    """Maps each rank to a copy of its value. In the table, equal values share a row, and the odd ones are marked."""

    def __init__(self, expression: str, values: dict[int, Any], looks: dict[int, Appearance]) -> None:
        self._values = values
        groups = group_ranks(looks, lambda look: (look.text, look.checksum))
        texts, sizes = [look.text for _, look in groups], [len(ranks) for ranks, _ in groups]
        rows = [
            [who(ranks), look.text + ("\n(differs in digits that are not shown)" if texts.count(look.text) > 1 else "")]
            for ranks, look in groups
        ]
        origins = group_ranks({rank: look.origin for rank, look in looks.items()})
        if len(origins) == 1 and origins[0][1]:
            expression += f"  ({origins[0][1]})"
        title = "\n".join(f"On {who(ranks)}: {text}." for ranks, text in origins if text and len(origins) > 1)
        usual = sizes.index(max(sizes)) if sizes.count(max(sizes)) == 1 else None
        self._tables = [Table(["", expression], rows, [index for index in range(len(rows)) if index != usual], title)]

    def __getitem__(self, rank: int) -> Any:
        return self._values[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
