"""Follows a rank through its first optimizer steps, writes them down, and then stops it."""

import math
import sys
import threading
from collections import Counter
from functools import partial
from numbers import Real
from typing import Any, Literal, NoReturn

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn import functional
from torch.nn.utils import clip_grad
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distdebug.probes import inventory
from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.frames import is_from_signal_handler, outwards, position
from distdebug.probes.origins import storage
from distdebug.probes.sharding import axes_in
from distdebug.probes.tensors import HALVES, in_backward, plain, unobserved
from distdebug.probes.training import optimizer_calls
from distdebug.rank.verify import losses, randomness
from distdebug.rank.verify.blobs import Blobs, CannotCompareError, digest, on_cpu, raw
from distdebug.rank.verify.feeds import Feeds
from distdebug.rank.verify.files import Checkpoints
from distdebug.rank.verify.slots import Slot, Slots, local, squared_norm
from distdebug.recording import events as ev
from distdebug.recording import traces
from distdebug.text.words import printable

_MOST_BACKWARDS = 1024
"""A program that runs so many with no optimizer step has no optimizer of torch's."""
_MOST_STEPS_EACH = 8
"""How many times an optimizer may step for each step of the slowest, as a GAN's critic does."""
_EDITS = ("mul_", "div_", "clamp_", "__imul__", "__itruediv__")
_LIBRARIES = {"transformers.trainer", "accelerate.scheduler"}


