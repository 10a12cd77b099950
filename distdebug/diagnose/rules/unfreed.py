"""An interrupt could not bring a rank back."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.findings import Finding, locate, paragraphs
from distdebug.diagnose.situation import Situation
from distdebug.words import fold, who

_BUSY = (
    "The code there is native and does not return, or it catches KeyboardInterrupt.",
    "job.interrupt() again once the call has returned, or job.restart() for fresh ranks.",
)
_SUSPENDED = (
    "Its process is stopped by a signal.",
    "send it SIGCONT and job.interrupt() again, or job.restart() for fresh ranks.",
)


def find(situation: Situation) -> Iterator[Finding]:
    events = {rank.number: rank.now.unfreed for rank in situation.ranks if rank.now.unfreed}
    for ranks, event in fold(events, lambda event: (describe.innermost(event.stack), event.suspended)):
        why, hint = _SUSPENDED if event.suspended else _BUSY
        yield Finding(
            "stuck",
            "cannot-interrupt",
            "error",
            ranks,
            f"{who(ranks)} could not be interrupted{describe.at(event.stack)}.",
            paragraphs(describe.traceback(event.stack), why),
            hint,
            locate([(ranks, event.stack)]),
        )
