"""A rank raised an exception that no more exact rule explains, or ran out of memory."""

from distdebug.diagnose import branches, describe, rendezvous, waits
from distdebug.diagnose.errors import lost_peer
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording.events import Allocation, user_frames
from distdebug.text.words import columns, size, who

_MODEL_PARTS = {"parameter": "parameters", "gradient": "gradients", "optimizer": "optimizer state"}


@rule(
    "exception",
    "crash",
    Stage.EXCEPTION,
    "A rank raised. Shows the chain, your frames and the variables of the innermost one.",
    order=100,
)
def exception(failure: Failure) -> Explanation:
    error, variables = failure.error, ""
    if error.locals and (frame := describe.innermost(error.stack)):
        where = "" if frame.function == "<module>" else f" in {frame.function}"
        variables = f"Variables{where} on rank {failure.ranks[0]}:\n{columns(list(error.locals.items()))}"
    return failure.explain(f"{who(failure.ranks)} raised {describe.headline(error)}", variables, _hint(failure))


def _hint(failure: Failure) -> str:
    job, error, place = failure.job, failure.error, describe.place(failure.error.stack)
    everyone = len(failure.ranks) == len(job.recording.run.ranks)
    if error.type == "FileNotFoundError" and not everyone:
        return "if another rank writes this file, put a dist.barrier() between the write and the read."
    if error.type == "EOFError" and error.message == "EOF when reading a line":
        return "ranks have no keyboard, so input() gets nothing: pass the value as an argument."
    if "gloo" in error.message and "rank < size" in error.message:
        return rendezvous.RENUMBER
    if error.type == "NameError" and job.recording.run.cell:
        return "ranks do not share the notebook's variables or imports: define the name in a cell, or job.push() it."
    if everyone:
        return f"start at {place}; every rank that ran it failed there."
    if guard := branches.rank_guard(job.source, error.stack):
        return f"start at {place}. Whether a rank runs it depends on `{guard.code}` at {guard.place}."
    others = [rank for rank in job.ranks if rank.started and rank.number not in failure.ranks]
    if others and all(rank.stopped and not waits.stopped_in(rank) for rank in others):
        return f"start at {place}. The other ranks were ended, and might have failed there too."
    if all(rank.error and not lost_peer(rank.error) for rank in others):
        return f"start at {place}. The other ranks failed elsewhere."
    if branch := next((line for line, _ in branches.conditions(job.source, user_frames(error.stack)[-1:])), None):
        return f"start at {place}. Other ranks may not have run it: that depends on `{branch.code}` at {branch.place}."
    return f"compare the inputs of {place} on {who(failure.ranks)} with the other ranks'."


@rule("out-of-memory", "crash", Stage.EXCEPTION, "An allocation failed. Shows what held the memory.", order=60)
def out_of_memory(failure: Failure) -> Explanation | None:
    allocations = failure.error.allocations
    if allocations is None:
        return None
    match allocations:
        case [Allocation(kind="variable") as largest, *_] if largest.tensors > 1:
            hint = f"keep less in `{largest.name}`: store .item() or .detach().cpu(), not the tensors themselves."
        case [Allocation(kind="model"), *_] if failure.first.fsdp.units:
            hint = "shard the model over more ranks or in smaller units, or use a smaller dtype."
        case [Allocation(kind="model"), *_]:
            hint = "shard the model with FSDP, or use a smaller dtype."
        case _:
            hint = "use a smaller batch or activation checkpointing, and torch.no_grad() for evaluation."
    table = columns([[size(each.nbytes), _owner(each)] for each in allocations])
    summary = f"{who(failure.ranks)} ran out of memory{describe.at(failure.error.stack)}."
    return failure.explain(summary, table and f"What rank {failure.ranks[0]} held:\n{table}", hint)


def _owner(allocation: Allocation) -> str:
    many = f" ({allocation.tensors} tensors{', with their graphs' * allocation.graphs})" * (allocation.tensors > 1)
    return {
        "model": f"{_MODEL_PARTS.get(allocation.role, 'buffers and attributes')} of `{allocation.name}`",
        "variable": f"`{allocation.name}`{many}",
        "activations": "activations kept for backward, and the rest",
        "request": "asked for at once, and refused",
    }[allocation.kind]
