"""Records a rank's forwards, backwards, optimizer steps and spans, and calls the other probes' hooks for them."""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.modules import module as nn_module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from distdebug.probes import spans
from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.frames import variables
from distdebug.probes.patches import uncompiled
from distdebug.probes.pauses import Pauses
from distdebug.probes.tensors import in_backward
from distdebug.recording import events as ev
from distdebug.text.words import printable, shorten


class _Nesting(threading.local):
    outermost: int | None = None
    """The id of the module that the user's code called, while it runs."""
    listeners: Sequence[tuple[Probe, Any]] = ()
    """Those of `on_inner_output`, looked up once for each forward."""
    handling: BaseException | None = None
    backward = False


class Steps(Probe):
    name = "steps"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.joined = False
        """Whether the rank is inside `join()`, where ranks may take different numbers of steps."""
        self._nesting = _Nesting()
        self._optimizer_began = 0.0

    def install(self) -> None:
        before, after = self._module_hooks()
        # Global hooks leave no trace on the user's models, which may be copied or pickled.
        for handle in (
            nn_module.register_module_forward_pre_hook(before),
            nn_module.register_module_forward_hook(after, always_call=True),
            register_optimizer_step_pre_hook(self.guarded(self._before_optimizer)),
            register_optimizer_step_post_hook(self.guarded(self._after_optimizer)),
        ):
            self.patches.callback(handle.remove)
        # torch.compile warns that global hooks fire twice; these count only the outermost call.
        warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global")
        self.patches.replace(spans, "recorder", self._span)
        self.observe(torch.autograd, "backward", self._backward)

    def _module_hooks(self) -> tuple[Callable[..., None], Callable[..., None]]:
        """Make the hooks that run around every module. They do as little as can be for a submodule."""
        nesting = self._nesting
        begin, end = self.guarded(self._before_forward), self.guarded(self._after_forward)

        def before(module: Any, args: Any) -> None:
            if not is_dynamo_compiling() and nesting.outermost is None:
                begin(module, args)

        def after(module: Any, _args: Any, output: Any) -> None:
            if is_dynamo_compiling() or (outermost := nesting.outermost) is None:
                return
            if outermost == id(module):
                end(module, output)
                return
            for probe, method in nesting.listeners:
                try:
                    method(probe, module, output)
                except Exception as error:
                    probe.turn_off(error)

        return uncompiled(before), uncompiled(after)

    def on_recovery(self) -> list[str]:
        self._nesting.outermost, self.joined = None, False  # an interrupt skips the hook that ends a forward
        return []

    def record(self, kind: ev.StepKind, name: str = "", since: float = 0.0) -> int:
        """Record a step, and return its site."""
        site = self.recorder.here()
        self.recorder.write(ev.Step(kind, site, name, join=self.joined, since=since))
        return site

    def record_error(self, where: Literal["forward", "backward", "DataLoader"], error: BaseException) -> None:
        self.recorder.write(ev.Raised(where, self.recorder.error(error, callers=True)))

    def _before_forward(self, module: Any, args: Any) -> None:
        if in_backward():
            self.context.call(Probe.on_recompute, module)
            return
        is_model = module._modules or module._parameters or any(b is not None for b in module._buffers.values())
        if not is_model or torch.jit.is_tracing():
            return
        self._nesting.outermost, self._nesting.handling = id(module), sys.exc_info()[1]
        self._nesting.listeners = self.context.listeners(Probe.on_inner_output)
        frames = self.recorder.frames(sys._getframe(3))
        model = self.context.models.register(module, frames)
        site, no_sync = self.recorder.site(frames).id, model.wrapper.no_sync(model.wrapper_module())
        step = ev.Step("forward", site, model.name, model.wrapper.kind, torch.is_grad_enabled(), no_sync, self.joined)
        self.recorder.write(step)
        # A global hook is not given the keyword arguments, but its caller has them.
        self.context.call(Probe.on_forward, Forward(module, model, step, args, variables(frames[0]).get("kwargs", {})))

    def _after_forward(self, module: Any, output: Any) -> None:
        self.context.call(Probe.on_output, module, output)
        error, earlier = sys.exc_info()[1], self._nesting.handling
        self._nesting.outermost = self._nesting.handling = None
        self.recorder.write(ev.Ended("forward"))
        if error is not None and error is not earlier:
            self.record_error("forward", error)

    def _backward(self, tensors: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
        # It is called again by reentrant checkpointing, and by a torch function mode.
        if self._nesting.backward or in_backward():
            return
        self.context.call(Probe.on_backward, tensors, self.record("backward"))
        self._nesting.backward = True
        try:
            _, error = yield None
        finally:
            self._nesting.backward = False
        if isinstance(error, Exception):
            self.record_error("backward", error)
        self.recorder.write(ev.Ended("backward"))
        if error is None:
            self.context.call(Probe.on_backward_end)

    def _before_optimizer(self, optimizer: Any, *_: Any) -> None:
        self._optimizer_began = time.time()
        self.context.call(Probe.on_optimizer_start, optimizer)

    def _after_optimizer(self, optimizer: Any, *_: Any) -> None:
        self.record("optimizer", since=self._optimizer_began)
        self.context.call(Probe.on_optimizer_end, optimizer)
        self.context.get(Pauses).reach("optimizer", "the optimizer has stepped")

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        if is_compiling() or not self.recorder.active:
            yield
            return
        self.record("span", printable(shorten(name, 100)))
        try:
            yield
        finally:
            self.recorder.write(ev.Ended("span"))
