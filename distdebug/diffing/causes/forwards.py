"""Why the forwards and backwards differ: their data, their random numbers, the mode or the loss scale."""

from distdebug.diagnose.findings import Finding
from distdebug.diffing.causes import generators
from distdebug.diffing.pairs import Forwards, Pair
from distdebug.diffing.parting import Parting
from distdebug.diffing.runs import Step
from distdebug.recording import events as ev
from distdebug.text.words import capital, count, ordinal, who


def explain(parting: Parting) -> Finding | None:
    return _data(parting) or _scale(parting) or _accumulation(parting) or _mode(parting) or generators.explain(parting)


def _given(pair: Pair, is_exact: bool) -> Forwards | None:
    """Return the first forward whose inputs differ, or else whose batch does, if that changes the result."""
    if not (pair.computes_differently and (is_exact or pair.loss_error > pair.tolerance)):
        return None
    if pair.parting:
        return (
            pair.parting if pair.parting[0].inputs != pair.parting[1].inputs and (is_exact or _is_new(pair)) else None
        )
    return next((each for each in pair.forwards if batches_differ(each)), None)  # only the targets


def _is_new(pair: Pair) -> bool:
    """Whether different inputs cannot have been computed from weights that differ by rounding."""
    a, b = pair.forwards[0]
    return a.batch is None or b.batch is None or batches_differ((a, b))


def batches_differ(forwards: Forwards) -> bool:
    a, b = forwards[0].batch, forwards[1].batch
    return a is not None and b is not None and a.checksum != b.checksum


def _is_loaded(pair: Pair, forwards: Forwards) -> bool:
    """Whether inputs differ because the data does, and not because of what was done to it after it was loaded."""
    if batches_differ(forwards):
        return True
    is_same_batch = forwards[0].batch is not None and forwards[1].batch is not None
    is_derived = generators.drawn(pair, forwards, before=True) or any(b.about.role == "frozen" for _, b in pair.others)
    return not (is_derived or (is_same_batch and (pair.weights or pair.others)))


def _data(parting: Parting) -> Finding | None:
    def look(pair: Pair) -> Forwards | None:
        forwards = _given(pair.seen, parting.is_exact)
        return forwards if forwards and _is_loaded(pair.seen, forwards) else None

    if not (found := parting.where(look)):
        return None
    rank, (a, b) = min(found.items(), key=lambda each: parting.pairs[each[0]].seen is not parting.pairs[each[0]])
    pair = parting.pairs[rank].seen
    place = "the epoch, for sampler.set_epoch, and the batches already used" if b.batch else "each rank's place in it"
    why, hint = [], f"restore where the data stood: {place}."
    if not parting.is_resume:
        hint = "seed whatever orders or transforms the data, and give it one order: sort listings and sets."
    ahead = b.batch.nth - a.batch.nth if a.batch and b.batch and a.batch.epoch == b.batch.epoch else 0
    if number := parting.step_with(rank, lambda step: _has_data(step, b)):
        why.append(f"On rank {rank}, {parting.second} trains on the batch that {parting.first} had in step {number}.")
        ahead = number - pair.first.event.step
    elif others := [n for n, it in parting.pairs.items() if n != rank and _has_data(it.seen.first, b)]:
        why.append(f"Rank {rank} gets the batch that {who(others)} had in {parting.first}.")
        hint = "save the position of each rank's data, and restore each rank's own."
    if a.batch and b.batch and a.batch.epoch != b.batch.epoch and None not in (a.batch.epoch, b.batch.epoch):
        why.append(f"The sampler's epoch is {b.batch.epoch} in {parting.second}, and {a.batch.epoch} in the other.")
        hint = "save the epoch, go on from it, and call sampler.set_epoch(epoch) before each pass."
    elif a.batch and b.batch and a.batch.nth != b.batch.nth:
        # Not the batch's own number: accelerate, for one, fetches a batch ahead.
        why.append(f"The loader is at the {ordinal(b.batch.nth)} batch of its pass, not the {ordinal(a.batch.nth)}.")
    elif names := generators.drawn(pair, (a, b), before=True):
        why.append(f"The state of {generators.named(names)} differs too, and is drawn from as the data is loaded.")
        hint = f"if that shuffles or augments the data, {generators.advice(parting, names)} Otherwise, {hint}"
    elif not b.batch and (names := generators.drawn(pair, (a, b), before=False)):
        why.append(f"The state of {generators.named(names)} differs too, and the step draws from it.")
        early = " Save a batch that is fetched ahead too." * parting.is_resume
        hint = f"if that picks the batches, {generators.advice(parting, names)}{early} Otherwise, {hint}"
    if parting.is_resume and abs(ahead) == 1:
        why.append(f"So one batch is {'skipped' if ahead > 0 else 'repeated'}.")
        hint = "check for an off-by-one: the saved count has to be the number of batches that have been trained on."
    if not why:
        why.append(
            "The inputs agree, but the targets do not." if a.inputs == b.inputs != 0 else "The model's inputs differ."
        )
    lines = (pair.second.line(b.batch.site) if b.batch else None, pair.second.line(b.site))
    # A rank that also evaluates draws before this forward, so by itself it would seem to differ only in its noise.
    ranks = found if b.batch else parting.where(lambda it: _given(it.seen, parting.is_exact))
    return parting.finding("data", ranks, "the runs train on different batches", why, hint, *lines)