class Tracer(Probe):
    """Runs in the job's ranks. It has no `name`, so it is installed only when `verify` asks."""

    def __init__(self, context: Context, plan: traces.Plan) -> None:
        super().__init__(context)
        self.plan = plan
        self.scratch = traces.scratch_in(context.settings.folder.path)
        self.blobs = Blobs(plan.job or self.scratch)
        self.trace = traces.Trace()
        self.step = traces.Step()
        self.slots = Slots()
        self.feeds = Feeds(self.recorder, self.blobs, self.trace, self.turn_off)
        self._checkpoints = Checkpoints(self.scratch, plan.started, self.trace.overwritten, partial(self.stop, "save"))
        self._determinism = randomness.Determinism(self.trace.turned_off)
        self._optimizers: list[Any] = []
        self._counts: Counter[int] = Counter()
        self._stepping: Any = None
        self._first_model: Any = None
        self._started: set[str] = set()
        self._norms: dict[str, float] = {}
        self._clipped: dict[str, float] = {}
        self._loss_line: ev.Frame | None = None
        self._is_after_backward = False
        self._is_clipping = False

    def install(self) -> None:
        self.scratch.mkdir(exist_ok=True)
        randomness.seed(self.recorder.rank)
        self._determinism.install(self.patches)
        self.feeds.install(self.patches)
        self._checkpoints.install(self.patches)
        register_optimizer_step_pre_hook(self._before_optimizer)
        register_optimizer_step_post_hook(self.guarded(self._after_optimizer))
        self.observe(clip_grad, "_clip_grads_with_norm_", self._clip)
        self.observe(FullyShardedDataParallel, "clip_grad_norm_", self._clip)
        self.observe(LRScheduler, "step", self._schedule)
        self.observe(torch.optim.Optimizer, "zero_grad", self._clear)
        self.observe(torch.nn.Module, "zero_grad", self._clear)
        self.observe(torch.nn.parallel.DistributedDataParallel, "register_comm_hook", self._change_reduction)
        self.observe(FSDPModule, "set_gradient_divide_factor", self._change_reduction)
        for name in losses.ARITHMETIC:
            self.observe(torch.Tensor, name, self._arithmetic)
        for name in _EDITS:
            self.observe(torch.Tensor, name, self._edit)
        for name in dir(functional):
            if name.endswith("_loss") or "cross_entropy" in name:
                self.observe(functional, name, self._loss)
        self.context.set_probes([*self.context.probes, self])
        self.guarded(self._write)()

    # What the job and the reference do differently

    def begin(self, slot: Slot) -> None:
        """A step is about to use a parameter or a buffer."""
        self.step.state[slot.name] = slot.save(self.blobs, slot.weights())

    def before_update(self, optimizer: Any, slots: list[Slot]) -> None:
        for slot in slots:
            parameter = self.step.parameters[slot.name]
            parameter.weights = slot.save(self.blobs, slot.weights())
            parameter.gradient = slot.save(self.blobs, slot.gradient())

    def after_update(self, optimizer: Any, slots: list[Slot]) -> None:
        for slot in slots:
            self.step.parameters[slot.name].stepped = slot.save(self.blobs, slot.weights())

    def is_done(self) -> bool:
        counts = self._counts.values()
        return min(counts) >= self.plan.steps or max(counts) >= self.plan.steps * _MOST_STEPS_EACH

    # Forward and backward

    def on_forward(self, forward: Forward) -> None:
        if self._stepping is not None and self.step.parameters:  # a closure's later runs
            return
        self._determinism.before_forward()
        known = len(self.slots.models)
        for slot in self.slots.of_model(forward.module, forward.model.name):
            if slot.name not in self._started:
                self._started.add(slot.name)
                self.begin(slot)
        if len(self.slots.models) > known:
            split = {key for key, axes in axes_in(forward.module).items() if any(map(_is_tensor_parallel, axes))}
            self.trace.sharded += [slot.name for slot in self.slots if id(slot.tensor) in split]
        if not forward.step.grad:
            return
        self.feeds.is_training, self._is_after_backward = True, False
        self._first_model = self._first_model or id(forward.module)
        if self._first_model == id(forward.module):
            self._note_draws("forward" if len(self.step.inputs) > len(self.step.losses) else "inputs")
            self.mark("forward")
            tensors = inventory.tensors((forward.args, forward.kwargs))
            self.step.inputs.append([_sums(it) for tensor in tensors if (it := plain(local(tensor))) is not None])

    def on_output(self, module: Any, output: Any) -> None:
        self.step.low_precision |= getattr(output, "dtype", None) in HALVES

    on_inner_output = on_output

    def on_op(self, call: ev.Call, tensors: Any) -> None:
        self.step.low_precision |= call.dtype in ("float16", "bfloat16")
        if call.is_direct and self.feeds.is_training and math.prod(map(math.prod, call.shapes)) > 1:
            self.mark("reduce" if self._is_after_backward else "exchange")

    def on_backward(self, tensors: Any, site: int) -> None:
        self._checkpoints.is_training = self.feeds.is_training = True
        if len(self.step.losses) >= _MOST_BACKWARDS:
            self.stop("no step")
        self._note_draws("forward")
        self._note_libraries()
        if line := self.step.lines.get("clip"):
            self.step.lines["early clip"] = line
        self.step.rng = randomness.rng_state()
        loss = tensors[0] if isinstance(tensors, (list, tuple)) else tensors
        try:
            self.step.losses.append(losses.describe(loss, self.line(), self._loss_line))
        except RuntimeError:  # the graph is not one that may be read twice
            self.step.losses.append(losses.describe(loss.detach(), self.line(), self._loss_line))

    def on_backward_end(self) -> None:
        self._norms, self._is_after_backward = self._measure(), True

    def _note_draws(self, where: Literal["inputs", "forward"]) -> None:
        # The inputs show whether the ranks' draws were put together in the right order. Nothing does for later draws.
        drew = self.feeds.take_drew() or (self.feeds.joined and where == "forward")
        self.feeds.joined = False
        if drew and self.step.random != "forward":
            self.step.random = where

    def _loss(self, *_args: Any, **_kwargs: Any) -> Observation:
        self._loss_line = self.line() if torch.is_grad_enabled() else self._loss_line
        yield from self._arithmetic()

    def _arithmetic(self, *operands: Any, **_kwargs: Any) -> Observation:
        result, _ = yield None
        if losses.is_scalar_loss(result):
            losses.tag(result, self.line(), operands)

    def _change_reduction(self, *_args: Any, **_kwargs: Any) -> Observation:
        self.trace.reduction = self.line()
        yield None

    def _note_libraries(self) -> None:
        self.step.libraries |= _LIBRARIES & _calling_modules()

    # Between the backward and the step

    def _measure(self) -> dict[str, float]:
        return {slot.name: squared_norm(slot.gradient()) for slot in self.slots if slot.tensor.requires_grad}

    def _clip(self, *_args: Any, **_kwargs: Any) -> Observation:
        if self._is_clipping:  # in a world of one, FSDP1 leaves it to torch's function
            return
        before, self._is_clipping = self._measure(), True
        self.mark("clip")
        yield None
        self._is_clipping = False
        for name, norm in self._measure().items():
            self._clipped[name] = self._clipped.get(name, 1.0) * (math.sqrt(norm / before[name]) if before[name] else 1)

    def _edit(self, tensor: Any, *_args: Any, **_kwargs: Any) -> Observation:
        if self._is_after_backward and "edit" not in self.step.lines:
            gradients = (slot.gradient() for slot in self.slots)
            if any(each is not None and storage(each) is storage(tensor) for each in gradients):
                self.mark("edit")
        yield None

    def _clear(self, owner: Any, *_args: Any, **_kwargs: Any) -> Observation:
        if self.step.losses and any(self._measure().values()):
            line = self.line()
            yield None
            if not any(self._measure().values()):
                self.step.cleared[len(self.step.losses)] = line

    def _schedule(self, scheduler: Any, *_args: Any, **_kwargs: Any) -> Observation:
        if self.trace.steps:
            self.step.scheduler_steps += 1
            self.mark("schedule")
            self._note_libraries()
        elif line := self.line():
            self.trace.scheduler = line
        yield None

    # The step

    def _before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if self._stepping is not None or not self.recorder.active:  # ZeRO steps an inner optimizer
            return None
        if optimizer_calls.is_making_state():
            return None
        if in_backward():
            self.turn_off(CannotCompareError("the optimizer steps inside the backward"))
        self._stepping, begin = optimizer, self.guarded(self._begin_update)
        closure = kwargs.get("closure") or next(filter(callable, args[1:]), None)
        if closure is None:
            return begin(optimizer)

        def run_closure() -> Any:
            loss = closure()
            if not self.step.parameters:
                begin(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": run_closure}

    def _begin_update(self, optimizer: Any) -> None:
        step, self._is_after_backward = self.step, False
        self._optimizers += [] if optimizer in self._optimizers else [optimizer]
        step.optimizer, step.kind = self._optimizers.index(optimizer), type(optimizer).__name__
        step.number = self._counts[step.optimizer] + 1
        step.settings = [_settings(optimizer, group) for group in optimizer.param_groups]
        step.fetched, self.feeds.fetched = self.feeds.fetched, 0
        self.mark("step")
        for group, slot in self._trained(optimizer):
            norm, size = squared_norm(slot.gradient()), local(slot.weights()).numel()
            before, clipped = self._norms.get(slot.name, norm), self._clipped.get(slot.name, 1.0)
            step.parameters[slot.name] = traces.Parameter(group, size, before, norm, clipped)
            step.low_precision |= slot.tensor.dtype in HALVES
        self.before_update(optimizer, [slot for _, slot in self._trained(optimizer)])

    def _trained(self, optimizer: Any) -> list[tuple[int, Slot]]:
        slots = self.slots.of_optimizer(optimizer, self.step.optimizer)
        return [(group, slot) for group, slot in slots if slot.tensor.requires_grad]

    def _after_optimizer(self, optimizer: Any, *_args: Any) -> None:
        if self._stepping is not optimizer or sum(it is optimizer for it in optimizer_calls.stepping()) > 1:
            return
        self.after_update(optimizer, [slot for _, slot in self._trained(optimizer)])
        self._counts[self.step.optimizer] += 1
        self.trace.steps.append(self.step)
        self.step, self._stepping, self._first_model = traces.Step(), None, None
        self._started.clear()
        self._clipped = {name: it for name, it in self._clipped.items() if name not in self.trace.steps[-1].parameters}
        if self.is_done():
            self.stop("done")
        self._write()

    # Ending

    def line(self) -> ev.Frame | None:
        frame = next(filter(self.recorder.files.is_users_frame, outwards(sys._getframe(1))), None)
        return self.recorder.stack([position(frame)])[-1] if frame else None

    def mark(self, what: str) -> None:
        if what not in self.step.lines and (line := self.line()):
            self.step.lines[what] = line

    def turn_off(self, error: Exception) -> NoReturn:
        if is_from_signal_handler(error):  # such as the death of a DataLoader worker, which is the job's failure
            raise error
        is_ours = not isinstance(error, CannotCompareError)
        cause = f"distdebug could not follow the step ({type(error).__name__}: {error})" if is_ours else str(error)
        self.stop("limit", cause)

    def stop(self, cause: Literal["done", "save", "no step", "limit"], detail: str = "") -> NoReturn:
        """Wait for the launcher to end the rank. An exception would run `finally` blocks, which may save."""
        self.trace.ending = traces.Ending(cause, self.line(), printable(detail))
        self._write()
        while True:
            threading.Event().wait()

    def _write(self) -> None:
        trained = {name for step in self.trace.steps for name in step.parameters}
        self.trace.untrained = sum(slot.tensor.requires_grad and slot.name not in trained for slot in self.slots)
        self.trace.models = self.slots.models
        traces.write(self.scratch, self.recorder.rank, self.trace)


def _calling_modules() -> set[str]:
    return {frame.f_globals.get("__name__", "") for frame in outwards(sys._getframe(1))}


def _is_tensor_parallel(axis: Any) -> bool:
    return bool(axis.by == "DTensor" and axis.kind == "shard")


def _settings(optimizer: Any, group: dict[str, Any]) -> dict[str, float]:
    values = {"initial_lr": optimizer.defaults.get("lr"), **group}
    values |= {f"betas[{index}]": beta for index, beta in enumerate(group.get("betas") or ())}
    return {key: float(it) for key, it in values.items() if isinstance(it, Real) or (key == "lr" and it is not None)}


def _sums(tensor: Any) -> traces.Input:
    with unobserved():
        values = on_cpu(tensor).real.double().nan_to_num(0, 0, 0)
        return traces.Input(digest(raw(tensor)), values.numel(), float(values.sum()), float(values.square().sum()))
