"""Takes the fingerprints that `diff` compares, of the updates that `Resumes` chooses."""

import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import dataloader

from distdebug.probes import inventory
from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.c10d.shared_signatures import digest
from distdebug.probes.tensors import HALVES, in_backward, is_capturing, plain, unobserved
from distdebug.probes.training import inputs, optimizer_calls, training_state
from distdebug.probes.training.readings import Readings
from distdebug.probes.training.resumes import Resumes
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev
from distdebug.text.words import printable

_MOST_FORWARDS, _MOST_BATCHES = 256, 2048
"""Of one update. A program that never steps an optimizer then stops paying."""
_MOST_TENSORS, _MOST_PASSES = 16, 4
_NO_SETTINGS = ("params", "param_names", "lr", "initial_lr")


class _Update:
    """What has been seen since the previous update, while the next may be due for a fingerprint."""

    def __init__(self, generators: dict[str, int]) -> None:
        self.event = ev.StepFingerprint(generators_before=generators)
        self.forwards: list[ev.ForwardFingerprint] = []
        self.used: set[int] = set()
        """The positions of the forwards that a backward went through. An evaluation without no_grad is not one."""
        self.called: set[int] = set()
        self.batch: ev.Batch | None = None
        self.batches = self.backwards = 0
        self.running = False
        self.held: list[Any] = []
        """The optimizer's parameters, while it steps."""