def _has_data(step: Step, forward: ev.ForwardFingerprint) -> bool:
    """Whether a step had a forward's batch. Without a DataLoader, only the model's inputs are known."""
    if forward.batch and forward.batch.checksum:
        return any(each.batch and each.batch.checksum == forward.batch.checksum for each in step.event.forwards)
    return bool(forward.inputs) and any(each.inputs == forward.inputs for each in step.event.forwards)


def _scale(parting: Parting) -> Finding | None:
    if not parting.is_exact or not (found := parting.where(lambda pair: pair.scales_differ and pair)):
        return None
    pair = parting.pairs[min(found)]
    if not any(each.gradients or each.results for each in parting.pairs.values()):
        return None
    if any(each.parting for each in parting.pairs.values()) and not parting.is_late:
        return None
    a, b = pair.first, pair.second
    why = [
        f"The GradScaler's scale is {b.scale or 0:g} in {parting.second}, and {a.scale or 0:g} in the other.",
        "Gradients then overflow or underflow differently, and a step with an overflow is skipped.",
    ]
    hint = "save scaler.state_dict() in the checkpoint, and pass it to scaler.load_state_dict."
    what = "the gradients differ, because the loss scale does"
    return parting.finding("gradients", found, what, why, hint, b.line(b.event.backward))


def _accumulation(parting: Parting) -> Finding | None:
    def look(pair: Pair) -> tuple[int, int] | None:
        a, b = pair.first.backwards, pair.second.backwards
        is_resplit = any(ours.inputs != theirs.inputs for ours, theirs in pair.forwards)
        return (a, b) if a != b and not (pair.is_close or pair.scales_differ or is_resplit) else None

    if not (found := parting.where(look)):
        return None
    rank, (a, b) = next(iter(found.items()))
    step = parting.pairs[rank].second
    why = [f"The update follows {count(b, 'backward')} in {parting.second}, and {a} in the other."]
    hint = "save right after an optimizer step, and restore the counter that decides when to step."
    if parting.pairs[rank].begins_midway:
        why.append("The checkpoint was saved between two backwards of one update, and no state dict holds gradients.")
        what = "the gradients that were accumulated before the save are lost"
        save = parting.alignment.save
        lines = [save.line if save else None, step.line(step.event.backward)]
        return parting.finding("gradients", found, what, why, "save only right after an optimizer step.", *lines)
    what = "the runs accumulate the gradients of different numbers of batches"
    loads = [step.line(it.batch.site) for it in step.event.forwards[:1] if it.batch]
    return parting.finding("data", found, what, why, hint, *loads, step.line(step.event.backward))


def _mode(parting: Parting) -> Finding | None:
    def look(pair: Pair) -> Forwards | None:
        forwards = pair.seen.parting
        if forwards is None or len(pair.first.tensors) != len(pair.tensors):
            return None
        # A refactor changes how many modules there are, so only all against nothing counts in a run that is no resume.
        a, b = (each.training for each in forwards)
        return forwards if (a != b if parting.is_resume else bool(a) != bool(b)) else None

    if not (found := parting.where(look)):
        return None
    rank, (a, b) = next(iter(found.items()))
    why = [
        f"{capital(parting.second)} has {count(b.training, 'module')} in training mode, and the other {a.training}.",
        "Dropout and BatchNorm depend on that, and no checkpoint holds it.",
    ]
    hint = "call model.train() after each evaluation, and before the first step."
    what = "the gradients differ, because one run trains in eval mode"
    return parting.finding("gradients", found, what, why, hint, parting.pairs[rank].seen.second.line(b.site))
