"""Keeps the rules that read every op from running on every refresh of a live job."""

import time
from collections.abc import Callable

from distdebug.diagnose.findings import Finding

_SHORTEST_REST = 1.0
_REST_FOR_EACH_SECOND = 1000
"""Holds these rules to 0.1% of a core."""


class Paced:
    """Findings that are worked out again only after a rest, or for a new run."""

    def __init__(self) -> None:
        self._run: int | None = None
        self._due = 0.0
        self._findings: list[Finding] = []

    def findings(self, run: int, find: Callable[[], list[Finding]]) -> list[Finding]:
        if run != self._run or time.monotonic() >= self._due:
            began = time.thread_time()
            self._run, self._findings = run, find()
            self._due = time.monotonic() + max(_SHORTEST_REST, _REST_FOR_EACH_SECOND * (time.thread_time() - began))
        return self._findings
