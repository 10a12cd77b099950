"""The launcher's side of `job.compare`: lines up the digests of the ranks that hold the same thing."""

from collections.abc import Mapping

from distdebug.rank import protocol as p
from distdebug.text.words import group_ranks
from distdebug.views.comparison import Comparison, Difference, Skip


def compared(expression: str, digests: Mapping[int, Mapping[str, p.Digest]]) -> Comparison:
    differences: list[Difference] = []
    skipped: dict[Skip, list[str]] = {}
    names = dict.fromkeys(name for each in digests.values() for name in each)
    for name in names:
        versions = {rank: each.get(name, p.Digest("absent")) for rank, each in digests.items()}
        readable = {rank: version for rank, version in versions.items() if not version.skipped}
        shards = [ranks for ranks, _ in group_ranks(readable, lambda version: version.part)]
        found = [it for ranks in shards for it in _differences(name or expression, {n: versions[n] for n in ranks})]
        differences += found
        # A value counts as equal only if every rank's part of it was compared with another rank's.
        reasons: list[Skip] = [version.skipped for version in versions.values() if version.skipped]
        reasons += ["sharded" if versions[ranks[0]].part else "alone" for ranks in shards if len(ranks) == 1]
        if reasons and not found:
            skipped.setdefault(reasons[0], []).append(name or expression)
    return Comparison(expression, differences, len(names) - sum(map(len, skipped.values())), skipped)


def _differences(name: str, versions: Mapping[int, p.Digest]) -> list[Difference]:
    (reference, usual), *others = sorted(group_ranks(versions), key=lambda side: -len(side[0]))
    return [Difference(name, odd, reference, *_gap(version, usual)) for odd, version in others]


def _gap(odd: p.Digest, usual: p.Digest) -> tuple[float | None, str]:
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
