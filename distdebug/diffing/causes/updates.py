"""Why the update differs: its learning rate, its optimizer or its gradients."""

import re

from distdebug.diagnose.findings import Finding
from distdebug.diffing.pairs import Pair, Tensors
from distdebug.diffing.parting import Parting, is_shortened, names_of, on_all_ranks
from distdebug.recording import events as ev
from distdebug.text.words import listing

_LEAP = 30
"""By this many times the tolerance for rounding, a loss has leapt."""


def _loads(parting: Parting) -> dict[int, ev.Frame | None]:
    return parting.loaded_at(lambda step: step.table.loaded)


def _load(parting: Parting) -> ev.Frame | None:
    """Return the line that restored the optimizer which steps, or else any other."""
    return next(iter(_loads(parting).values()), None) or parting.load("optimizer")


def is_rate_in_lost_state(parting: Parting) -> bool:
    """Whether the schedulers were restored, so that a wrong learning rate comes of the optimizer's lost state."""
    events = [(pair.first.event, pair.second.event) for pair in parting.pairs.values()]
    return parting.is_resume and all(a.schedulers and a.schedulers == b.schedulers for a, b in events)


def is_rate_after_skips(parting: Parting) -> bool:
    """Whether the schedulers are apart only because they went on stepping while one run's GradScaler skipped."""

    def is_explained(pair: Pair) -> bool:
        skips = pair.first.event.skipped - pair.second.event.skipped
        return bool(skips) and all(0 < (a - b) / skips <= 1 for a, b in pair.schedulers.values())

    return all(map(is_explained, parting.pairs.values()))


def rates(parting: Parting) -> Finding | None:
    if not (found := parting.where(lambda pair: pair.rates)):
        return None
    rank, ((group, a, b), *_) = next(iter(found.items()))
    pair = parting.pairs[rank]
    known, counts = pair.second.event.schedulers, pair.schedulers
    why = [
        f"The last_epoch of `{it}` is {y} in {parting.second}, and {x} in the other." for it, (x, y) in counts.items()
    ]
    if not parting.is_resume:
        hint = "give both runs the same learning rate and schedule, and step the scheduler equally often."
    elif any(abs(x - y) == 1 for x, y in counts.values()):
        hint = "save the checkpoint after scheduler.step(), and do not step the scheduler again when you resume."
    elif counts:
        hint = "save scheduler.state_dict() too, and pass it to scheduler.load_state_dict on every rank."
    elif known:
        why = ["The scheduler has counted as many steps in both runs."]
        hint = "build the scheduler with the same arguments, and then load its state and the optimizer's on every rank."
    else:
        why, hint = _rate_by_hand(parting, rank)
    why.append(parting.not_loaded(_loads(parting), found, "the optimizer's load_state_dict"))
    of = f" of parameter group {group}" * (len(pair.second.event.rates) > 1)
    digits = 4 if f"{a:.4g}" != f"{b:.4g}" else 8
    what = f"the learning rate{of} is {b:.{digits}g} in {parting.second}, and {a:.{digits}g} in {parting.first}"
    variables = "|".join(re.escape(name.rpartition(".")[2]) for name in counts or known)
    line = parting.alignment.second.find_line(
        rf"\b({variables})\.step\(" if variables else r"""\[["']lr["']\] *\*?= """
    )
    return parting.finding("lr", found, what, why, hint, line, _load(parting))


def _rate_by_hand(parting: Parting, rank: int) -> tuple[list[str], str]:
    """Explain a rate that no scheduler sets, by the step of the first run that had it."""
    pair = parting.pairs[rank]
    own = pair.first.event.step
    number = parting.step_with(rank, lambda step: step.event.rates == pair.second.event.rates)
    why = [f"That is the rate which {parting.first} had in step {number}."] if number else []
    if number and abs(number - own) == 1:
        return why, "check for an off-by-one: the saved count has to be the number of steps that have been taken."
    if rank in _loads(parting):
        return why, "compute the rate from a step count that the checkpoint holds, and check that it is not one off."
    return why, "restore the optimizer's state, which holds the learning rate, and the step count that sets it."


