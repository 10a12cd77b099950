"""The ranks' DataLoaders gave them different numbers of batches."""

from bisect import bisect_left
from dataclasses import dataclass

from distdebug.diagnose import describe
from distdebug.diagnose.split import Reason, Side, Split
from distdebug.recording import events as ev
from distdebug.text.words import count, who


@dataclass
class Pass:
    """One trip through a DataLoader."""

    frame: ev.Frame | None
    start: float
    end: float = float("inf")
    batches: int = 0

    @property
    def exhausted(self) -> bool:
        return self.end != float("inf")


def passes(side: Side) -> dict[ev.Frame | None, list[Pass]]:
    """By the line that asked for the batches."""
    by_name: dict[str, Pass] = {}
    for step in side.steps:
        if step.kind == "loader":
            by_name[step.name] = Pass(describe.innermost(side.stack_of(step)), step.t)
        elif step.kind == "batch" and step.name in by_name:
            by_name[step.name].batches += 1
        elif step.kind == "exhausted" and step.name in by_name:
            by_name[step.name].end = step.t
    by_line: dict[ev.Frame | None, list[Pass]] = {}
    for each in by_name.values():
        by_line.setdefault(each.frame, []).append(each)
    return by_line


def uneven(split: Split) -> Reason | None:
    for longer, shorter in split.pairs:
        theirs = passes(shorter)
        for frame, ours in passes(longer).items():
            for long, short in zip(ours, theirs.get(frame, []), strict=False):
                if short.exhausted and long.batches > short.batches and _matters(longer, shorter, long, short):
                    return _reason(split, longer, shorter, long, short)
    return None


def _matters(longer: Side, shorter: Side, long: Pass, short: Pass) -> bool:
    """Uneven loaders are harmless when nothing is exchanged for each batch, as in most validation."""
    starts = [op.start for op in longer.first.run.ops]
    if bisect_left(starts, long.end) > bisect_left(starts, long.start):
        return True
    # The batches may have been collected into a list first.
    return 0 < longer.count("backward") - shorter.count("backward") <= long.batches - short.batches


def _reason(split: Split, longer: Side, shorter: Side, long: Pass, short: Pass) -> Reason:
    extra = long.batches - short.batches
    amount = "one batch" if extra == 1 else count(extra, "batch")
    comparison = "more" if split.odd is longer else "fewer"
    where = f" at {long.frame.place}" if long.frame else ""
    so_far = "" if long.exhausted else " so far"
    why = (
        f"The DataLoader{where} gave {count(long.batches, 'batch')}{so_far} on {who(longer.ranks)}, "
        f"and ran out after {short.batches} on {who(shorter.ranks)}."
    )
    if 0 < longer.count("optimizer") < longer.count("backward") - 1:
        why += " Gradients are accumulated, so equal numbers of optimizer steps can hide unequal numbers of batches."
    hint = "give every rank the same number of batches, as a DistributedSampler does"
    if longer.purpose.startswith("DDP"):  # join() stands in only for DDP's own collectives
        hint += ", or wrap the loop in `with model.join():`"
    return Reason(
        "uneven-batches",
        f"{who(split.odd.ranks)} ran {amount} {comparison} than {who(split.rest.ranks)}.",
        why,
        hint + ".",
        [(longer.ranks + shorter.ranks, long.frame)] if long.frame else [],
    )
