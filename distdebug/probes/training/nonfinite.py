"""Finds where a NaN or Inf began. It is recorded only if it reaches the weights, since a program may handle it."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from msgspec.structs import replace
from torch.compiler import is_compiling

from distdebug.probes import inventory
from distdebug.probes.base import Context, Forward, Probe
from distdebug.probes.microbatch import CurrentMicrobatch
from distdebug.probes.tensors import in_backward, is_capturing, plain, plain_total, tensors_in, total, unobserved
from distdebug.probes.training.parameters import Parameters, of_optimizer
from distdebug.probes.training.readings import Readings
from distdebug.probes.training.replicas import Replicas
from distdebug.probes.wrappers import plain_path, unwrapped
from distdebug.recording import events as ev
from distdebug.text.words import unit_name

_MOST_OUTPUTS = 4096
_GRADIENT_SAMPLE = 4096
"""How many elements of each reduction are read. A NaN seldom stays in one: it fills rows, and all the layers before."""
_SAMPLED_PARAMETERS = 4
"""If nothing reduces the gradients, those of the first few parameters are read. The backward comes to them last."""


@dataclass
class _Trail:
    """What went through the forwards that a backward belongs to."""

    inputs: deque[tuple[str, Any]] = field(default_factory=lambda: deque(maxlen=64))
    outputs: deque[tuple[int, Any]] = field(default_factory=lambda: deque(maxlen=_MOST_OUTPUTS))
    """Each module's id, with the sum of its output or a weak reference to that."""
    is_exchanged: bool = False
    """Whether the ranks passed activations to each other, as they do under tensor parallelism."""


