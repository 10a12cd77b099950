"""Decides which of the ranks' fetches each fetch of the reference repeats."""

from collections import Counter
from itertools import zip_longest

from distdebug.recording.traces import Plan, Trace, is_per_micro_batch

Row = list[str]
"""The blobs that the ranks got from the same fetch."""


class Replay:
    def __init__(self, job: list[Trace], plan: Plan) -> None:
        self._job = job
        self._plan = plan
        self._made: Counter[str] = Counter()
        self._schedules: dict[str, list[list[Row]]] = {}

    def has(self, key: str) -> bool:
        return any(key in rank.repeated for rank in self._job)

    def length(self, dataset: str | None) -> int | None:
        """Return the length that a dataset's loader has for the reference. Schedules are often sized from it."""
        length = self._job[0].lengths.get(dataset) if dataset else None
        return length and length * self._plan.repeats

    def next(self, key: str) -> list[Row]:
        """Return the rows that the next fetch is made of. There are none at the end of an epoch."""
        if key not in self._schedules:
            self._schedules[key] = self._schedule(key)
        self._made[key] += 1
        # Whatever is fetched beyond the job's last fetch is only read ahead.
        return self._schedules[key][min(self._made[key], len(self._schedules[key])) - 1]

    def _schedule(self, key: str) -> list[list[Row]]:
        rows = [list(filter(None, row)) for row in zip_longest(*(rank.fetches.get(key, ()) for rank in self._job))]
        plan = self._plan
        if plan.feeding == "in turn":
            return [entry for row in rows for entry in [[[blob]] for blob in dict.fromkeys(row)] or [[]]]
        schedule = [[row] if row else [] for row in rows]
        if plan.feeding == "whole" and is_per_micro_batch(self._job[0], key):
            # By order and not by time, because frameworks read ahead.
            fetches = (index for index, row in enumerate(rows) if row)
            for step in self._job[0].steps:
                window = [next(fetches) for _ in step.losses]
                for index in window:
                    schedule[index] = [rows[each] for each in window]
        return [entry for entry in schedule for _ in range(plan.repeats if entry else 1)]


def distinct(rows: list[Row]) -> list[str]:
    """Ranks that fetched the same, as under tensor parallelism, count once."""
    return [blob for row in rows for blob in dict.fromkeys(row)]