def held(parting: Parting) -> Finding | None:
    if not (found := parting.where(lambda pair: pair.stepped_once)):
        return None
    tensors = on_all_ranks(found)
    lacks = tensors[0][1].about.group < 0
    tensors = [(a, b) for a, b in tensors if (b.about.group < 0) == lacks]
    if any(bool(a.about.tied) != bool(b.about.tied) for a, b in tensors):
        return _untied(parting, found)
    why = [f"Only the optimizer that steps in {parting.first if lacks else parting.second} holds {names_of(tensors)}."]
    hint = (
        "give both optimizers the same parameters, after anything that replaces them, such as a load with assign=True. "
        "If optimizers take turns, restore the counter that chooses between them."
    )
    what = "the optimizer updates different parameters"
    return parting.finding("optimizer", found, what, why, hint, parting.load("optimizer") or parting.load("weights"))


def _untied(parting: Parting, found: dict[int, list[Tensors]]) -> Finding:
    a, b = next((a, b) for a, b in on_all_ranks(found) if bool(a.about.tied) != bool(b.about.tied))
    tied, run = (a, parting.first) if a.about.tied else (b, parting.second)
    what = f"the weights `{tied.about.name}` and `{tied.about.tied}` are tied only in {run}"
    why = ["In the other run they are two tensors, which get gradients of their own."]
    hint = "tie them again after the load, and before you make the optimizer. assign=True and to_empty untie weights."
    return parting.finding("weights", found, what, why, hint, parting.load("weights"))


def optimizer(parting: Parting) -> Finding | None:
    def look(pair: Pair) -> bool:
        counts = pair.first.event.count != pair.second.event.count and pair.stepped
        states = pair.states and parting.is_exact and not parting.is_late
        return bool(pair.results and (states or counts or pair.settings))

    if not (found := parting.where(look)):
        return None
    pair = parting.pairs[min(found)]
    a, b = pair.first.event.count or 0, pair.second.event.count or 0
    states = [(ours.state or {}, theirs.state or {}) for ours, theirs in pair.states]
    keys = list(dict.fromkeys(key for x, y in states for key in (*x, *y) if x.get(key) != y.get(key)))
    moments = [(x.get(key, 0), y.get(key, 0)) for x, y in states for key in keys if key != "step"]
    hint = "save optimizer.state_dict() after the step, and pass it to optimizer.load_state_dict on every rank."
    why = [f"{listing([f'`{key}`' for key in keys], 4)} differ{'s' * (len(keys) == 1)} for {names_of(pair.states)}."]
    why, what = why * bool(keys), "the optimizer's state differs"
    if not (keys or a != b):
        what, hint = "the optimizer's options differ", "make both optimizers with the same options."
    elif moments and not any(theirs for _, theirs in moments):
        what = f"the optimizer of {parting.second} starts without its state"
        absent = parting.not_loaded(_loads(parting), found, "the optimizer's load_state_dict")
        why.append(absent or "It called load_state_dict, but that state was empty, or the optimizer is a newer one.")
        if not absent and any(rank.run.events(ev.Checkpointing) for rank in parting.alignment.second.recording.ranks):
            why.append("dcp.load fills only the keys that it is given, and a new optimizer's state_dict() has none.")
            hint = "use get_state_dict and set_state_dict, from torch.distributed.checkpoint.state_dict."
    elif moments and is_shortened(each for each in moments if each[0] != each[1]):
        why.append(f"In {parting.second} their low bits are all zero, as after a cast to bfloat16 or float16.")
        hint = "save the optimizer's state in full precision."
    elif a == b and parting.is_resume:
        why.append("The step count agrees, so the values may be those of other parameters, or of another rank's shard.")
        hint = "save each rank's own state, and give the optimizer its parameters in the same order in both runs."
    why += [f"Its step count is {b:g} in {parting.second}, and {a:g} in the other."] * (a != b)
    why += (f"`{key}` is {y} in {parting.second}, and {x} in the other." for key, (x, y) in pair.settings.items())
    return parting.finding("optimizer", found, what, why, hint, _load(parting))