class NonFinite(Probe):
    name = "NaN"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parameters = context.get(Parameters)
        self._readings = context.get(Readings)
        self._every_step = context.settings.silent_checks == "every-step"
        self._pipeline = context.get(CurrentMicrobatch)
        self._trails: dict[ev.Microbatch | None, _Trail] = defaultdict(_Trail)
        """A pipeline has several microbatches between their forward and their backward at once."""
        self.on_run_start(0)

    def on_run_start(self, run: int) -> None:
        self._suspect: ev.NonFinite | None = None
        """The first NaN or Inf since the weights were last known to be finite."""
        self._found = self._harmless = self._reducing = self._reduced = False
        self._forward: int | None = None
        self._backward = (0, 0)
        """The latest backward's site and optimizer step."""
        self._moment = (0, 0)

    def on_forward(self, forward: Forward) -> None:
        if forward.step.grad and not self._found and not is_capturing():
            self._forward = forward.step.site
            inputs = [(it.path, weakref.ref(it.tensor)) for it in forward.inputs if type(it.tensor) is torch.Tensor]
            self._trails[self._pipeline.running].inputs += inputs

    def on_inner_output(self, module: Any, output: Any) -> None:
        """A weak reference costs next to nothing, and autograd keeps most outputs alive until the backward."""
        if self._every_step:
            if not is_compiling():
                self.on_output(module, output)
        elif type(output) is torch.Tensor and not self._found and torch.is_grad_enabled():
            self._trails[self._pipeline.running].outputs.append((id(module), weakref.ref(output)))

    def on_output(self, module: Any, output: Any) -> None:
        if not self._found and torch.is_grad_enabled() and not is_capturing():
            with unobserved():
                # An output that cannot be read yet, such as a functional collective's, may be by the backward.
                outputs = inventory.tensors(output, most=8)
                kept = [weakref.ref(it) if _is_unread(it) else total(it) for it in outputs]
            self._trails[self._pipeline.running].outputs += [(id(module), it) for it in kept if it is not None]

    def on_backward(self, losses: Any, site: int) -> None:
        if is_capturing():
            return
        if self._harmless:
            self._suspect, self._harmless = None, False
        step = self.context.get(Replicas).steps + 1
        self._moment = (self._moment[0] + 1 if self._backward[1] == step else 0, 0)
        self._backward, self._reducing = (site, step), True
        running = self._pipeline.running
        forward = running and replace(running, direction="forward")
        trail = self._trails.pop(forward, None) or _Trail()
        if not self._found:
            with unobserved():
                sums = list(map(total, inventory.tensors(losses)))
                received = list(map(self._sample, map(plain, self._pipeline.received)))
                if self._are_finite(sums + received):
                    return
            self._watch(sums, lambda suspect: self._search_forward(suspect, trail), microbatch=forward)
            if received:
                self._watch(received, where="gradient", microbatch=running)

    def on_op(self, call: ev.Call, tensors: Any) -> None:
        """Look at gradients on their way into a reduction, before other ranks' values are mixed in."""
        if call.module and not in_backward():
            self._trails[self._pipeline.running].is_exchanged = True
            return
        if not (self._reducing and call.reduce) or is_capturing():
            return
        for tensor in tensors_in(tensors):
            with unobserved():
                if (gradient := plain(tensor)) is None:
                    continue
                self._moment = (self._moment[0], self._moment[1] + 1)
                is_metric = call.is_direct and gradient.numel() <= 8
                self._reduced |= not (is_metric or call.module)
                if self._found or self._suspect or is_metric or self._are_finite(sample := [self._sample(gradient)]):
                    continue
            self._watch(sample, lambda suspect: self._search_gradients(suspect, call.unit), "gradient")

    def _are_finite(self, sums: list[Any]) -> bool:
        """Whether that is known now. A GPU's answer has to be awaited with `_watch`."""
        return self._readings.is_at_hand(sums) and all(it is None or math.isfinite(it.tolist()) for it in sums)

    def _sample(self, gradient: Any) -> Any:
        if gradient is None or not gradient.is_contiguous():
            return None
        stride = 1 if self._every_step else gradient.numel() // _GRADIENT_SAMPLE | 1
        return plain_total(gradient.as_strided((gradient.numel() // stride,), (stride,)))

    def _watch(
        self,
        sums: list[Any],
        search: Callable[[ev.NonFinite], ev.NonFinite] = lambda suspect: suspect,
        where: Literal["unknown", "gradient"] = "unknown",
        microbatch: ev.Microbatch | None = None,
    ) -> None:
        facts, forward, in_time = (*self._backward, self._moment), self._forward, True

        def receive(numbers: list[float]) -> None:
            if value := _kind(numbers):
                suspect = ev.NonFinite(*facts, value, where, forward=forward, microbatch=microbatch)
                # A rank with several stages comes to the backward of its last one first.
                if self._suspect is None or suspect.flow_order < self._suspect.flow_order:
                    self._suspect = search(suspect) if in_time else suspect

        # A GPU answers after the evidence is gone, unless it is waited for.
        if self._every_step:
            with unobserved():
                receive([each.item() for each in sums if each is not None])
        else:
            self._readings.scalars(sums, receive)
        in_time = False

    def _search_forward(self, suspect: ev.NonFinite, trail: _Trail) -> ev.NonFinite:
        with unobserved():
            weights = [
                each for each in self._parameters.optimized() if (it := total(each)) is not None and _is_harm(it.item())
            ]
        if trail.is_exchanged:
            suspect = replace(suspect, position=0)
        if found := _first(zip(self._parameters.names(weights), weights, strict=True)):
            return replace(suspect, where="weights", name=found[0], value=found[1], float16=_has_float16(weights))
        if found := _first((name, _tensor(kept)) for name, kept in trail.inputs):
            return replace(suspect, where="input", name=found[0], value=found[1])
        outputs = [(module, _tensor(kept)) for module, kept in trail.outputs]
        last = [output for output in outputs if output[0] == outputs[-1][0]]
        is_finite = bool(last) and not _first(last) and last[-1][1] is not None
        # Masks make -inf on purpose, so a NaN counts first.
        if is_finite or not (culprit := _first(outputs, only="NaN") or (_first(last) and _first(outputs))):
            position = len(outputs) + 1 if trail.is_exchanged else None
            return replace(suspect, where="loss" if is_finite else "unknown", position=position)
        module, value = culprit
        index = next(index for index, output in enumerate(outputs) if output[0] == module)
        float16 = _has_float16(each[-1] for each in (*outputs, *self._parameters.named()))
        exact = index == 0 or outputs[index - 1][1] is not None
        suspect = replace(suspect, position=index + 1 if trail.is_exchanged else None)
        return replace(suspect, where="module", name=self._name_of(module), value=value, exact=exact, float16=float16)

    def _search_gradients(self, suspect: ev.NonFinite, unit: str) -> ev.NonFinite:
        # The backward runs from the last layer to the first.
        gradients = [(path, each.grad) for _, path, each in self._parameters.named() if each.is_leaf and not unit]
        return replace(suspect, name=unit_name(unit) or (_first(reversed(gradients)) or ("",))[0])

    def _name_of(self, module: int) -> str:
        for name, model in self._parameters.models():
            for path, part in (*unwrapped(model).named_modules(), ("", model)):
                if id(part) == module:
                    return plain_path(path) or name
        return ""

    def on_optimizer_end(self, optimizer: Any) -> None:
        if in_backward() or is_capturing():
            return
        if self._reducing and not (self._reduced or self._found or self._suspect):
            self._watch_unreduced(optimizer)
        self._reducing = self._reduced = False
        suspect = self._suspect
        if suspect is None or self._found:
            return
        weights = self._parameters.optimized()
        names = self._parameters.names(weights)

        def receive(numbers: list[float]) -> None:
            harmed = [name for name, number in zip(names, numbers, strict=True) if _is_harm(number)]
            self._harmless = not harmed
            if harmed and not self._found:
                self._found = True
                self.recorder.write(replace(suspect, parameter=harmed[0], t=ev.Event().t))

        with unobserved():
            sums = list(map(total, weights))
        self._readings.scalars(sums, receive)

    def _watch_unreduced(self, optimizer: Any) -> None:
        """Look at gradients that no reduction has shown, as under tensor or pipeline parallelism alone."""
        parameters = (it for it in of_optimizer(optimizer) if it.is_leaf and it.grad is not None)
        with unobserved():
            chosen = islice(parameters, None if self._every_step else _SAMPLED_PARAMETERS)
            if self._are_finite(samples := [self._sample(plain(each.grad)) for each in chosen]):
                return
        self._moment = (self._moment[0], self._moment[1] + 1)
        self._watch(samples, lambda suspect: replace(self._search_gradients(suspect, ""), reduced=False), "gradient")


def _is_unread(output: Any) -> bool:
    return type(output) is not torch.Tensor and output.is_floating_point() and plain(output) is None


def _tensor(kept: Any) -> Any:
    if not isinstance(kept, weakref.ref):
        return kept
    if (tensor := kept()) is None:
        return None
    tensor._fix_weakref()  # as torch's TensorWeakRef does, which is slower to make
    return plain(tensor.elem if getattr(tensor, "completed", False) else tensor)  # an AsyncCollectiveTensor


def _is_harm(summed: float) -> bool:
    """A weight may hold -inf on purpose, as a CRF's forbidden transitions do. A real one soon turns into NaN."""
    return math.isnan(summed) or summed == math.inf


def _has_float16(tensors: Iterable[Any]) -> bool:
    return any(tensor is not None and tensor.dtype is torch.float16 for tensor in tensors)


def _kind(numbers: list[float]) -> Literal["NaN", "Inf"] | None:
    return "NaN" if any(map(math.isnan, numbers)) else "Inf" if any(map(math.isinf, numbers)) else None


def _first(named: Iterable[tuple[Any, Any]], only: str = "") -> tuple[Any, Literal["NaN", "Inf"]] | None:
    """Return the name of the first tensor that is not finite, and what is in it."""
    with unobserved():
        for name, tensor in named:
            tensor = plain(tensor)
            if tensor is not None and tensor.is_floating_point() and not tensor.isfinite().all():
                value: Literal["NaN", "Inf"] = "NaN" if tensor.isnan().any() else "Inf"
                if only in ("", value):
                    return name, value
    return None
