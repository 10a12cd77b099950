"""Why parameters, buffers or copies of them differ."""

from distdebug.diagnose.findings import Finding
from distdebug.diffing.pairs import Pair, Tensors
from distdebug.diffing.parting import Parting, is_shortened, names_of, on_all_ranks
from distdebug.diffing.runs import Step
from distdebug.recording import events as ev
from distdebug.text.words import listing


def trained(parting: Parting) -> Finding | None:
    found = parting.where(lambda pair: pair.weights)
    return state_differs(parting, found, "the weights differ before the update") if found else None


def frozen(parting: Parting) -> Finding | None:
    def look(pair: Pair) -> list[Tensors]:
        return [(a, b) for a, b in pair.others if b.about.role == "frozen" and pair.seen.computes_differently]

    found = parting.where(look)
    return state_differs(parting, found, "weights that no optimizer trains differ") if found else None


def buffers(parting: Parting) -> Finding | None:
    found = parting.where(lambda pair: _used_buffers(pair) if pair.seen.computes_differently else None)
    if not found or all(pair.is_close for pair in parting.pairs.values()):
        return None
    return state_differs(parting, found, "buffers differ, and so does what the model computes")


def _used_buffers(pair: Pair) -> list[Tensors]:
    return [(a, b) for a, b in pair.others if b.about.role in ("buffer", "transient")]


def state_differs(parting: Parting, found: dict[int, list[Tensors]], what: str) -> Finding:
    """Explain tensors whose values differ."""
    (rank, tensors), every = next(iter(found.items())), on_all_ranks(found)
    step = parting.pairs[rank].second
    forward = step.line(step.event.forwards[0].site) if step.event.forwards else None
    why, hint = _why_state_differs(parting, found)
    share = f"{len(tensors)} of the {len(parting.pairs[rank].tensors)} tensors on rank {rank} differ."
    own = next(iter(_loads(parting, tensors[0]).values()), None)
    loads = [own] if own else [parting.load("checkpoint"), parting.load("weights")]
    lines = loads if parting.is_resume else [forward]
    return parting.finding("weights", found, f"{what}: {names_of(every)}", [share, why], hint, *lines)


def _loads(parting: Parting, tensors: Tensors) -> dict[int, ev.Frame | None]:
    name = tensors[1].about.name
    return parting.loaded_at(lambda step: step.tensors[name].about.loaded if name in step.tensors else None)


def _why_state_differs(parting: Parting, found: dict[int, list[Tensors]]) -> tuple[str, str]:
    (rank, tensors), every = next(iter(found.items())), on_all_ranks(found)
    if parting.is_late:
        return "", 'record both runs with silent_checks="every-step", and compare them again.'
    if parting.agreed is not None:
        why = "They were equal after the update before, so something other than the optimizer has changed them."
        return why, "look for code that changes them between steps, and restore whatever it depends on."
    if not parting.is_resume:
        return (
            "The runs start from different values.",
            "call torch.manual_seed with one seed before you build the model.",
        )
    if is_shortened((a.weight, b.weight) for a, b in every):
        why = f"In {parting.second} their low bits are all zero, as after a cast to bfloat16 or float16."
        return why, "save the weights that you resume from in full precision, with no .half() or .bfloat16()."
    if missing := [key for load in parting.alignment.second.loads("weights") for key in load.event.missing]:
        keys = listing([f"`{key}`" for key in dict.fromkeys(missing)], 3)
        why = f"load_state_dict(strict=False) did not find {keys} in the checkpoint, and went on."
        return why, "save every key, load into the module that you saved from, and use strict=True."
    if all(b.about.role == "transient" for _, b in every):
        return "A buffer with persistent=False is in no state dict.", "register it without persistent=False."
    loaded = _loads(parting, tensors[0])
    if loaded and (absent := parting.not_loaded(loaded, found, "load_state_dict on their model")):
        return absent, "load the checkpoint on every rank, and pass it to the model's load_state_dict."

    def held(step: Step) -> bool:
        return all(a.about.name in step.tensors and step.tensors[a.about.name].weight == b.weight for a, b in tensors)

    hint = "put them in the checkpoint, and load them on every rank, after any code that initialises them."
    if (number := parting.step_with(rank, held)) == 1:
        return f"They have the values with which {parting.first} began, so they were not restored.", hint
    if number is not None:
        why = f"They have the values that {parting.first} had before step {number}."
        return why, "take the state dict at the moment of the save, together with the rest of the checkpoint."
    model = {each.weight for each in parting.pairs[rank].second.tensors.values() if each.about.in_model}
    if all(not b.about.in_model and b.weight in model for _, b in tensors):
        why = "They equal the model's weights, so they were started again from those."
        return why, "save them in the checkpoint under a key of their own, and load them from that."
    ours = {other: pair.first.tensors for other, pair in parting.pairs.items() if other != rank}
    for other, theirs in ours.items():
        if all(a.about.name in theirs and theirs[a.about.name].weight == b.weight for a, b in tensors):
            why = f"Rank {rank} has the values that rank {other} had in {parting.first}."
            return why, "save each rank's own part, as torch.distributed.checkpoint does, and load it on that rank."
    return "They are not as they were at the save.", hint
