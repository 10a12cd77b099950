"""Each rank's part of the FSDP parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distdebug.views.display import Table, TableView

_MOST_ROWS = 60


@dataclass(frozen=True)
class Shard:
    rank: int
    model: str
    name: str
    full_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    dtype: str
    has_gradient: bool
    first_values: list[float]
    local: Any
    """A copy of the shard, if it was asked for by name and has at most 2**20 elements."""


class Shards(TableView):
    _empty = "No FSDP parameter of that name has been seen."

    def __init__(self, shards: list[Shard]) -> None:
        order = {name: index for index, name in enumerate(dict.fromkeys((shard.model, shard.name) for shard in shards))}
        self._shards = sorted(shards, key=lambda shard: (order[shard.model, shard.name], shard.rank))
        self._tables = [self._table()] if shards else []

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    def _table(self) -> Table:
        rows = []
        for index, shard in enumerate(self._shards[:_MOST_ROWS]):
            again = index > 0 and self._shards[index - 1].rank < shard.rank
            name = f"{shard.model}: {shard.name}" if self._shards[0].model != self._shards[-1].model else shard.name
            whole = ["", ""] if again else [name, f"{shard.dtype}{list(shard.full_shape)}"]
            values = ", ".join(f"{value:.4g}" for value in shard.first_values)
            rows.append(
                [*whole, str(shard.rank), str(list(shard.local_shape)), "yes" if shard.has_gradient else "no", values]
            )
        if len(self._shards) > _MOST_ROWS:
            rows.append([f"… {len(self._shards) - _MOST_ROWS} more: give part of a name", *[""] * 5])
        return Table(["parameter", "full", "rank", "shard", "gradient", "first values"], rows)
