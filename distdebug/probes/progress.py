"""Records a rank's batches, forwards, backwards and optimizer steps, and the exceptions that leave them."""

import itertools
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch.distributed.algorithms.join import Join
from torch.nn.modules import module as nn_module
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from distdebug.probes import spans
from distdebug.probes.collectives import Collectives
from distdebug.probes.flights import Flights
from distdebug.probes.frames import variables
from distdebug.probes.models import Known, Models, parameters_named_in
from distdebug.probes.patches import Patches, uncompiled
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev
from distdebug.recording.purposes import DDP_GRADIENTS
from distdebug.text.words import printable, shorten


class _Nesting(threading.local):
    outermost: int | None = None
    """The id of the module that the user's code called, while it runs."""
    handling: BaseException | None = None
    in_backward = False


class Progress:
    def __init__(self, recorder: Recorder, flights: Flights, collectives: Collectives, models: Models) -> None:
        self._recorder = recorder
        self._flights = flights
        self._collectives = collectives
        self._models = models
        # For other probes, which share these hooks.
        self.on_forward: list[Callable[[Any, Known, tuple[Any, ...], dict[str, Any]], None]] = []
        self.on_recompute: list[Callable[[Any], None]] = []
        self.on_output: list[Callable[[Any, Any, bool], None]] = []
        self.on_backward: list[Callable[[Any, int], None]] = []
        self.on_optimizer_start: list[Callable[[Any], None]] = []
        self.on_optimizer: list[Callable[[Any], None]] = []
        self.on_loader: list[Callable[[Any, str], None]] = []
        self.forward = ev.Step("forward", 0)
        """The latest."""
        self._nesting = _Nesting()
        self._passes = itertools.count(1)
        self._joined = False
        self._expects_reduction = False
        self._usual_buckets = 1
        self._optimizer_began = 0.0

    def install(self, patches: Patches) -> None:
        # Global hooks leave no trace on the user's models, which may be copied or pickled.
        handles = (
            nn_module.register_module_forward_pre_hook(uncompiled(self._before_forward)),
            nn_module.register_module_forward_hook(uncompiled(self._after_forward), always_call=True),
            register_optimizer_step_pre_hook(uncompiled(self._before_optimizer)),
            register_optimizer_step_post_hook(uncompiled(self._after_optimizer)),
        )
        for handle in handles:
            patches.callback(handle.remove)
        # torch.compile warns that global hooks fire twice; these count only the outermost call.
        warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global")
        patches.replace(spans, "recorder", self._span)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(_BaseDataLoaderIter, "__next__", self._next_batch)
        patches.wrap(Join, "__enter__", self._enter_join)
        patches.wrap(Join, "__exit__", self._exit_join)

    def reset(self) -> None:
        """An interrupt skips the hook that ends a forward."""
        self._nesting.outermost = None
        self._joined = self._expects_reduction = False

    def _step(self, kind: ev.StepKind, name: str = "", since: float = 0.0) -> int:
        """Returns its site."""
        site = self._recorder.here()
        self._recorder.write(ev.Step(kind, site, name, join=self._joined, since=since))
        return site

    def _tell(self, listeners: list[Any], *args: Any) -> None:
        for listener in listeners:
            self._recorder.harmless(listener, *args)

    def _raised(self, where: Literal["forward", "backward", "DataLoader"], error: BaseException) -> None:
        self._recorder.write(ev.Raised(where, self._recorder.error(error, callers=True)))

    def _before_forward(self, module: Any, args: Any) -> None:
        if torch.compiler.is_compiling() or self._nesting.outermost is not None:
            return
        if recomputing := torch._C._current_graph_task_id() != -1:
            for recomputed in self.on_recompute:
                recomputed(module)
        is_model = module._modules or module._parameters or any(b is not None for b in module._buffers.values())
        if recomputing or not is_model or torch.jit.is_tracing() or not self._recorder.active:
            return
        self._nesting.outermost, self._nesting.handling = id(module), sys.exc_info()[1]
        frames = self._recorder.frames(sys._getframe(1))
        known = self._models.meet(module, frames)
        grad, no_sync = torch.is_grad_enabled(), False
        if known.ddp and (ddp := known.ddp()) is not None:
            no_sync = not ddp.require_backward_grad_sync
            self._models.latest_ddp = known.ddp
            self._expects_reduction |= grad and not no_sync
        elif known.wrapper == "FSDP":
            no_sync = not vars(module).get("_sync_gradients", True)
        site = self._recorder.site(frames).id
        self.forward = ev.Step("forward", site, known.name, known.wrapper, grad, no_sync, self._joined)
        self._recorder.write(self.forward)
        # A global hook is not given the keyword arguments, but its caller has them.
        self._tell(self.on_forward, module, known, args, variables(frames[0]).get("kwargs", {}))

    def _after_forward(self, module: Any, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or (outermost := self._nesting.outermost) is None:
            return
        self._tell(self.on_output, module, output, outermost == id(module))
        if outermost != id(module):
            return
        error, earlier = sys.exc_info()[1], self._nesting.handling
        self._nesting.outermost = self._nesting.handling = None
        self._recorder.write(ev.Ended("forward"))
        if error is not None and error is not earlier:
            self._raised("forward", error)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._recorder.active:
            return original(*args, **kwargs)
        # Called again by reentrant checkpointing, and by a torch function mode.
        if self._nesting.in_backward or torch._C._current_graph_task_id() != -1:
            return original(*args, **kwargs)
        self._tell(self.on_backward, args[0] if args else kwargs.get("tensors"), self._step("backward"))
        before = self._collectives.issued[DDP_GRADIENTS]
        self._nesting.in_backward = True
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            self._raised("backward", error)
            raise
        finally:
            self._nesting.in_backward = False
            self._recorder.write(ev.Ended("backward"))
        self._flights.sweep(devices=False)
        if self._expects_reduction:
            self._check_reduction(self._collectives.issued[DDP_GRADIENTS] - before)
        return result

    def _check_reduction(self, buckets: int) -> None:
        """DDP complains of unused parameters only at the next forward, which a hung job never reaches."""
        self._expects_reduction = False
        ddp = self._models.latest_ddp() if self._models.latest_ddp else None
        if buckets < self._usual_buckets and ddp is not None:
            try:
                ddp.reducer._check_reducer_finalized()
            except RuntimeError as error:
                self._recorder.write(ev.UnusedParameters(parameters_named_in(str(error), ddp) or ("some parameters",)))
            else:
                if buckets == 0:
                    self._recorder.write(ev.UnusedParameters(()))
        self._usual_buckets = max(buckets, 1)

    def _before_optimizer(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._recorder.active:
            self._optimizer_began = time.time()
            self._tell(self.on_optimizer_start, optimizer)

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        if torch.compiler.is_compiling() or not self._recorder.active:
            yield
            return
        self._step("span", printable(shorten(name, 100)))
        try:
            yield
        finally:
            self._recorder.write(ev.Ended("span"))

    def _after_optimizer(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._recorder.active:
            self._step("optimizer", since=self._optimizer_began)
            self._tell(self.on_optimizer, optimizer)

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        if not self._recorder.active:
            return original(iterator)
        if iterator._num_yielded == 0 or not hasattr(iterator, "_distdebug_pass"):
            iterator._distdebug_pass = str(next(self._passes))
            self._step("loader", iterator._distdebug_pass)
            self._tell(self.on_loader, iterator, iterator._distdebug_pass)
        since = time.time()
        try:
            batch = original(iterator)
        except StopIteration:
            self._step("exhausted", iterator._distdebug_pass)
            raise
        except Exception as error:
            self._raised("DataLoader", error)
            raise
        self._step("batch", iterator._distdebug_pass, since)
        return batch

    def _enter_join(self, original: Callable[..., Any], join: Any) -> Any:
        self._joined = join._enable
        return original(join)

    def _exit_join(self, original: Callable[..., Any], *args: Any) -> Any:
        try:
            return original(*args)
        finally:
            self._joined = False
