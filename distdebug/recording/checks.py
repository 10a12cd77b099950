"""What the checks for silent bugs have recorded in one run, lined up across the ranks."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from distdebug.recording import events as ev

CHECK_EVENTS = (
    ev.OptimizerParameters,
    ev.StepChecksums,
    ev.StaleOptimizer,
    ev.InputChecksum,
    ev.AssumedEqual,
    ev.Shuffled,
    ev.NonFinite,
)

_MOST_STEPS = 256
"""How many steps of each optimizer are kept, for the ranks that are behind."""
_MOST_DIFFERING = 4
_MOST_EPOCHS = 64


@dataclass
class OptimizerHistory:
    """The checksums that the ranks took of one optimizer's parameters."""

    parameters: dict[int, ev.OptimizerParameters] = field(default_factory=dict)
    steps: dict[int, dict[int, ev.StepChecksums]] = field(default_factory=dict)
    """By step, then rank."""
    differing: dict[int, list[int]] = field(default_factory=dict)
    """For each replica, the first steps at which two ranks of its group disagreed."""
    _leaders: dict[tuple[int, str], ev.StepChecksums] = field(default_factory=dict)

    def add(self, rank: int, sums: ev.StepChecksums) -> None:
        replicas = self.parameters[rank].replicas
        if not len(replicas) == len(sums.before) == len(sums.gradients) == len(sums.after):
            raise LookupError("it does not fit its optimizer's record")
        self.steps.setdefault(sums.step, {})[rank] = sums
        for index, replica in enumerate(replicas):
            leader = self._leaders.setdefault((sums.step, replica.group), sums)
            if (leader.before[index], leader.after[index]) != (sums.before[index], sums.after[index]):
                steps = self.differing.setdefault(index, [])
                if sums.step not in steps and len(steps) < _MOST_DIFFERING:
                    steps.append(sums.step)
        if len(self.steps) > 2 * _MOST_STEPS:
            keep = {
                1,
                *(step for steps in self.differing.values() for step in steps),
                *sorted(self.steps)[-_MOST_STEPS:],
            }
            self.steps = {step: ranks for step, ranks in self.steps.items() if step in keep}
            self._leaders = {key: leader for key, leader in self._leaders.items() if key[0] in keep}


@dataclass
class Epoch:
    """A trip through a DataLoader with a shuffling DistributedSampler."""

    order: ev.Shuffled
    stack: ev.Stack
    backwards: int = 0
    exhausted: bool = False
    new_optimizer: bool = False


@dataclass
class Checks:
    optimizers: dict[Hashable, OptimizerHistory] = field(default_factory=dict)
    stale: dict[int, dict[int, ev.StaleOptimizer]] = field(default_factory=dict)
    """By rank, then optimizer."""
    inputs: dict[str, dict[int, dict[int, ev.InputChecksum]]] = field(default_factory=dict)
    """By model, then rank, then forward."""
    assumed_equal: dict[tuple[str, int, str], dict[int, ev.AssumedEqual]] = field(default_factory=dict)
    """By model, forward and group, then rank."""
    epochs: dict[int, list[Epoch]] = field(default_factory=dict)
    nonfinite: dict[int, ev.NonFinite] = field(default_factory=dict)
    _history_of: dict[tuple[int, int], OptimizerHistory] = field(default_factory=dict)
    _loaders: dict[int, ev.Stack] = field(default_factory=dict)

    def has_same_inputs(self, model: str) -> bool:
        """Whether the ranks gave a model the same inputs in every forward that was checked."""
        checked = [(nth, event.checksum) for theirs in self.inputs[model].values() for nth, event in theirs.items()]
        return len(set(checked)) == len({nth for nth, _ in checked})

    def add(self, rank: int, sites: dict[int, ev.Stack], event: ev.Event) -> None:
        epochs = self.epochs.get(rank, [])
        match event:
            case ev.OptimizerParameters():
                made = tuple(frame.place for frame in ev.user_frames(sites[event.site])[-1:])
                key = (made, event.nth, tuple((each.name, each.size, each.sync) for each in event.replicas))
                history = self._history_of[rank, event.id] = self.optimizers.setdefault(key, OptimizerHistory())
                history.parameters[rank] = event
                for each in epochs[-1:]:
                    each.new_optimizer = True
            case ev.StepChecksums():
                self._history_of[rank, event.watched].add(rank, event)
            case ev.StaleOptimizer():
                self.stale.setdefault(rank, {})[event.optimizer] = event
            case ev.InputChecksum():
                self.inputs.setdefault(event.model, {}).setdefault(rank, {}).setdefault(event.nth, event)
            case ev.AssumedEqual():
                self.assumed_equal.setdefault((event.model, event.nth, event.group), {})[rank] = event
            case ev.Shuffled() if len(epochs) < _MOST_EPOCHS:
                self.epochs.setdefault(rank, []).append(Epoch(event, self._loaders[rank]))
            case ev.NonFinite():
                self.nonfinite.setdefault(rank, event)
            case ev.Step(kind="loader"):
                self._loaders[rank] = sites[event.site]
            case ev.Step(kind="backward") if epochs and not epochs[-1].exhausted:
                epochs[-1].backwards += event.times
            case ev.Step(kind="exhausted"):
                for each in epochs:
                    each.exhausted |= each.order.loader == event.name
