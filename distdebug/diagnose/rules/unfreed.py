"""An interrupt could not bring a rank back."""

from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.text.words import group_ranks, paragraphs, who

_BUSY = (
    "The code there is native and does not return, or it catches KeyboardInterrupt.",
    "job.interrupt() again once the call has returned, or job.restart() for fresh ranks.",
)
_SUSPENDED = (
    "Its process is stopped by a signal.",
    "send it SIGCONT and job.interrupt() again, or job.restart() for fresh ranks.",
)


def find(job: Analysis) -> Iterator[Finding]:
    events = {rank.number: rank.run.interrupt_failed for rank in job.ranks if rank.run.interrupt_failed}
    for ranks, event in group_ranks(events, lambda event: (describe.innermost(event.stack), event.suspended)):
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
