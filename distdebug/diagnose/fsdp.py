"""Compares the ranks' FSDP histories."""

from collections import Counter

from distdebug.recording.fsdp import StateChange
from distdebug.recording.ranks import Rank
from distdebug.text.words import columns, count, group_ranks, unit_name, who


def _text(change: StateChange | None) -> str:
    return f"{unit_name(change.unit.path)}: {change.before} → {change.after}" if change else "no more transitions"


def first_difference(ranks: list[Rank], *, within: int | None = None) -> str:
    """Say where the ranks' units first did different things in this run. Empty if they never did."""
    histories = {rank.number: rank.fsdp.changes[rank.run.first_change :] for rank in ranks}
    for index in range(max(map(len, histories.values()), default=0))[:within]:
        here = {rank: each[index] if index < len(each) else None for rank, each in histories.items()}
        sides = sorted(group_ranks(here, _text), key=lambda side: len(side[0]))
        if len(sides) < 2:
            continue
        unit = next(change.unit.path for _, change in reversed(sides) if change)
        rows = []
        for members, change in sides:
            visits = Counter(
                it.unit.path for it in histories[members[0]] if (it.before, it.after) == ("IDLE", "FORWARD")
            )
            rows.append([who(members), _text(change), f"({count(visits[unit], 'visit')} to {unit_name(unit)} in all)"])
        return f"FSDP's units first differ at transition {index + 1}:\n{columns(rows)}"
    return ""