class Fingerprints(Probe):
    name = "fingerprints"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._resumes, self._readings = context.get(Resumes), context.get(Readings)
        self._every_step = context.settings.silent_checks == "every-step"
        self._update: _Update | None = None
        self._backwards = self._skipped = self._depth = 0
        self._stepping: int | None = None
        self._steps: dict[int, int] = {}
        self._generators: dict[str, Any] = {}
        self._tables: dict[object, int] = {}
        self._scalers = WeakIdMap[None]()

    def install(self) -> None:
        self._resumes.on_checkpoint = self.guarded(self._after_checkpoint)
        self.observe(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        self.observe(dataloader._BaseDataLoaderIter, "__init__", self._new_pass)
        self.observe(torch.amp.GradScaler, "__init__", self._new_scaler)
        self.observe(torch.amp.GradScaler, "update", self._scaler_updated)

    def _new_scaler(self, scaler: Any, *_args: Any, **_kwargs: Any) -> Observation:
        self._scalers[scaler] = None
        yield None

    def _scaler_updated(self, scaler: Any, *_args: Any, **_kwargs: Any) -> Observation:
        if scaler.is_enabled():
            self._skipped = self._backwards  # none are left if the optimizer has stepped
        yield None

    @property
    def _is_due(self) -> bool:
        return self._resumes.is_due or self._every_step

    def _current(self) -> _Update | None:
        if not (self._is_due or self._resumes.is_alert) or is_capturing():
            return None
        if self._update is None:
            self._update = _Update(training_state.generator_states(self._generators))
        return self._update

    def _after_checkpoint(self, loaded: bool) -> None:
        if loaded and not self._resumes.updates:  # what came before was a warm-up
            self._update, self._backwards, self._skipped = None, 0, 0
        elif not (self._update and self._update.forwards):
            self._current()

    def _new_pass(self, *_args: Any, **_kwargs: Any) -> Observation:
        if (update := self._current()) and len(update.event.passes) < _MOST_PASSES:
            update.event.passes.append((self.recorder.here(), training_state.generator_states({})["torch"]))
        yield None

    def _next_batch(self, iterator: Any) -> Observation:
        if not iterator._num_yielded:
            self._resumes.begin_pass()
        update = self._current()
        if update is None:
            return
        batch, error = yield None
        update.batches, update.batch = update.batches + 1, None
        if error is None and update.batches <= _MOST_BATCHES:
            epoch = getattr(getattr(iterator._index_sampler, "sampler", None), "epoch", None)
            update.batch = ev.Batch(self.recorder.here(), iterator._num_yielded, epoch if type(epoch) is int else None)
            self._checksum(_tensors_in(batch), partial(setattr, update.batch, "checksum"))

    def on_forward(self, forward: Forward) -> None:
        if not forward.step.grad:
            return
        if not self._backwards:
            self._resumes.listen()
        if (update := self._current()) is None or len(update.forwards) >= _MOST_FORWARDS:
            return
        if self._is_due and not update.forwards:
            self._generators = training_state.generators_in(training_state.reachable(self.context))
        training = sum(each.training for each in forward.module.modules())
        states = training_state.generator_states(self._generators)
        update.forwards.append(ev.ForwardFingerprint(forward.step.site, training, states, update.batch))
        update.called.add(id(forward.module))
        update.running = True
        update.event.half |= torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        given = [each for each in inputs.input_tensors(forward) if not each.requires_grad]  # the rest are activations
        self._checksum(given[:_MOST_TENSORS], partial(setattr, update.forwards[-1], "inputs"))

    def on_output(self, module: Any, output: Any) -> None:
        if not ((update := self._update) and update.running):
            return
        update.running, used, position = False, update.used, len(update.forwards) - 1
        leaves = inventory.tensors(output, _MOST_TENSORS)
        update.event.half |= any(each.dtype in HALVES for each in leaves)
        self._checksum(_tensors_in(leaves), partial(setattr, update.forwards[-1], "output"))
        nodes = [each.grad_fn for each in leaves if each.grad_fn is not None]
        for node in nodes:
            node.register_prehook(lambda _: used.add(position))

    def on_backward(self, losses: Any, site: int) -> None:
        self._backwards += 1
        if (update := self._current()) is None:
            return
        event, update.backwards = update.event, update.backwards + 1
        event.backward = site
        if update.backwards <= _MOST_FORWARDS and not any(self.context.models.called()):  # a model with no nn.Module
            states = training_state.generator_states(self._generators)
            update.forwards.append(ev.ForwardFingerprint(site, 0, states, update.batch))
        if update.backwards <= _MOST_FORWARDS:
            if scales := [scale for each in self._scalers if (scale := vars(each).get("_scale")) is not None]:
                self._numbers(scales[:1], event.scales.extend)
            self._numbers([each for each in _tensors_in(losses) if each.numel() == 1], event.losses.extend)

    def on_backward_end(self) -> None:
        if self._stepping is not None and self._update and self._update.held:  # in a closure, as Lightning has
            self._read_gradients(self._update)
            self._update.event.generators = training_state.generator_states(self._generators)

    def on_optimizer_start(self, optimizer: Any) -> None:
        if self._stepping is not None and len(optimizer_calls.stepping()) > 1:
            self._depth += 1
            if self._update and self._update.held:  # ZeRO keeps its state in an inner optimizer
                self._read_state(self._update, optimizer)
            return
        self._stepping = None
        if in_backward() or (not self._backwards and optimizer_calls.is_making_state()):
            return
        self._stepping, self._depth = id(optimizer), 1
        if id(optimizer) not in self._steps:
            weakref.finalize(optimizer, self._steps.pop, id(optimizer))
        self._steps[id(optimizer)] = self._steps.get(id(optimizer), 0) + 1
        self._resumes.listen()
        if self._is_due and (update := self._current()):
            self._before_update(update, optimizer)

    def on_optimizer_end(self, optimizer: Any) -> None:
        self._depth -= 1
        if self._stepping is None or self._depth > 0:
            return
        update, backwards, skipped = self._update, self._backwards, self._skipped
        self._stepping, self._update, self._backwards, self._skipped = None, None, 0, 0
        self._resumes.count_update(backwards)
        if update and update.held:
            event = update.event
            event.site, event.update, event.t = self.recorder.here(), self._resumes.updates, time.time()
            event.missed, event.skipped = backwards - update.backwards, skipped
            if len(update.forwards) < _MOST_FORWARDS:
                event.forwards = [update.forwards[at] for at in sorted(update.used)] or update.forwards

            def write(after: list[int]) -> None:
                event.after = after
                self.recorder.write(event)

            self._readings.checksums(update.held, write)
        self._current()

    def _before_update(self, update: _Update, optimizer: Any) -> None:
        event, found = update.event, training_state.reachable(self.context)
        tracked = training_state.tracked(self.context, found, optimizer, update.called)
        entries = tuple(entry for entry, _ in tracked)
        table = printable(type(optimizer).__name__), entries, self._resumes.loaded_at.get(id(optimizer))
        if table not in self._tables:
            self._tables[table] = self.recorder.new_id()
            self.recorder.write(ev.TrackedTensors(self._tables[table], *table))
        event.tensors, event.step = self._tables[table], self._steps[id(optimizer)]
        event.since_checkpoint = self._resumes.since_checkpoint
        self._generators = training_state.generators_in(found)
        event.generators = training_state.generator_states(self._generators)
        for name, scheduler in training_state.of_type(found, torch.optim.lr_scheduler.LRScheduler).items():
            if type(epoch := vars(scheduler).get("last_epoch")) is int:
                event.schedulers[name] = epoch
        update.held = [tensor for entry, tensor in tracked if entry.group >= 0]
        event.half |= any(each.dtype in HALVES for each in update.held)
        self._readings.checksums([tensor for _, tensor in tracked], event.weights.extend)
        self._read_gradients(update)
        self._read_state(update, optimizer)
        groups = optimizer.param_groups
        self._numbers([group.get("lr") for group in groups], event.rates.extend)
        event.settings = [_settings(group) for group in groups]

    def _read_gradients(self, update: _Update) -> None:
        gradients = [plain(each.grad) for each in update.held]
        readable = [each for each in gradients if each is not None and each.is_floating_point()]
        with unobserved():
            norms = dict(zip(map(id, readable), torch._foreach_norm(readable) if readable else (), strict=True))
        self._readings.checksums(gradients, partial(setattr, update.event, "gradients"))
        self._numbers([norms.get(id(each), 0.0) for each in gradients], partial(setattr, update.event, "norms"))

    def _read_state(self, update: _Update, optimizer: Any) -> None:
        event, states = update.event, [optimizer.state.get(each) or {} for each in update.held]
        for key in dict.fromkeys(key for state in states for key in state if isinstance(key, str)):
            values = [state.get(key) for state in states]
            if any(isinstance(each, torch.Tensor) for each in values):
                self._readings.checksums(values, partial(event.state.__setitem__, printable(key)))
            else:
                event.state[printable(key)] = [
                    digest(it) if isinstance(it, (int, float)) and it else 0 for it in values
                ]
        if counts := [state["step"] for state in states if "step" in state]:
            self._numbers(counts[:1], lambda values: setattr(event, "count", values[0]))

    def _checksum(self, tensors: list[Any], receive: Callable[[int], None]) -> None:
        if tensors:
            inputs.checksum(self._readings, tensors, receive)

    def _numbers(self, values: Sequence[Any], receive: Callable[[list[ev.Reading]], None]) -> None:
        """Read numbers, of which some may be tensors on a GPU."""
        with unobserved():
            tensors = [it.reshape(()) if it is not None and it.numel() == 1 else None for it in map(plain, values)]
        given = [each if isinstance(each, (int, float)) else None for each in values]

        def merge(read: list[Any]) -> None:
            numbers = (float(abs(it) if isinstance(it, complex) else it) for it in read)
            merged = (float(number if known is None else known) for known, number in zip(given, numbers, strict=True))
            receive([each if math.isfinite(each) else None for each in merged])

        self._readings.scalars(tensors, merge)


def _tensors_in(value: Any) -> list[Any]:
    return [each for each in map(plain, inventory.tensors(value, _MOST_TENSORS)) if each is not None]


def _settings(group: dict[str, Any]) -> dict[str, str]:
    def is_plain(values: Iterable[Any]) -> bool:
        return all(isinstance(each, (int, float, type(None))) for each in values)

    options = {key: tuple(it) if type(it) is list else it for key, it in group.items() if key not in _NO_SETTINGS}
    return {str(key): str(it) for key, it in options.items() if is_plain(it if type(it) is tuple else [it])}
