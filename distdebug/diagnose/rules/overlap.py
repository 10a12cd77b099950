"""The ranks' batches differ at every step, and yet some samples are trained on more often than others."""

from collections import Counter
from collections.abc import Hashable

from distdebug.diagnose.analysis import Analysis
from distdebug.diagnose.batches import seeds
from distdebug.diagnose.describe import at, innermost
from distdebug.diagnose.findings import Explanation, quoting
from distdebug.diagnose.registry import Stage, rule
from distdebug.recording import events as ev
from distdebug.recording.checks import Epoch
from distdebug.text.words import count, group_ranks, who

_LONGEST_LAG = 5
_FEWEST_SHARED = 4
_MOST_SIDES = 4


@rule(
    "repeated-by-workers", "silent", Stage.DATA, "Each worker of a DataLoader yields the whole of an IterableDataset."
)
def repeated_by_workers(job: Analysis) -> Explanation | None:
    repeats = {rank.number: events[0] for rank in job.ranks if (events := rank.run.events(ev.RepeatedByWorkers))}
    if not repeats:
        return None
    event = repeats[min(repeats)]
    stack = job.ranks[min(repeats)].sites[event.site]
    loaders = job.source.search(stack, lambda it: "DataLoader" in it.calls and it.passes("num_workers"))
    return quoting(
        sorted(repeats),
        f"the loop{at(stack)} gets the same batches from each of its DataLoader's {event.workers} workers.",
        f"`{event.dataset}` is an IterableDataset, so every worker runs through a copy of its own. The first two "
        "workers' first batches were identical. Splitting the data by rank does not split it by worker.",
        "in __iter__, take `info = torch.utils.data.get_worker_info()` and yield only the samples "
        "`[info.id :: info.num_workers]`, or add `info.id` to the seed of random ones. Or use num_workers=1.",
        [innermost(stack), *(loaders if len(loaders) == 1 else ())],
    )


@rule(
    "different-shuffles",
    "silent",
    Stage.DATA,
    "The ranks' DistributedSamplers have different seeds or epochs, so their parts of the data overlap.",
    order=45,
)
def different_shuffles(job: Analysis) -> Explanation | None:
    passes = next((each for each in _passes(job) if _overlap(job, each)), None)
    if passes is None:
        return None
    stack = passes[min(passes)].stack
    if len(sides := group_ranks(passes, lambda it: it.order.seed)) > 1:
        values = "seed is " + "; ".join(f"{it.order.seed} on {who(ranks)}" for ranks, it in sides[:_MOST_SIDES])
        hint = "give DistributedSampler the same `seed` on every rank. It takes each rank's part by itself."
        lines = job.source.search(stack, lambda it: "DistributedSampler" in it.calls and it.passes("seed"))
    else:
        sides = group_ranks(passes, lambda it: it.order.epoch)
        values = "epoch is " + "; ".join(f"{it.order.epoch} on {who(ranks)}" for ranks, it in sides[:_MOST_SIDES])
        hint = "call sampler.set_epoch(epoch) on every rank, with the same number."
        lines = job.source.search(stack, lambda it: "set_epoch" in it.calls)
    return quoting(
        sorted(passes),
        f"the ranks shuffle the data differently for the loop{at(stack)}, so some samples are used twice in an epoch "
        "and others not at all.",
        f"Each DistributedSampler shuffles the whole dataset and then takes its rank's part, so the parts fit "
        f"together only if the order is the same. Here the sampler's {values}.",
        hint,
        [*lines[:2], innermost(stack)],
    )


def _passes(job: Analysis) -> list[dict[int, Epoch]]:
    """Line up the ranks' passes over one dataset in one loop."""
    found: dict[Hashable, dict[int, Epoch]] = {}
    for rank, epochs in job.recording.checks.epochs.items():
        counts: Counter[Hashable] = Counter()
        for epoch in epochs:
            key = (ev.user_frames(epoch.stack), epoch.order.parts, epoch.order.samples)
            counts[key] += 1
            found.setdefault((key, counts[key]), {})[rank] = epoch
    return list(found.values())


def _overlap(job: Analysis, passes: dict[int, Epoch]) -> bool:
    """Whether some order is not shared by ranks with all of its parts. Each node may have a seed of its own."""
    orders = [each.order for each in passes.values()]
    parts = orders[0].parts
    if len({it.part for it in orders}) < parts or not (job.over or len(passes) == len(job.ranks)):
        return False
    shared = Counter(seed for seed, _ in {(it.seed + it.epoch, it.part) for it in orders})
    return min(shared.values()) < parts


@rule("shifted-data", "silent", Stage.DATA, "Replicas train on the same batches, a few steps apart.")
def shifted_data(job: Analysis) -> Explanation | None:
    for model, inputs in job.recording.checks.inputs.items():
        sequences = {rank: _until_repeat(forwards) for rank, forwards in sorted(inputs.items())}
        holders: dict[int, set[int]] = {}
        for rank, sequence in sequences.items():
            holders.setdefault(sequence[0], set()).add(rank)
        candidates = (
            (ahead, behind, lag)
            for behind, theirs in sequences.items()
            for lag in range(1, min(_LONGEST_LAG + 1, len(theirs)))
            for ahead in sorted(holders.get(theirs[lag], ()))
        )
        pairs = [(a, b, lag) for a, b, lag in candidates if _follows(sequences[a], sequences[b], lag)]
        replicas = {
            it: job.topology.replicas(it) | job.topology.replicas_by_hand(it) for it in {a for a, _, _ in pairs}
        }
        if not (pairs := [(ahead, behind, lag) for ahead, behind, lag in pairs if behind in replicas[ahead]]):
            continue
        ahead, behind, lag = pairs[0]
        stack = job.ranks[behind].sites[inputs[behind][min(inputs[behind])].site]
        ranks = sorted({rank for pair in pairs for rank in pair[:2]})
        return quoting(
            ranks,
            f"{who(ranks)} train `{model}` on the same batches, a few steps apart.",
            f"Rank {behind} got each batch {count(lag, 'forward')} after rank {ahead} had it, in all the forwards "
            f"that could be compared. So {len(ranks)} ranks see hardly more data than one.",
            "seed or index each batch with `step * world_size + rank`. With `step + rank`, one rank's next step is "
            "another's present one.",
            [*seeds(job, stack, by_rank=True)[-1:], innermost(stack)],
        )
    return None


def _until_repeat(forwards: dict[int, ev.InputChecksum]) -> list[int]:
    """Return the checksums of a rank's first batches, as far as its own second epoch."""
    checksums = [forwards[nth].checksum for nth in sorted(forwards)]
    return checksums[: next((at for at, it in enumerate(checksums) if it in checksums[:at]), None)]


def _follows(ahead: list[int], behind: list[int], lag: int) -> bool:
    shared = list(zip(ahead, behind[lag:], strict=False))
    # Ranks that take turns at a short list of batches each come to all of them, in later epochs.
    takes_turns = set(ahead) == set(behind)
    return len(shared) >= max(_FEWEST_SHARED, 2 * lag) and all(a == b for a, b in shared) and not takes_turns
