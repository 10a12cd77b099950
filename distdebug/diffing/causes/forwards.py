"""Why the forwards and backwards differ: their data, their random numbers, the mode or the loss scale."""

from distdebug.diagnose.findings import Finding
from distdebug.diffing.pairs import Forwards, Pair
from distdebug.diffing.parting import Parting
from distdebug.diffing.runs import Step
from distdebug.recording import events as ev
from distdebug.text.words import capital, count, ordinal, who

_GENERATORS = {
    "torch": ("torch's generator", "torch.get_rng_state()", "torch.set_rng_state()"),
    "CUDA": ("the GPU's generator", "torch.cuda.get_rng_state()", "torch.cuda.set_rng_state()"),
    "numpy": ("numpy's generator", "np.random.get_state()", "np.random.set_state()"),
    "random": ("Python's `random`", "random.getstate()", "random.setstate()"),
}


def explain(parting: Parting) -> Finding | None:
    return _data(parting) or _scale(parting) or _accumulation(parting) or _mode(parting) or _random(parting)


def _drawn(pair: Pair, forwards: Forwards, *, before: bool) -> list[str]:
    """Name the generators whose states differ at a forward, and that were drawn from `before` it, or else after."""

    def drawn_in(each: Pair) -> set[str]:
        names = set()
        for event in (each.first.event, each.second.event):
            other = event.generators_before if before else event.generators
            start = event.forwards[0].generators if event.forwards else {}
            names |= {name for name in start if other.get(name, start[name]) != start[name]}
        return names

    a, b = forwards
    differing = [name for name in a.generators if b.generators.get(name, a.generators[name]) != a.generators[name]]
    now, then = drawn_in(pair), drawn_in(pair.following) if pair.following else set()
    # A DataLoader draws a seed as each pass begins, so those that are drawn from in every step come first.
    return [it for it in differing if it in now & then] or [it for it in differing if it in now | then]


def _given(pair: Pair, is_exact: bool) -> Forwards | None:
    """Return the first forward whose inputs differ, or else whose batch does, if that changes the result."""
    if not (pair.computes_differently and (is_exact or pair.loss_error > pair.tolerance)):
        return None
    if pair.parting:
        return (
            pair.parting if pair.parting[0].inputs != pair.parting[1].inputs and (is_exact or _is_new(pair)) else None
        )
    return next((each for each in pair.forwards if _batches_differ(each)), None)  # only the targets


def _is_new(pair: Pair) -> bool:
    """Whether different inputs cannot have been computed from weights that differ by rounding."""
    a, b = pair.forwards[0]
    return a.batch is None or b.batch is None or _batches_differ((a, b))


def _batches_differ(forwards: Forwards) -> bool:
    a, b = forwards[0].batch, forwards[1].batch
    return a is not None and b is not None and a.checksum != b.checksum


def _is_loaded(pair: Pair, forwards: Forwards) -> bool:
    """Whether inputs differ because the data does, and not because of what was done to it after it was loaded."""
    if _batches_differ(forwards):
        return True
    is_same_batch = forwards[0].batch is not None and forwards[1].batch is not None
    is_derived = _drawn(pair, forwards, before=True) or any(b.about.role == "frozen" for _, b in pair.others)
    return not (is_derived or (is_same_batch and (pair.weights or pair.others)))


