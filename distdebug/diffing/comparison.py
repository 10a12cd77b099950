"""Goes through the aligned steps until the runs part, and says what was compared."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from distdebug.diagnose.findings import Finding
from distdebug.diffing import causes
from distdebug.diffing.alignment import Alignment
from distdebug.diffing.causes.forwards import batches_differ
from distdebug.diffing.causes.weights import state_differs
from distdebug.diffing.pairs import Pair, Tensors
from distdebug.diffing.parting import Parting
from distdebug.text.words import capital, count, listing, spans, who

_MOST_SPANS = 6


@dataclass
class Comparison:
    alignment: Alignment
    findings: list[Finding] = field(default_factory=list)
    parted: int | None = None
    """The update that the findings are about."""
    rounded: int | None = None
    """The update from which on the runs differ by rounding."""
    agreed: list[int] = field(default_factory=list)
    idle: dict[str, Parting] = field(default_factory=dict)
    """The buffers and copies that differ with no effect on training, each with the step in which it first did."""


def compare(alignment: Alignment) -> Comparison:
    result = Comparison(alignment)
    for update, pairs in alignment.steps.items():
        parting = Parting(alignment, update, next(reversed(result.agreed), None), is_exact=result.rounded is None)
        if any(pair.matters for pair in pairs.values()):
            if findings := causes.explain(parting):
                result.findings, result.parted = findings, update
                break
            result.rounded = result.rounded or update
        if lost := _lost(result, pairs):
            since, found = lost
            what = "tensors that follow the training, as an EMA or running statistics do, differ"
            result.findings, result.parted = [state_differs(since, found, what)], since.update
            result.agreed = [each for each in result.agreed if each < since.update]
            result.rounded = result.rounded if result.rounded in result.agreed else None
            break
        for a, _ in (each for pair in pairs.values() for each in pair.others) if parting.is_exact else ():
            result.idle.setdefault(a.about.name, parting)
        result.agreed.append(update)
    return result


def _lost(result: Comparison, pairs: dict[int, Pair]) -> tuple[Parting, dict[int, list[Tensors]]] | None:
    """Find tensors that differed, have since changed in both runs, and still differ, so that they never catch up."""
    now = {rank: {a.about.name: (a, b) for a, b in pair.others} for rank, pair in pairs.items()}
    for since in {each.update: each for each in result.idle.values()}.values():
        found: dict[int, list[Tensors]] = {}
        for rank, pair in since.pairs.items():
            for a, b in pair.others:
                later = now.get(rank, {}).get(a.about.name)
                has_moved = later and later[0].weight != a.weight and later[1].weight != b.weight
                if has_moved and a.about.role != "transient" and not _is_one_ranks(since, (a, b)):
                    found.setdefault(rank, []).append((a, b))
        if found:
            return since, found
    return None


def _is_one_ranks(parting: Parting, tensors: Tensors) -> bool:
    """Whether each rank has a buffer of its own, of which one rank's was saved. That is usual for BatchNorm."""
    name = tensors[0].about.name
    values = [(a.weight, b.weight) for it in parting.pairs.values() for a, b in it.tensors if a.about.name == name]
    return tensors[0].about.role == "buffer" and len(dict(values)) > 1 and any(a == b for a, b in values)


def notes(result: Comparison) -> Iterator[str]:
    alignment = result.alignment
    first, second = alignment.first, alignment.second
    if alignment.offset:
        save = alignment.save
        saved = f", which saved at {save.line.place}" if save and save.line else ""
        yield f"{capital(second.name)} goes on after step {first.number(alignment.offset)} of {first.name}{saved}."
    elif first.saves and not second.restores:
        yield f"{capital(second.name)} loads no checkpoint, so both are compared from their first step."
    exact = [each for each in result.agreed if result.rounded is None or each < result.rounded]
    if exact:
        pairs = alignment.steps[exact[0]]
        parameters = max(sum(a.about.role == "parameter" for a, _ in pair.tensors) for pair in pairs.values())
        yield (
            f"The runs agree in {_steps(result, exact)}: the checksums of {count(parameters, 'parameter')}, their "
            f"gradients and their updates are equal on {who(pairs)}, and so are the learning rates."
        )
    if result.rounded is not None:
        yield _rounding(result, result.rounded)
    if result.findings:
        return
    compared = {rank for update in list(alignment.steps)[:2] for rank in alignment.steps[update]}
    if absent := set(range(len(first.recording.ranks))) - compared:
        yield f"{capital(who(absent, 'has', 'have'))} no fingerprint of the first of these steps in one of the runs."
    yield from _harmless(result)


def _rounding(result: Comparison, update: int) -> str:
    steps, later = result.alignment.steps, [each for each in result.agreed if each >= update]
    error = max(each for pair in steps[update].values() for each in (pair.loss_error, *pair.errors.values()))
    size = f"no norm by more than {error:.0e} of itself" if error else "their norms are equal"
    text = (
        f"In step {result.alignment.first.number(update)} the runs start alike, and their gradients differ only by "
        f"rounding: {size}. Sums in another order do that, as in DDP's first step on three ranks or more, and in some "
        "GPU kernels."
    )
    if not later[1:]:
        return text
    gap = max(pair.loss_error for each in later for pair in steps[each].values())
    losses = f"within {gap:.0e} of each other" if gap else "equal"
    return (
        f"{text} So in {_steps(result, later[1:])} only the data, the random numbers, the learning rates and the "
        f"optimizer's step count were compared. They agree, and the losses are {losses}."
    )


def _harmless(result: Comparison) -> Iterator[str]:
    pairs = [pair for update in result.agreed for pair in result.alignment.steps[update].values()]
    if result.idle:
        names = listing([f"`{name}`" for name in result.idle], 3)
        yield f"These tensors differ, with no effect on the steps that were compared: {names}."
    if any(batches_differ(forwards) for pair in pairs for forwards in pair.seen.forwards):
        yield "The runs load different batches, with no effect on the steps that were compared. Check the loss."
    if any(pair.scales_differ for pair in pairs):
        yield "The GradScaler's scale differs, with no effect so far. Restore its state to keep it so."
    for name, (a, b) in pairs[0].schedulers.items() if pairs else ():
        yield f"The last_epoch of `{name}` is {b} against {a}, with no effect so far. Later rates may differ."
    if any(a.about.name != b.about.name for pair in pairs[:1] for a, b in pair.tensors):
        yield "Parameters that have other names in the two runs were paired by their shapes and values."


def _steps(result: Comparison, updates: list[int]) -> str:
    numbers = set(map(result.alignment.first.number, updates))
    pieces = spans(numbers).split(", ")
    if len(pieces) > _MOST_SPANS:
        return f"{len(numbers)} steps from {min(numbers)} to {max(numbers)}"
    return f"step{'s' * (len(numbers) > 1)} {', '.join(pieces)}"
