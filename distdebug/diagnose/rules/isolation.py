"""The ranks train, but each by itself."""

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.recording.signatures import CREATIONS
from distdebug.text.words import who

_LONG_RUN = 500
"""How many batches, forwards, backwards and steps a job that still runs may record before its first op."""
_ON_CPU = {"Accelerator": "cpu=True", "PartialState": "cpu=True", "TrainingArguments": "use_cpu=True"}


@rule(
    "separate-copies",
    "silent",
    Stage.ISOLATION,
    "The ranks step their optimizers, but never communicate or share memory.",
)
def separate_copies(job: Analysis) -> Explanation | None:
    trained = {rank.number: event for rank in job.ranks if (event := rank.run.last(ev.Trained))}
    if len(trained) < 2 or any(event.shares for event in trained.values()):
        return None
    if any(call.op not in CREATIONS for rank in job.ranks for call in rank.calls.values()):
        return None
    first, event = job.ranks[min(trained)], trained[min(trained)]
    if not job.over and len(first.run.steps) < _LONG_RUN:
        return None
    stack = first.sites[event.site]
    why, hint, lines = _cause(job, event, stack, has_group=any(len(it.members) > 1 for it in first.groups.values()))
    return quoting(
        sorted(trained),
        f"{who(trained)} train separate copies of the model: they have not communicated, and share no memory.",
        why,
        hint,
        [*lines, describe.innermost(stack)],
    )


def _cause(job: Analysis, event: ev.Trained, stack: ev.Stack, *, has_group: bool) -> tuple[str, str, list[ev.Frame]]:
    if event.accelerate_on == "cpu":
        lines = job.source.search(stack, lambda statement: statement.calls & _ON_CPU.keys())[:1]
        name = min(job.source.statement(lines[0]).calls & _ON_CPU.keys()) if lines else "Accelerator"
        why = "With no GPU, accelerate ignores the other ranks unless it is told to use the CPU."
        return why, f"pass {_ON_CPU[name]} to {name}, or set ACCELERATE_USE_CPU=true.", lines
    why = "No collective, send or recv was issued" if has_group else "The ranks made no process group together"
    return (
        f"{why}, so no rank learns from another's data. If they are meant to be independent runs, "
        "end with a dist.barrier(), and this warning goes.",
        f"{'' if has_group else 'call init_process_group, and '}wrap the model in DistributedDataParallel or FSDP. "
        "With a framework, tell it how many processes there are.",
        [],
    )
