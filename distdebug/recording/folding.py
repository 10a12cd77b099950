"""Folds many steps into a few that keep their counts, and as much of their order as the rules ask about."""

from collections.abc import Hashable

from msgspec.structs import replace

from distdebug.recording.events import Step

_OF_LOADER = ("loader", "batch", "exhausted")
_FIRST_PASSES, _LAST_PASSES = 32, 64


def fold(steps: list[Step]) -> list[Step]:
    """Replace steps that are alike by the last of them. The steps are of one run, and may have been folded before.

    The first and the latest DataLoader passes stay apart, and so do the forwards since the last with gradients.
    """
    steps = sorted((step for step in steps if step.kind != "span"), key=lambda step: step.t)
    passes = [step.name for step in steps if step.kind in _OF_LOADER and step.name]
    apart = {*list(dict.fromkeys(passes))[:_FIRST_PASSES], *list(dict.fromkeys(reversed(passes)))[:_LAST_PASSES]}
    last_trained = next((step for step in reversed(steps) if step.kind == "forward" and step.grad), None)
    alike: dict[tuple[int, str, Hashable], tuple[Step, int]] = {}
    stretch = 0
    for step in steps:
        name = "" if step.kind in _OF_LOADER and step.name not in apart else step.name
        stretch += step is last_trained or (step.kind in ("loader", "exhausted") and name != "")
        key = (stretch, name, (step.kind, step.site, step.wrapper, step.grad, step.no_sync, step.join))
        alike[key] = (step, alike.pop(key, (step, 0))[1] + step.times)
    return [replace(step, name=name, since=0.0, folded=n) for (_, name, _), (step, n) in alike.items()]
