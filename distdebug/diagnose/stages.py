"""A pipeline's stages, lined up across its ranks and put into words."""

from collections.abc import Iterable, Iterator

from distdebug.diagnose.analysis import Analysis
from distdebug.recording import events as ev
from distdebug.text.words import spans, who

Steps = dict[int, ev.PipelineStep]
"""Steps of one pipeline, by rank."""


def named(job: Analysis, ranks: Iterable[int]) -> str:
    """Name ranks by their stages, as in "stage 1 (ranks 2-3)"."""
    ranks = list(ranks)
    stages = {stage for rank in ranks for stage in job.topology.stages(rank)}
    return f"stage{'s' * (len(stages) > 1)} {spans(stages)} ({who(ranks)})" if stages else who(ranks)


def latest_steps(job: Analysis, group: tuple[int, ...]) -> Steps:
    """Return the latest step of each rank of a pipeline that has taken one."""
    return dict(_steps(job, group))


def paired_steps(job: Analysis, group: tuple[int, ...]) -> list[Steps]:
    """Return the steps that exchanged tensors with each other, oldest first. They pair up by count."""
    by_count: dict[int, Steps] = {}
    for rank, step in _steps(job, group):
        by_count.setdefault(step.nth, {})[rank] = step
    return [steps for _, steps in sorted(by_count.items())]


def _steps(job: Analysis, group: tuple[int, ...]) -> Iterator[tuple[int, ev.PipelineStep]]:
    for rank in (rank for rank in job.ranks if rank.number in group):
        yield from ((rank.number, step) for step in rank.run.events(ev.PipelineStep) if step.group == group)


def is_in_step(stack: ev.Stack) -> bool:
    return any(not frame.user and frame.file.endswith("pipelining/schedules.py") for frame in stack)
