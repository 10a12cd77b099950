"""torch.distributed.pipelining: each schedule's steps, and the microbatch that a stage computes, sends or receives."""

import time
import weakref
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist

from distdebug.probes import inventory
from distdebug.probes.base import Context, Observation, Probe, Replication
from distdebug.probes.libraries.mesh import Meshes
from distdebug.probes.microbatch import CurrentMicrobatch
from distdebug.probes.sharding import axes_in
from distdebug.recording import events as ev

_TRANSFERS = {
    "get_fwd_recv_ops": "forward",
    "get_fwd_send_ops": "forward",
    "get_bwd_recv_ops": "backward",
    "get_bwd_send_ops": "backward",
}
_COMPUTATIONS = {
    "forward_one_chunk": "forward",
    "backward_one_chunk": "backward",
    "backward_weight_one_chunk": "weights",
}


@dataclass
class _Schedule:
    made: int
    sized_for: tuple[bool, tuple[ev.Shape, ...]] | None = None
    """Whether the step that sized the buffers had a backward, and its batch. `eval` sizes them anew."""


class Pipelining(Probe):
    name = "pipeline"
    module = "torch.distributed.pipelining"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._current = context.get(CurrentMicrobatch)
        self._schedules: weakref.WeakKeyDictionary[Any, _Schedule] = weakref.WeakKeyDictionary()
        self._steps: Counter[tuple[int, ...]] = Counter()
        self._carried: dict[int, ev.Microbatch] = {}
        """By the id of a tensor that is about to be sent or received."""

    def install(self) -> None:
        from torch.distributed.pipelining import schedules, stage

        self.observe(schedules._PipelineSchedule, "__init__", self._new_schedule)
        self.observe(schedules._PipelineSchedule, "_maybe_compute_loss", self._loss)
        self.observe(schedules.PipelineScheduleSingle, "step", self._step)
        self.observe(schedules.PipelineScheduleMulti, "step", self._step)
        self.observe(stage, "stage_backward_input", self._input_gradients)
        for names, observer in ((_TRANSFERS, self._transfer), (_COMPUTATIONS, self._compute)):
            for name, direction in names.items():
                self.observe(stage._PipelineStageBase, name, partial(observer, direction))

    def on_run_start(self, run: int) -> None:
        self._steps.clear()

    def microbatch_in(self, tensors: Any) -> ev.Microbatch | None:
        return self._carried.pop(id(tensors[0]), None) if isinstance(tensors, list) else None

    def replication(self) -> dict[int, Replication | None]:
        """A stage that nothing wraps or splits is a copy along the other dimension of the pipeline's mesh."""
        found: dict[int, Replication | None] = {}
        stepped = (schedule for schedule, known in self._schedules.items() if known.sized_for)
        for stage in (stage for schedule in stepped for stage in _stages(schedule) if stage.group):
            others, axes = self.context.get(Meshes).beside(stage.group), axes_in(stage.submod)
            if len(others) == 1 and not any(axes.values()):
                found |= dict.fromkeys(axes, Replication("outside", others[0].id))
        return found

    def _new_schedule(self, schedule: Any, *_args: Any, **_kwargs: Any) -> Observation:
        self._schedules[schedule] = _Schedule(self.recorder.here())
        yield None

    def _step(self, schedule: Any, /, *args: Any, **_kwargs: Any) -> Observation:
        site, backward = self.recorder.here(), schedule._has_backward
        known = self._schedules.setdefault(schedule, _Schedule(site))
        batch = tuple(tuple(tensor.shape) for tensor in inventory.tensors(args, most=8))
        if known.sized_for is None or known.sized_for[0] != backward:
            known.sized_for = backward, batch
        stages = _stages(schedule)
        group = tuple(dist.get_process_group_ranks(stages[0].group or dist.group.WORLD))
        self._steps[group] += 1
        self._carried.clear()
        self.recorder.write(
            ev.PipelineStep(
                site,
                self._steps[group],
                known.made,
                type(schedule).__name__,
                schedule._n_microbatches,
                backward,
                has_loss=schedule._loss_fn is not None,
                stages=tuple(stage.stage_index for stage in stages),
                ranks=tuple(group[at] for _, at in sorted(stages[0].stage_index_to_group_rank.items())),
                group=group,
                batch=batch,
                first_batch=known.sized_for[1],
            )
        )
        yield None

    def _transfer(self, direction: Any, stage: Any, *args: Any, **kwargs: Any) -> Observation:
        ops, _ = yield None
        for op in ops or ():
            self._carried[id(op.tensor)] = ev.Microbatch(stage.stage_index, _index(args, kwargs), direction)

    def _compute(self, direction: Any, stage: Any, *args: Any, **kwargs: Any) -> Observation:
        if direction != "forward" and not stage.has_backward:
            return
        microbatch, since = ev.Microbatch(stage.stage_index, _index(args, kwargs), direction), time.time()
        expected = () if direction == "forward" else stage.grad_recv_info.get(microbatch.index, ())
        self._current.running = microbatch
        self._current.received = [each.buffer for each in expected if each.buffer is not None]
        _, error = yield None
        self._current.running, self._current.received = None, ()
        self.recorder.write(ev.StageFailed(microbatch) if error else ev.StageRan(microbatch, since))

    def _loss(
        self, _schedule: Any, stage: Any, _output: Any, _targets: Any, index: int, *_args: Any, **_kwargs: Any
    ) -> Observation:
        _, error = yield None
        if error:
            self.recorder.write(ev.StageFailed(ev.Microbatch(stage.stage_index, index, "forward"), in_loss=True))

    def _input_gradients(self, outputs: Any, *_args: Any, **_kwargs: Any) -> Observation:
        """A zero-bubble schedule's backward goes through autograd.grad, which the steps probe does not see."""
        self.context.call(Probe.on_backward, outputs, self.recorder.here())
        yield None


def _stages(schedule: Any) -> list[Any]:
    return getattr(schedule, "_stages", None) or [schedule._stage]


def _index(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return args[0] if args else kwargs.get("fwd_chunk_id", kwargs.get("bwd_chunk_id", 0))
