"""The launcher's side of `job.compare`."""

from distdebug.rank.protocol import Digest
from distdebug.text.words import group_ranks
from distdebug.views.comparison import Comparison, Difference

ELEMENTS_IN_ALL = 1 << 23
_ABSENT = Digest("absent")


def compare(expression: str, digests: dict[int, dict[str, Digest]]) -> Comparison:
    names = dict.fromkeys(name for each in digests.values() for name in each)
    differences, sharded = [], 0
    for name in names:
        versions = {rank: each.get(name, _ABSENT) for rank, each in digests.items()}
        if any(version.sharded for version in versions.values()):
            sharded += 1
            continue
        (reference, usual), *others = sorted(group_ranks(versions), key=lambda side: -len(side[0]))
        differences += [Difference(name or expression, ranks, reference, *_gap(it, usual)) for ranks, it in others]
    return Comparison(expression, differences, len(names) - sharded, sharded)


def _gap(odd: Digest, usual: Digest) -> tuple[float | None, str]:
    import numpy as np  # not at the top, where every launch would wait for it

    if odd.kind != usual.kind or len(odd.sample) != len(usual.sample) or not odd.sample:
        return None, f"{odd.kind} against {usual.kind}"
    ours, theirs = np.frombuffer(odd.sample), np.frombuffer(usual.sample)
    unequal = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not unequal.any():
        return None, "the sign of a 0, or the bits of a NaN" if odd.whole else "elements outside the sample"
    with np.errstate(over="ignore"):
        largest = float(np.abs(ours[unequal] - theirs[unequal]).max())
    elements = f"{int(unequal.sum())} of {len(ours)}{'' if odd.whole else ' sampled'} elements"
    return largest, f"NaN against a number; {elements}" if np.isnan(largest) else f"up to {largest:.3g}, in {elements}"
