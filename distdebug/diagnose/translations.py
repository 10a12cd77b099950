"""Torch's cryptic errors, in plain words."""

import re
from dataclasses import dataclass, field

from distdebug.diagnose import describe
from distdebug.diagnose.signals import SIGNALS
from distdebug.recording import events as ev
from distdebug.text.words import columns, listing, paragraphs, size, who


@dataclass(frozen=True)
class Translation:
    rule: str
    summary: str
    why: str
    hint: str
    traceback: str = ""
    """Shown in place of the exception's own text."""
    telling: list[ev.Frame] = field(default_factory=list)


def translate(error: ev.Error, ranks: list[int]) -> Translation | None:
    rules = (_unpicklable, _worker_killed, _worker_raised, _unused_parameters, _ready_twice, _out_of_memory)
    return next(filter(None, (rule(error, ranks) for rule in rules)), None)


def _brief(error: ev.Error) -> str:
    return f"{describe.traceback(error.stack)}\n  {describe.headline(error)}"


def _unused_parameters(error: ev.Error, ranks: list[int]) -> Translation | None:
    if "Expected to have finished reduction in the prior iteration" not in error.message:
        return None
    return Translation(
        "unused-parameters",
        f"on {who(ranks)}, {listing(error.parameters) or 'some parameters'} got no gradient in the step before.",
        "DDP reduces gradients only once every parameter has one, and notices at the next forward that it never did. "
        "A branch skipped them, or their output did not reach the loss.",
        "make the loss depend on them in every step, freeze them with requires_grad_(False) before wrapping, "
        "or pass find_unused_parameters=True to DDP.",
        _brief(error),
    )


def _ready_twice(error: ev.Error, ranks: list[int]) -> Translation | None:
    if "Expected to mark a variable ready only once" not in error.message:
        return None
    return Translation(
        "ready-twice",
        f"on {who(ranks)}, {listing(error.parameters) or 'a parameter'} got a gradient twice in one DDP step.",
        "That happens when reentrant checkpointing runs a layer more than once, when a parameter is also used "
        "outside the DDP model's forward, or when one forward is followed by two backwards.",
        "checkpoint with use_reentrant=False, move the other use into forward, or pass static_graph=True to DDP.",
        _brief(error),
    )


def _out_of_memory(error: ev.Error, ranks: list[int]) -> Translation | None:
    if error.holders is None:
        return None
    largest = next(iter(error.holders), "")
    if largest.startswith("`") and "tensors" in largest:
        hint = (
            f"keep less in {largest.partition(' ')[0]}: store .item() or .detach().cpu(), not the tensors themselves."
        )
    elif " of `" in largest:
        hint = "shard the model with FSDP, or use a smaller dtype."
    else:
        hint = "use a smaller batch or activation checkpointing, and torch.no_grad() for evaluation."
    rows = [[size(nbytes), holder] for holder, nbytes in error.holders.items()]
    why = f"What rank {ranks[0]} held:\n{columns(rows)}" if rows else ""
    return Translation("out-of-memory", f"{who(ranks)} ran out of memory{describe.at(error.stack)}.", why, hint)


def _unpicklable(error: ev.Error, ranks: list[int]) -> Translation | None:
    found = error.unpicklable
    if found is None:
        return None
    why, hint = {
        "lambda": (
            "It is a lambda, and pickle can send a function only by its name.",
            "replace it with a function defined at the top of a module, or a functools.partial of one.",
        ),
        "local": (
            f"`{found.name}` is defined inside a function, where a worker cannot import it from.",
            "move its definition to the top level of a module.",
        ),
        "renamed": (
            f"Pickle sends a class by its name, and `{found.name}` cannot be imported under that name.",
            f"bind it to the name `{found.name}` in its module. For an Enum or namedtuple made by a call, give it "
            "the name of the variable that holds it (or pass `qualname=`).",
        ),
        "resource": (
            f"It is a `{found.name}`, which cannot be copied to another process.",
            "create it in the worker, on first use in __getitem__, or leave it out in __getstate__.",
        ),
    }[found.kind]
    return Translation(
        "unpicklable-dataset",
        f"{who(ranks)} cannot start DataLoader workers, because `{found.path}` cannot be pickled.",
        f"Workers that are spawned, not forked, get the dataset by pickle. {why}",
        hint,
        _brief(error),
        [found.defined_at] if found.defined_at and found.defined_at.user else [],
    )


def _both_stacks(error: ev.Error, ending: str) -> str:
    worker = describe.traceback(error.worker_stack)
    asked = f"The rank had asked for a batch, or was using the one before:\n{describe.traceback(error.stack)}"
    return paragraphs(f"In the worker:\n{worker}\n  {ending}" if worker else f"  {ending}", asked)


def _worker_raised(error: ev.Error, ranks: list[int]) -> Translation | None:
    if "in DataLoader worker process" not in error.message:
        return None
    original = re.findall(rf"^[\w.]*{re.escape(error.type)}\b.*", error.message, re.MULTILINE) or [error.type]
    return Translation(
        "worker-exception",
        f"a DataLoader worker of {who(ranks)} raised {original[-1]}",
        "",
        "run once with num_workers=0, to see the sample's index and variables where it fails.",
        _both_stacks(error, original[-1]),
    )


def _worker_killed(error: ev.Error, ranks: list[int]) -> Translation | None:
    text = error.message + (error.cause.message if error.cause else "")
    if "DataLoader worker (pid" not in text:
        return None
    said = re.search(r"killed by signal: ([\w ]+)", text)
    name = next((name for name, signal in SIGNALS.items() if said and said[1].startswith(signal.text)), None)
    code = re.search(r"with exit code (\d+)", text)
    how = f"died of {name}" if name else f"exited with code {code[1]}" if code else "ended without a word"
    signal = SIGNALS.get(name or "")
    return Translation(
        "worker-died",
        f"a DataLoader worker of {who(ranks)} {how}{describe.at(ev.user_frames(error.worker_stack))}.",
        signal.meaning if signal else "The worker's own output, if it left any, is in the rank's log.",
        signal.hint if signal else "run once with num_workers=0, so that it happens in the rank itself.",
        _both_stacks(error, describe.headline(error).partition(". ")[0]),
    )
