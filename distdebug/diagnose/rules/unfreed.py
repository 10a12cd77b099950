"""An interrupt could not bring a rank back."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.findings import Finding, locate, paragraphs
from distdebug.diagnose.situation import Situation
from distdebug.words import fold, who


def find(situation: Situation) -> Iterator[Finding]:
    stacks = {rank.number: rank.now.unfreed.stack for rank in situation.ranks if rank.now.unfreed}
    for ranks, stack in fold(stacks, describe.innermost):
        yield Finding(
            "stuck",
            "cannot-interrupt",
            "error",
            ranks,
            f"{who(ranks)} could not be interrupted{describe.at(stack)}.",
            paragraphs(
                describe.traceback(stack),
                "The code there is native and does not return, or it catches KeyboardInterrupt.",
            ),
            "job.interrupt() again once the call has returned, or job.restart() for fresh ranks.",
            locate([(ranks, stack)]),
        )
