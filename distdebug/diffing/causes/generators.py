"""Why two runs draw different random numbers, and from which generators."""

import re
from typing import NamedTuple

from distdebug.diagnose.findings import Finding
from distdebug.diffing.pairs import Forwards, Pair
from distdebug.diffing.parting import Parting
from distdebug.diffing.runs import Step
from distdebug.recording import events as ev
from distdebug.text.words import who


class _Generator(NamedTuple):
    name: str
    getter: str
    setter: str
    pattern: str
    """Matches a line that calls the setter."""


_GLOBAL = {
    "torch": _Generator(
        "torch's generator", "torch.get_rng_state()", "torch.set_rng_state()", r"(?<!cuda\.)set_rng_state\("
    ),
    "CUDA": _Generator(
        "the GPU's generator", "torch.cuda.get_rng_state()", "torch.cuda.set_rng_state()", r"cuda\.set_rng_state"
    ),
    "numpy": _Generator("numpy's generator", "np.random.get_state()", "np.random.set_state()", r"random\.set_state\("),
    "random": _Generator("Python's `random`", "random.getstate()", "random.setstate()", r"random\.setstate\("),
}
_MOST_NAMED = 4


def _about(name: str) -> _Generator:
    variable = re.escape(name.strip("`").rpartition(".")[2])
    pattern = rf"\b{variable}\.(set_?state\(|bit_generator\.state *=)"
    return _GLOBAL.get(name) or _Generator(f"the generator {name}", f"state of {name}", "its setter", pattern)


def drawn(pair: Pair, forwards: Forwards, *, before: bool) -> list[str]:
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


def explain(parting: Parting) -> Finding | None:
    def look(own: Pair) -> list[str]:
        pair = own.seen
        if not pair.forwards or (not parting.is_exact and pair.loss_error <= pair.tolerance):
            return []
        a, b = forwards = pair.parting or pair.forwards[0]
        if a.inputs != b.inputs and (names := drawn(pair, forwards, before=True)):
            return list(dict.fromkeys([*drawn(pair, forwards, before=False), *names]))
        if pair.computes_differently:  # the targets may be noise too
            return drawn(pair, forwards, before=False) or ([] if pair.parting else drawn(pair, forwards, before=True))
        is_local = any(each.seen.computes_differently for each in parting.pairs.values())
        return [] if is_local or pair.is_close else drawn(pair, forwards, before=False)

    if not (found := parting.where(look)):
        return None
    rank, names = min(found.items(), key=lambda each: parting.pairs[each[0]].seen is not parting.pairs[each[0]])
    pair, name = parting.pairs[rank].seen, names[0]
    a, b = pair.parting or pair.forwards[0]

    def began_alike(step: Step) -> bool:
        return any(each.generators.get(name) == b.generators[name] for each in step.event.forwards[:1])

    why = [f"The state differs for {named(names)}, from which this step draws, as dropout or noise does."]
    if others := [n for n, it in parting.pairs.items() if began_alike(it.seen.first) and n != rank]:
        why.append(f"Rank {rank} has the state that {who(others)} had in {parting.first}.")
    elif number := parting.step_with(rank, began_alike):
        why.append(f"It is the state that {parting.first} had in step {number}.")
    hint, loader = advice(parting, names), _extra_pass(pair) if "torch" in names else None
    patterns = (_about(each).pattern for each in names[:_MOST_NAMED] if parting.is_resume)
    restoring = [parting.alignment.second.find_line(each) for each in patterns]
    if loader:
        why.append(f"Torch's was right until {parting.second} began a pass over a DataLoader, which draws a seed.")
        hint = "give that DataLoader a `generator` of its own, or set torch's state after the pass has begun."
        hint += f" Also {advice(parting, rest)}" if (rest := [each for each in names if each != "torch"]) else ""
    elif parting.is_resume and "torch" in names and a.batch and a.batch.nth > 1:
        hint += " A DataLoader draws a seed as each pass begins, so within an epoch, restore the state after that."
    if "torch" in names and parting.alignment.second.recording.manifest.simulated_gpus:
        why.append("Simulated GPUs draw from the CPU's generator. Real ones also need torch.cuda.set_rng_state().")
    what = "the runs draw different random numbers"
    return parting.finding("rng", found, what, why, hint, loader, *restoring, pair.second.line(b.site))


def _extra_pass(pair: Pair) -> ev.Frame | None:
    """Return the line at which only the second run began a pass over a DataLoader, with the first run's state."""
    first = pair.first.event
    states = {first.generators_before.get("torch"), *(each.generators.get("torch") for each in first.forwards[:1])}
    states -= {state for _, state in first.passes}
    return next((pair.second.line(site) for site, state in pair.second.event.passes if state in states), None)


def named(names: list[str]) -> str:
    return " and ".join(_about(name).name for name in names[:_MOST_NAMED])


def advice(parting: Parting, names: list[str]) -> str:
    if not parting.is_resume:
        return f"seed {named(names)} on every rank, with the same seeds in both runs."
    generators = [_about(name) for name in names[:_MOST_NAMED]]
    get, put = " and ".join(it.getter for it in generators), " and ".join(it.setter for it in generators)
    them = "them" if generators[1:] else "it"
    return f"save each rank's own {get} in the checkpoint, and give {them} back to that rank with {put}, last of all."
