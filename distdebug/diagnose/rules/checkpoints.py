"""A save or load of torch.distributed.checkpoint failed, or wrote a checkpoint that cannot be loaded."""

import re
from collections.abc import Iterator

from distdebug.diagnose import describe
from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation, locate, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.recording.ranks import Rank
from distdebug.text.words import capital, columns, group_ranks, paragraphs, who

Paths = dict[int, ev.Checkpointing]
"""One save or load, by rank."""

_ONE_PATH = (
    "give every rank the same `checkpoint_id`. If it holds a time or a random name, make it on rank 0 and share it "
    "with dist.broadcast_object_list."
)
_ONE_FOLDER = (
    "The ranks write one checkpoint together: each adds its own shards to the folder, and one adds the .metadata that "
    "lists them all."
)
_HINTS = {
    r"Size mismatch": "build the model with the sizes that it was saved with. dcp.load can shard a tensor anew, but "
    "cannot change its full shape.",
    r"Missing key": "load into a state dict with the keys that were saved: get_state_dict gives the same keys however "
    "the model is wrapped. To leave new keys as they are, pass planner=DefaultLoadPlanner(allow_partial_load=True).",
    r"No such file|metadata is None": "check that the save had finished (after async_save, wait for its result()), and "
    "that this is its folder, on storage that every node can read.",
    r"No space left|Disk quota": "free some space there, or keep fewer checkpoints.",
    r"Permission denied|Read-only|Not a directory|File exists": "use a folder that every rank can read and write.",
    r"[Pp]ickle": "leave that object out of the state dict, or give it state_dict() and load_state_dict() methods.",
}


@rule(
    "checkpoint-error",
    "crash",
    Stage.EXCEPTION,
    "A distributed checkpoint could not be saved or loaded. Shows the error inside the CheckpointException, and blames "
    "the ranks that had it.",
    order=20,
)
def checkpoint_error(failure: Failure) -> Explanation | None:
    failed = failure.first.run.last(ev.CheckpointFailed)
    if failed is None or not _is_checkpoint_error(failure.error):
        return None
    found = _explain(failure.job, failure.first, failed)
    others = sorted(set(failure.ranks) - set(found.ranks))
    echo = f"{capital(who(others))} raised CheckpointException only because PyTorch passes the error to every rank."
    evidence = paragraphs(found.evidence, echo * bool(others), failure.victims)
    where = list(
        {(at.file, at.line): at for at in (*found.locations, *locate([(found.ranks, failure.error.stack)]))}.values()
    )
    return Explanation(found.ranks, found.summary, evidence, found.hint, where)


@rule(
    "checkpoint-error",
    "silent",
    Stage.FINISHED,
    "An `async_save` failed in its thread, and the job finished all the same.",
)
def lost_checkpoint(job: Analysis) -> Explanation | None:
    for rank in job.ranks:
        for failed in (each for each in rank.run.events(ev.CheckpointFailed) if each.began.thread):
            found = _explain(job, rank, failed)
            unseen = "That checkpoint was not written. async_save raises only from the result() of what it returns."
            return Explanation(
                found.ranks, found.summary, paragraphs(found.evidence, unseen), found.hint, found.locations
            )
    return None


@rule("checkpoint-paths", "silent", Stage.DATA, "The ranks saved one distributed checkpoint to different folders.")
def checkpoint_paths(job: Analysis) -> Explanation | None:
    paths = next(_scattered_saves(job), None)
    if paths is None:
        return None
    rank, save = min(paths.items())
    return quoting(
        sorted(paths),
        f"{who(paths)} saved one checkpoint to different paths, so it cannot be loaded.",
        paragraphs(_table(paths), _ONE_FOLDER),
        _ONE_PATH,
        _path_lines(job, job.ranks[rank], save),
    )


def _is_checkpoint_error(error: ev.Error | None) -> bool:
    return error is not None and (error.type == "CheckpointException" or _is_checkpoint_error(error.cause))


def _explain(job: Analysis, rank: Rank, failed: ev.CheckpointFailed) -> Explanation:
    began, (had_it, error) = failed.began, failed.errors[0]
    ranks = sorted(number for some, _ in failed.errors for number in some)
    paths = _by_rank(job).get(_key(began), {})
    own = paths.get(had_it[0], began)
    errors = [
        f"On rank {first}{f', and likewise on {who(rest)}' * bool(rest)}:\n{describe.exception(each)}"
        for (first, *rest), each in failed.errors
    ]
    hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, error.message)), "")
    why, lines = "", [describe.innermost(_stack(rank, began))]
    scattered = next((it for it in _scattered_saves(job) if own.resolved in {s.resolved for s in it.values()}), None)
    if began.action == "load" and scattered:
        why, hint = (
            f"The paths differ between the ranks that saved it:\n{_table(scattered)}\n\n{_ONE_FOLDER}",
            _ONE_PATH,
        )
        lines += _path_lines(job, job.ranks[min(scattered)], scattered[min(scattered)])
    elif began.coordinated and _differ(job, paths):
        why, hint = f"The paths differ between the ranks:\n{_table(paths)}", _ONE_PATH
        lines += _path_lines(job, rank, began)
    return quoting(
        ranks,
        f"{who(had_it)} could not {began.action} the checkpoint{own.path and f' `{own.path}`'}: "
        f"{describe.headline(error)}",
        paragraphs(*errors, why),
        hint or f"start from the error on {who(had_it)}.",
        [*lines, *ev.user_frames(error.stack)[-1:]],
    )


def _stack(rank: Rank, event: ev.Checkpointing) -> ev.Stack:
    return (rank.sites[event.thread.site] if event.thread else ()) + rank.sites[event.site]


def _path_lines(job: Analysis, rank: Rank, event: ev.Checkpointing) -> list[ev.Frame]:
    """Return the line of a save or load, and the line that made its path if a variable holds that."""
    frame = describe.innermost(_stack(rank, event))
    if frame is None:
        return []
    variable = getattr(job.source.statement(frame).passes("checkpoint_id"), "id", None)
    return [frame, *(job.source.last_assignment(frame, variable) if variable else ())]


def _key(event: ev.Checkpointing) -> tuple[str, tuple[int, ...], int]:
    return event.action, event.group, event.nth


def _by_rank(job: Analysis) -> dict[tuple[str, tuple[int, ...], int], Paths]:
    found: dict[tuple[str, tuple[int, ...], int], Paths] = {}
    for rank in job.ranks:
        for event in rank.run.events(ev.Checkpointing):
            found.setdefault(_key(event), {})[rank.number] = event
    return found


def _differ(job: Analysis, paths: Paths) -> bool:
    """Two nodes may mount one folder in different places, so only the ranks of one node are compared."""
    nodes = {(job.topology.node(rank), event.resolved) for rank, event in paths.items()}
    return len(nodes) > len({node for node, _ in nodes})


def _scattered_saves(job: Analysis) -> Iterator[Paths]:
    for (action, _, _), paths in _by_rank(job).items():
        if action == "save" and all(event.coordinated for event in paths.values()) and _differ(job, paths):
            yield paths


def _table(paths: Paths) -> str:
    groups = group_ranks(paths, lambda event: event.resolved)
    relative = " (from its own working directory)" * (len({event.path for event in paths.values()}) == 1)
    rows = [[who(ranks), event.path + relative] for ranks, event in groups[:4]]
    return columns(rows + [["…", f"and {len(groups) - 4} more"]] * (len(groups) > 4))
