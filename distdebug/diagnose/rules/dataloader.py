"""A DataLoader's workers failed, or it gave the ranks different numbers of batches."""

import math
import re
from bisect import bisect_left
from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.divergence import Divergence, Side
from distdebug.diagnose.failure import Failure
from distdebug.diagnose.findings import Explanation
from distdebug.diagnose.registry import Stage, rule
from distdebug.diagnose.signals import SIGNALS
from distdebug.recording import events as ev
from distdebug.text.words import count, paragraphs, who

_UNPICKLABLE = {
    "lambda": (
        "It is a lambda, and pickle can send a function only by its name.",
        "replace it with a function defined at the top of a module, or a functools.partial of one.",
    ),
    "local": (
        "`{name}` is defined inside a function, where a worker cannot import it from.",
        "move its definition to the top level of a module.",
    ),
    "renamed": (
        "Pickle sends a class by its name, and `{name}` cannot be imported under that name.",
        "bind it to the name `{name}` in its module. For an Enum or namedtuple made by a call, give it the name of the "
        "variable that holds it (or pass `qualname=`).",
    ),
    "resource": (
        "It is a `{name}`, which cannot be copied to another process.",
        "create it in the worker, on first use in __getitem__, or leave it out in __getstate__.",
    ),
}


@rule(
    "unpicklable-dataset",
    "crash",
    Stage.EXCEPTION,
    "Spawned DataLoader workers cannot start. Gives the path to the object, such as `dataset.config.boundary`.",
)
def unpicklable_dataset(failure: Failure) -> Explanation | None:
    found = failure.error.unpicklable
    if found is None:
        return None
    why, hint = (text.format(name=found.name) for text in _UNPICKLABLE[found.kind])
    return failure.explain(
        f"{who(failure.ranks)} cannot start DataLoader workers, because `{found.path}` cannot be pickled.",
        f"Workers that are spawned, not forked, get the dataset by pickle. {why}",
        hint,
        traceback=describe.brief_exception(failure.error),
        causes=[found.defined_at] if found.defined_at and found.defined_at.user else [],
    )


@rule("worker-died", "crash", Stage.EXCEPTION, "A DataLoader worker exited or was killed.")
def worker_died(failure: Failure) -> Explanation | None:
    error = failure.error
    text = error.message + (error.cause.message if error.cause else "")
    if "DataLoader worker (pid" not in text:
        return None
    name = next((name for name, signal in SIGNALS.items() if f"killed by signal: {signal.text}" in text), None)
    code = re.search(r"with exit code (\d+)", text)
    how = f"died of {name}" if name else f"exited with code {code[1]}" if code else "ended without a word"
    return failure.explain(
        f"a DataLoader worker of {who(failure.ranks)} {how}{describe.at(ev.user_frames(error.worker_stack))}.",
        SIGNALS[name].meaning if name else "The worker's own output, if it left any, is in the rank's log.",
        SIGNALS[name].hint if name else "run once with num_workers=0, so that it happens in the rank itself.",
        traceback=_both_stacks(error, describe.headline(error).partition(". ")[0]),
    )


@rule("worker-exception", "crash", Stage.EXCEPTION, "A DataLoader worker raised. Shows the worker's own frames.")
def worker_exception(failure: Failure) -> Explanation | None:
    error = failure.error
    if "in DataLoader worker process" not in error.message:
        return None
    original = (re.findall(rf"^[\w.]*{re.escape(error.type)}\b.*", error.message, re.MULTILINE) or [error.type])[-1]
    return failure.explain(
        f"a DataLoader worker of {who(failure.ranks)} raised {original}",
        "",
        "run once with num_workers=0, to see the sample's index and variables where it fails.",
        traceback=_both_stacks(error, original),
    )


def _both_stacks(error: ev.Error, ending: str) -> str:
    worker = describe.traceback(error.worker_stack)
    asked = f"The rank had asked for a batch, or was using the one before:\n{describe.traceback(error.stack)}"
    return paragraphs(f"In the worker:\n{worker}\n  {ending}" if worker else f"  {ending}", asked)


@dataclass
class _Epoch:
    """One trip through a DataLoader."""

    start: float
    end: float = math.inf
    batches: int = 0

    @property
    def exhausted(self) -> bool:
        return self.end < math.inf


def _epochs(side: Side) -> dict[ev.Frame | None, list[_Epoch]]:
    """Return a side's epochs, by the line that asked for the batches."""
    by_name: dict[str, _Epoch] = {}
    by_line: dict[ev.Frame | None, list[_Epoch]] = {}
    for step in side.steps:
        if step.kind == "loader":
            by_name[step.name] = _Epoch(step.t)
            by_line.setdefault(describe.innermost(side.stack_of(step)), []).extend([by_name[step.name]] * step.times)
            by_name.pop("", None)  # epochs that were folded together only keep the places of the later ones
        elif step.kind == "batch" and step.name in by_name:
            by_name[step.name].batches += step.times
        elif step.kind == "exhausted" and step.name in by_name:
            by_name[step.name].end = step.t
    return by_line


@rule("uneven-batches", "desync", Stage.DIVERGENCE, "A DataLoader gave more batches on some ranks.", order=70)
def uneven_batches(divergence: Divergence) -> Explanation | None:
    for longer, shorter in divergence.pairs:
        theirs = _epochs(shorter)
        for loop, ours in _epochs(longer).items():
            for long, short in zip(ours, theirs.get(loop, []), strict=False):
                if short.exhausted and long.batches > short.batches and _matters(longer, shorter, long, short):
                    return _explain(divergence, longer, shorter, loop, long, short)
    return None


def _matters(longer: Side, shorter: Side, long: _Epoch, short: _Epoch) -> bool:
    """Uneven loaders are harmless when nothing is exchanged for each batch, as in most validation."""
    starts = [op.start for op in longer.first.run.ops]
    if bisect_left(starts, long.end) > bisect_left(starts, long.start):
        return True
    # The middle of a long run has no ops left, but a wrapper issues some for each batch that it trains on.
    if any(step.folded and step.wrapper and step.grad and long.start < step.t < long.end for step in longer.forwards):
        return True
    # The batches may have been collected into a list first.
    return 0 < longer.count("backward") - shorter.count("backward") <= long.batches - short.batches


def _explain(
    divergence: Divergence, longer: Side, shorter: Side, loop: ev.Frame | None, long: _Epoch, short: _Epoch
) -> Explanation:
    extra = long.batches - short.batches
    amount = f"{'one batch' if extra == 1 else count(extra, 'batch')} {'more' if divergence.odd is longer else 'fewer'}"
    why = (
        f"The DataLoader{f' at {loop.place}' if loop else ''} gave {count(long.batches, 'batch')}"
        f"{'' if long.exhausted else ' so far'} on {who(longer.ranks)}, "
        f"and ran out after {short.batches} on {who(shorter.ranks)}."
    )
    if 0 < longer.count("optimizer") < longer.count("backward") - 1:
        why += " Gradients are accumulated, so equal numbers of optimizer steps can hide unequal numbers of batches."
    # join() stands in only for DDP's own collectives.
    join = ", or wrap the loop in `with model.join():`" if longer.call.issuer is ev.Issuer.DDP else ""
    return divergence.explain(
        f"{who(divergence.odd.ranks)} ran {amount} than {who(divergence.rest.ranks)}.",
        why,
        f"give every rank the same number of batches, as a DistributedSampler does{join}.",
        [(longer.ranks + shorter.ranks, loop)] if loop else [],
    )
