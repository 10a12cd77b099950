"""Ranks that raised the same exception at the same line. The rules of `Stage.EXCEPTION` explain one of these."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.errors import lost_peer
from distdebug.diagnose.findings import Explanation, locate
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.text.words import group_ranks, paragraphs, who

_MOST_VARIANTS = 3
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
"""An object's address, which differs between processes whose messages say the same."""


@dataclass(frozen=True)
class Failure:
    job: Analysis
    ranks: list[int]
    error: ev.Error
    """The exception of the first of these ranks."""
    variants: str
    """How the other ranks' messages differ from it."""
    victims: str
    """Where the ranks are that did not fail for a reason of their own."""

    @property
    def first(self) -> Rank:
        return self.job.ranks[self.ranks[0]]

    def explain(
        self, summary: str, why: str, hint: str, *, traceback: str = "", causes: Iterable[ev.Frame] = ()
    ) -> Explanation:
        """Show the exception, or `traceback` in its place, and then why it happened."""
        root = error = self.error
        while root.cause:
            root = root.cause
        stacks = [(self.ranks, stack) for stack in (error.worker_stack, error.stack, root.stack)]
        evidence = paragraphs(traceback or describe.exception(error), self.variants, why, self.victims)
        return Explanation(self.ranks, summary, evidence, hint, locate(stacks, [(self.ranks, at) for at in causes]))


def find_failures(job: Analysis) -> Iterator[Failure]:
    errors = {rank.number: rank.error for rank in job.ranks if rank.error}
    own = {rank: error for rank, error in errors.items() if error.type != "SystemExit" and not lost_peer(error)}
    victims = job.victims(own) if own else ""
    for ranks, error in group_ranks(own, lambda error: (error.type, describe.innermost(error.stack))):
        headlines = {rank: describe.headline(own[rank]) for rank in ranks}
        others = group_ranks(headlines, lambda text: _ADDRESS.sub("", text))[1:][:_MOST_VARIANTS]
        yield Failure(job, ranks, error, "\n".join(f"On {who(some)}: {text}" for some, text in others), victims)
