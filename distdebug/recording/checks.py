"""What the checks for silent bugs have recorded in one run, lined up across the ranks."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from distdebug.recording import events as ev

_MOST_STEPS = 256
"""Of each optimizer, for ranks that are behind."""
_MOST_DIFFERING = 4
_MOST_PASSES = 64


@dataclass
class OptimizerHistory:
    """The fingerprints of one optimizer, as the ranks that have it took them."""

    watched: dict[int, ev.OptimizerParameters] = field(default_factory=dict)
    steps: dict[int, dict[int, ev.StepChecksums]] = field(default_factory=dict)
    """By step, then rank."""
    differing: dict[int, list[int]] = field(default_factory=dict)
    """For each replica, the first steps at which two ranks of its group disagreed."""
    _leaders: dict[tuple[int, str], ev.StepChecksums] = field(default_factory=dict)

    def add(self, rank: int, prints: ev.StepChecksums) -> None:
        replicas = self.watched[rank].replicas
        if not len(replicas) == len(prints.before) == len(prints.gradients) == len(prints.after):
            raise LookupError("it does not fit its optimizer's record")
        self.steps.setdefault(prints.step, {})[rank] = prints
        for index, replica in enumerate(replicas):
            leader = self._leaders.setdefault((prints.step, replica.group), prints)
            if (leader.before[index], leader.after[index]) != (prints.before[index], prints.after[index]):
                steps = self.differing.setdefault(index, [])
                if prints.step not in steps and len(steps) < _MOST_DIFFERING:
                    steps.append(prints.step)
        if len(self.steps) > 2 * _MOST_STEPS:
            keep = {
                1,
                *(step for steps in self.differing.values() for step in steps),
                *sorted(self.steps)[-_MOST_STEPS:],
            }
            self.steps = {step: ranks for step, ranks in self.steps.items() if step in keep}
            self._leaders = {key: leader for key, leader in self._leaders.items() if key[0] in keep}


@dataclass
class Pass:
    """A trip through a DataLoader with a shuffling DistributedSampler."""

    order: ev.Shuffled
    stack: ev.Stack
    backwards: int = 0
    exhausted: bool = False
    new_optimizer: bool = False


@dataclass
class Checks:
    optimizers: dict[Hashable, OptimizerHistory] = field(default_factory=dict)
    untrained: dict[int, dict[int, ev.StaleOptimizer]] = field(default_factory=dict)
    """By rank, then optimizer."""
    fed: dict[str, dict[int, dict[int, ev.InputChecksum]]] = field(default_factory=dict)
    """By model, then rank, then forward."""
    passes: dict[int, list[Pass]] = field(default_factory=dict)
    nonfinite: dict[int, ev.NonFinite] = field(default_factory=dict)
    _trail_of: dict[tuple[int, int], OptimizerHistory] = field(default_factory=dict)
    _loaders: dict[int, ev.Stack] = field(default_factory=dict)

    def feeds_alike(self, model: str) -> bool:
        """Whether the ranks gave a model the same inputs in every forward that was checked."""
        fed = [(nth, event.checksum) for theirs in self.fed[model].values() for nth, event in theirs.items()]
        return len(set(fed)) == len({nth for nth, _ in fed})

    def add(self, rank: int, sites: dict[int, ev.Stack], event: ev.Event) -> None:
        passes = self.passes.get(rank, [])
        match event:
            case ev.OptimizerParameters():
                made = tuple(frame.place for frame in ev.user_frames(sites[event.site])[-1:])
                key = (made, event.nth, tuple((each.name, each.size, each.sync) for each in event.replicas))
                trail = self._trail_of[rank, event.id] = self.optimizers.setdefault(key, OptimizerHistory())
                trail.watched[rank] = event
                for each in passes[-1:]:
                    each.new_optimizer = True
            case ev.StepChecksums():
                self._trail_of[rank, event.watched].add(rank, event)
            case ev.StaleOptimizer():
                self.untrained.setdefault(rank, {})[event.optimizer] = event
            case ev.InputChecksum():
                self.fed.setdefault(event.model, {}).setdefault(rank, {}).setdefault(event.nth, event)
            case ev.Shuffled() if len(passes) < _MOST_PASSES:
                self.passes.setdefault(rank, []).append(Pass(event, self._loaders[rank]))
            case ev.NonFinite():
                self.nonfinite.setdefault(rank, event)
            case ev.Step(kind="loader"):
                self._loaders[rank] = sites[event.site]
            case ev.Step(kind="backward") if passes and not passes[-1].exhausted:
                passes[-1].backwards += 1
            case ev.Step(kind="exhausted"):
                for each in passes:
                    each.exhausted |= each.order.loader == event.name
