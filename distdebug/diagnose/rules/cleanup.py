"""A rank raised, and a collective in its `finally` keeps the exception from ever being shown."""

import ast
from collections.abc import Iterator

from distdebug.diagnose import describe, waits
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Finding, locate
from distdebug.recording.events import user_frames
from distdebug.recording.ops import Op
from distdebug.text import syntax
from distdebug.text.words import group_ranks, paragraphs, who


def find(job: Analysis) -> Iterator[Finding]:
    failing = {
        rank: (op, op.handling)
        for rank, op in job.doomed.items()
        if op.handling and not waits.lost_its_peer(op.handling) and _will_propagate(op, job)
    }
    for ranks, (op, error) in group_ranks(failing, lambda pair: (pair[1].type, describe.innermost(pair[1].stack))):
        what = (
            f"called sys.exit({error.message})" if error.type == "SystemExit" else f"raised {describe.headline(error)}"
        )
        yield Finding(
            "crash",
            "exception-in-cleanup",
            "error",
            ranks,
            f"{who(ranks)} {what}",
            paragraphs(
                describe.exception(error),
                f"Nothing was printed, because on the way out it waits in {op.call.op}{describe.at(op.stack)}, "
                "which the other ranks never reach.",
                job.victims(failing),
            ),
            f"fix the error at {describe.place(error.stack)}, and keep collectives out of clean-up code.",
            locate([(ranks, error.stack), (ranks, op.stack)]),
        )


def _will_propagate(op: Op, job: Analysis) -> bool:
    for frame in user_frames(op.stack):
        for node in syntax.enclosing(job.recording.sources.get(frame.file, ""), frame.line):
            if isinstance(node, ast.Try) and syntax.block_covers(node.finalbody, frame.line):
                return True
            if isinstance(node, ast.ExceptHandler):
                last = node.body[-1]
                return isinstance(last, ast.Raise) or "exit(" in ast.unparse(last)
    return any(frame.function == "__exit__" for frame in op.stack)
