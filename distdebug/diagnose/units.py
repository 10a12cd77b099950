"""FSDP's histories, compared between ranks."""

from collections import Counter

from distdebug.recording.fsdp import StateChange
from distdebug.recording.ranks import Rank
from distdebug.text.words import columns, count, group_ranks, unit_name, who


def _step(moment: StateChange | None) -> str:
    return f"{unit_name(moment.unit.path)}: {moment.before} → {moment.after}" if moment else "no more transitions"


def first_difference(ranks: list[Rank], *, within: int | None = None) -> str:
    """Where the ranks' units first did different things in this run, or nothing if they never did."""
    histories = {rank.number: rank.fsdp.changes[rank.run.first_change :] for rank in ranks}
    for index in range(max(map(len, histories.values()), default=0))[:within]:
        here = {rank: each[index] if index < len(each) else None for rank, each in histories.items()}
        sides = sorted(group_ranks(here, _step), key=lambda side: len(side[0]))
        if len(sides) < 2:
            continue
        unit = next(moment.unit.path for _, moment in reversed(sides) if moment)
        rows = []
        for members, moment in sides:
            visits = Counter(m.unit.path for m in histories[members[0]] if m.before == "IDLE" and m.after == "FORWARD")
            rows.append([who(members), _step(moment), f"({count(visits[unit], 'visit')} to {unit_name(unit)} in all)"])
        return f"FSDP's units first differ at transition {index + 1}:\n{columns(rows)}"
    return ""
