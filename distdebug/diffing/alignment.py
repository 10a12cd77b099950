"""Finds the step of one run at which another begins."""

from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from distdebug.diffing.pairs import Pair
from distdebug.diffing.runs import Run, Save, Step


@dataclass
class Alignment:
    first: Run
    second: Run
    offset: int
    """How many updates the first run had made where the second begins."""

    @cached_property
    def steps(self) -> dict[int, dict[int, Pair]]:
        """The fingerprints that both runs have, by the first run's update, in order, and then by rank."""
        steps: dict[int, dict[int, Pair]] = {}
        for update, theirs in self.second.steps.items():
            ours = self.first.steps.get(update + self.offset, {})
            if pairs := {rank: Pair(ours[rank], theirs[rank]) for rank in sorted(ours.keys() & theirs.keys())}:
                steps[update + self.offset] = pairs
                for rank, earlier in steps.get(update + self.offset - 1, {}).items():
                    earlier.following = pairs.get(rank)
        return steps

    @property
    def save(self) -> Save | None:
        """The first run's save from which the second goes on. Of several, the one read just before the weights."""
        saves = [each for each in self.first.saves if each.event.updates == self.offset]
        early = takewhile(lambda it: it.event.what == "checkpoint", self.second.restores)
        loads = [*reversed(list(early)), *self.second.loads("checkpoint")]
        read = (save for load in loads for save in saves if save.event.checkpoint == load.event.checkpoint)
        return next(read, None) or max(saves, key=lambda it: bool(it.event.checkpoint), default=None)

    @property
    def agreement(self) -> int:
        """How strongly the second run's first fingerprints suggest that this is where it begins."""
        pairs = self.steps.get(self.offset + 1, {}).values()
        data = any(a.inputs == b.inputs != 0 for pair in pairs for a, b in pair.seen.forwards[:1])
        weights = any(a.weight == b.weight for pair in pairs for a, b in pair.stepped if a.after != a.weight)
        state = any(a.state and a.state == b.state for pair in pairs for a, b in pair.stepped)
        return 3 * data + 2 * weights + state


def align(first: Run, second: Run) -> Alignment | None:
    """Align two runs, with the one that resumes the other second. None if nothing ties them together."""
    for earlier, later in ((first, second), (second, first)):
        if offsets := _resumed_at(earlier, later):
            return max((Alignment(earlier, later, each) for each in offsets), key=lambda it: it.agreement)
    saves = sorted({each.event.updates for each in first.saves}, reverse=True)
    resumes = bool(second.restores) and not first.restores
    candidates = [Alignment(first, second, each) for each in ([*saves, 0] if resumes else [0, *saves])]
    best = max((it for it in candidates if it.offset + 1 in first.steps or not it.offset), key=lambda it: it.agreement)
    return best if best.agreement or not (first.restores or second.restores) else None


def _resumed_at(first: Run, second: Run) -> list[int]:
    """Return the offsets that the second run's starting weights and the checkpoint that it read point to."""
    read = {each.event.checkpoint for each in second.loads("checkpoint")}
    saved = max((each.event.updates for each in first.saves if each.event.checkpoint in read), default=0)
    begin, starts = next(iter(second.steps.items()))
    matches = set()
    for update, steps in first.steps.items():
        for rank in steps.keys() & starts.keys():
            matches |= _offsets(steps[rank], starts[rank], update - begin)
    if 0 in matches and not saved:  # they start alike, and the rest are steps that changed nothing
        return []
    # Weights stand still while the learning rate is 0, so the checkpoint's own step comes first.
    return sorted((each for each in {saved, *matches} if each > 0), key=lambda each: (each != saved, each))


def _offsets(step: Step, start: Step, offset: int) -> set[int]:
    """Return `offset` if a step begins with the weights of `start`, and the next if it ends with them."""
    wanted = sorted(each.weight for each in start.tensors.values() if each.about.group >= 0)
    before = sorted(each.weight for each in step.tensors.values() if each.about.group >= 0)
    found = {offset} if before == wanted else set()
    return found | ({offset + 1} if sorted(step.event.after) == wanted else set()) if any(wanted) else set()