def gradients(parting: Parting) -> Finding | None:
    if not (found := parting.where(lambda pair: None if pair.is_close or pair.scales_differ else pair.gradients)):
        return None
    ranks = parting.where(lambda pair: pair.computes_differently) or found
    pair, tensors = parting.pairs[min(ranks)], on_all_ranks(found)
    hint = _hidden_state(parting)
    if frozen := [(a, b) for a, b in tensors if a.about.trainable != b.about.trainable]:
        why = f"requires_grad differs for {names_of(frozen)}, and no checkpoint holds that."
        hint, tensors = "freeze and unfreeze the same parameters as the other run had by this step.", frozen
    elif pair.parting:
        why = "The model's output differs, although its weights and inputs agree."
    elif pair.losses_differ:
        agreed = "model's output agrees" if any(b.output for _, b in pair.forwards) else "weights agree"
        why = f"The {agreed}, but the loss is {pair.second.loss:.6g} against {pair.first.loss:.6g}."
    elif pair.first.loss is None or pair.second.loss is None:
        why = "The weights agree, and the step's forwards were not seen in both runs."
    else:
        why = "The loss agrees, so the cause is in the backward, the clipping, or gradients left from an earlier step."
        hint = f"check that both runs call zero_grad before this backward. Otherwise, {hint}"
    what = f"the gradients differ: {names_of(tensors)}"
    return parting.finding("gradients", ranks, what, [why], hint, *_computing_lines(pair))


def jump(parting: Parting) -> Finding | None:
    """Rounding grows little by little, so a loss that leaps away from one step to the next has another cause."""
    before = parting.alignment.steps.get(parting.update - 1, {})
    if not before or any(pair.loss_error > pair.tolerance for pair in before.values()):
        return None
    if not (found := parting.where(lambda pair: pair.loss_error > _LEAP * pair.tolerance)):
        return None
    pair = parting.pairs[min(found)]
    why = [
        f"The loss is {pair.second.loss:.6g} against {pair.first.loss:.6g}. Until now it differed only by rounding.",
        "The learning rates agree, and no difference was seen in the data or the random numbers.",
    ]
    what = "the gradients differ by more than rounding"
    return parting.finding("gradients", found, what, why, _hidden_state(parting), *_computing_lines(pair))


def _hidden_state(parting: Parting) -> str:
    if parting.is_resume:
        return "look for state that no checkpoint holds, such as a step counter in the loss or a plain attribute."
    return "look at what differs between the two runs' code or arguments on these lines."


def _computing_lines(pair: Pair) -> list[ev.Frame | None]:
    step = pair.second
    forwards = [step.line(each.site) for each in (pair.parting or step.event.forwards)[-1:]]
    return [*forwards, step.line(step.event.backward)]


def result(parting: Parting) -> Finding | None:
    found = parting.where(lambda pair: pair.results)
    if not found or any(pair.gradients for pair in parting.pairs.values()):
        return None
    a, b = (step.table.optimizer for step in (parting.pairs[min(found)].first, parting.pairs[min(found)].second))
    why = ["The weights, the gradients, the learning rate and optimizer.state all agree before it."]
    why += [f"The optimizer is {b} in {parting.second}, and {a} in the other."] * (a != b)
    hint = "look for what the optimizer keeps outside its state_dict(), and for random numbers that it draws."
    what = f"the optimizer's update differs: {names_of(on_all_ranks(found))}"
    return parting.finding("optimizer", found, what, why, hint, _load(parting))
