"""A watched command failed outside its ranks, or some ranks are out of distdebug's sight."""

import signal

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Explanation, locate
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.text.words import paragraphs, who

_LINES_SHOWN = 12
_WHAT_IS_A_RANK = (
    "A Python process becomes a rank when it starts with RANK and WORLD_SIZE, when mp.spawn starts it, or when it "
    "calls init_process_group. It has to be on this machine, be able to import distdebug, and keep its PYTHONPATH."
)
_START_RANKS = "if your processes make no process group, as in Hogwild, start them with mp.spawn. Otherwise, "
_KEEP_PYTHONPATH = (
    "install distdebug in the Python that the command runs. Add to PYTHONPATH instead of replacing it, and leave out "
    "Python's -I, -E and -S. For ranks on several machines, use `distdebug record`."
)


@rule(
    "command-failed",
    "crash",
    Stage.STALL,
    "Under `watch`, the command exited with an error that no rank explains. Shows the end of its output.",
    order=80,
)
def command_failed(job: Analysis) -> Explanation | None:
    exit = job.recording.command_exit
    if not (exit and exit.code):
        return None
    name = next((each.name for each in signal.Signals if each == -exit.code), "")
    unseen = job.recording.unjoined
    when = "while its ranks were running"
    if len(unseen) == len(job.ranks):
        when = "before any rank had joined"
    elif all(rank.finished for rank in job.ranks):
        when = "after its ranks had finished"
    output = "\n".join(f"  {line}" for line in exit.output.splitlines()[-_LINES_SHOWN:])
    return Explanation(
        [],
        f"the command {f'died of {name}' if name else f'exited with code {exit.code}'} {when}.",
        paragraphs(f"Its output ends:\n{output}" if output else "", "\n".join(exit.problems if unseen else ())),
        f"fix the error at {describe.place(exit.stack)}."
        if ev.user_frames(exit.stack)
        else 'read the rest of its output, which job.logs("command") gives.',
        locate([([], exit.stack)]),
    )


@rule(
    "no-rank", "crash", Stage.STALL, "Under `watch`, the command ended, and some or all ranks never joined.", order=90
)
def no_rank(job: Analysis) -> Explanation | None:
    exit, unseen = job.recording.command_exit, job.recording.unjoined
    if not (exit and unseen):
        return None
    none = len(unseen) == len(job.ranks)
    return Explanation(
        [] if none else unseen,
        "the command ended without starting a rank that distdebug could see, so nothing was checked."
        if none
        else f"the command ended, but {who(unseen)} never joined the job, so a fault there would not show.",
        paragraphs("\n".join(exit.problems), _WHAT_IS_A_RANK),
        _KEEP_PYTHONPATH if exit.problems or not none else _START_RANKS + _KEEP_PYTHONPATH,
        [],
    )


@rule("own-ranks", "crash", Stage.SETUP, "A launched script starts ranks of its own, which only `watch` can follow.")
def own_ranks(job: Analysis) -> Explanation | None:
    calls = {rank.number: call for rank in job.ranks if (call := rank.run.last(ev.ChildIsRank))}
    if not calls:
        return None
    stack = next(iter(calls.values())).stack
    command = f"python {job.recording.manifest.target}"
    return Explanation(
        [*calls],
        "this program starts its own ranks, so it has to be run with `distdebug watch`.",
        f"A process that {who(calls)} had started called init_process_group{describe.at(stack)}, and was stopped. "
        "`launch` and `run` see only the ranks that they start themselves.",
        f'`distdebug watch {command} ARGS`, or in a notebook `distdebug.watch("{command}")`.',
        locate([([*calls], stack)]),
    )