def _data(parting: Parting) -> Finding | None:
    def look(pair: Pair) -> Forwards | None:
        forwards = _given(pair.seen, parting.is_exact)
        return forwards if forwards and _is_loaded(pair.seen, forwards) else None

    if not (found := parting.where(look)):
        return None
    rank, (a, b) = min(found.items(), key=lambda each: parting.pairs[each[0]].seen is not parting.pairs[each[0]])
    pair = parting.pairs[rank].seen
    why, hint = [], "restore where the data stood: the epoch, for sampler.set_epoch, and the batches already used."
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
        why.append(
            f"It is the {ordinal(b.batch.nth)} batch of its pass over the loader, not the {ordinal(a.batch.nth)}."
        )
    elif names := _drawn(pair, (a, b), before=True):
        why.append(f"The state of {_generators(names)} differs too, and is drawn from as the data is loaded.")
        hint = f"if that shuffles or augments the data, {_restore(parting, names)} Otherwise, {hint}"
    if parting.is_resume and abs(ahead) == 1:
        why.append(f"So one batch is {'skipped' if ahead > 0 else 'repeated'}.")
        hint = "check for an off-by-one: the saved count has to be the number of batches that have been trained on."
    if not why:
        why.append(
            "The inputs agree, but the targets do not." if a.inputs == b.inputs != 0 else "The model's inputs differ."
        )
    lines = (pair.second.line(b.batch.site) if b.batch else None, pair.second.line(b.site))
    return parting.finding("data", found, "the runs train on different batches", why, hint, *lines)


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
    a, b = pair.first.event, pair.second.event
    why = [
        f"The GradScaler's scale is {b.scale or 0:g} in {parting.second}, and {a.scale or 0:g} in the other.",
        "Gradients then overflow or underflow differently, and a step with an overflow is skipped.",
    ]
    hint = "save scaler.state_dict() in the checkpoint, and pass it to scaler.load_state_dict."
    what = "the gradients differ, because the loss scale does"
    return parting.finding("gradients", found, what, why, hint, pair.second.line(b.backward))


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


def _random(parting: Parting) -> Finding | None:
    def look(own: Pair) -> list[str]:
        pair = own.seen
        if not pair.forwards or (not parting.is_exact and pair.loss_error <= pair.tolerance):
            return []
        a, b = forwards = pair.parting or pair.forwards[0]
        if a.inputs != b.inputs and (names := _drawn(pair, forwards, before=True)):
            return names
        if pair.computes_differently:  # the targets may be noise too
            return _drawn(pair, forwards, before=False) or ([] if pair.parting else _drawn(pair, forwards, before=True))
        is_local = any(each.seen.computes_differently for each in parting.pairs.values())
        return [] if is_local or pair.is_close else _drawn(pair, forwards, before=False)

    if not (found := parting.where(look)):
        return None
    rank, names = min(found.items(), key=lambda each: parting.pairs[each[0]].seen is not parting.pairs[each[0]])
    pair, name = parting.pairs[rank].seen, names[0]
    a, b = pair.parting or pair.forwards[0]

    def began_alike(step: Step) -> bool:
        return any(each.generators.get(name) == b.generators[name] for each in step.event.forwards[:1])

    why = [f"The state differs for {_generators(names)}, from which this step draws, as dropout or noise does."]
    if others := [n for n, it in parting.pairs.items() if began_alike(it.seen.first) and n != rank]:
        why.append(f"Rank {rank} has the state that {who(others)} had in {parting.first}.")
    elif number := parting.step_with(rank, began_alike):
        why.append(f"It is the state that {parting.first} had in step {number}.")
    hint = _restore(parting, names)
    restoring = parting.alignment.second.find_line(r"(set_rng_state\w*|\.set_?state)\(") if parting.is_resume else None
    if restoring and name == "torch" and a.batch and b.batch and a.batch.nth > 1:
        hint += " A DataLoader draws a seed as each pass begins, so within an epoch, restore the state after that."
    if name == "torch" and parting.alignment.second.recording.manifest.simulated_gpus:
        why.append("Simulated GPUs draw from the CPU's generator. Real ones also need torch.cuda.set_rng_state().")
    what = "the runs draw different random numbers"
    return parting.finding("rng", found, what, why, hint, restoring, pair.second.line(b.site))


def _generators(names: list[str]) -> str:
    return " and ".join(_GENERATORS[name][0] if name in _GENERATORS else f"the generator {name}" for name in names[:3])


def _restore(parting: Parting, names: list[str]) -> str:
    if not parting.is_resume:
        return f"seed {_generators(names)} on every rank, with the same seeds in both runs."
    _, get, put = _GENERATORS.get(names[0], ("", f"state of {names[0]}", "its setter"))
    return f"save each rank's own {get} in the checkpoint, and give it back to that rank with {put}, last of all."
