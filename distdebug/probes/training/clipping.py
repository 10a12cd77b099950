"""Finds torch's plain `clip_grad_norm_` on flat shards, of which it can measure only this rank's."""

from typing import Any

from torch.nn.utils import clip_grad

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.training.parameters import Parameters
from distdebug.probes.wrappers import wrappers_in
from distdebug.recording import events as ev

_CHECKED_CALLS = 8
_NO_LIMIT = 1e6
"""A `max_norm` so large is a way to read the norm without clipping."""


class Clipping(Probe):
    name = "clipping"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._calls = 0

    def install(self) -> None:
        # clip_grad_norm_ looks this up in each call, however it was itself imported.
        self.observe(clip_grad, "_clip_grads_with_norm_", self._clip)

    def on_run_start(self, run: int) -> None:
        self._calls = 0

    def _clip(self, parameters: Any, max_norm: Any, *_args: Any, **_kwargs: Any) -> Observation:
        self._calls += 1
        is_limit = not isinstance(max_norm, (int, float)) or max_norm < _NO_LIMIT
        if self._calls <= _CHECKED_CALLS and is_limit and isinstance(parameters, list):
            self._check(set(map(id, parameters)))
        yield None

    def _check(self, clipped: set[int]) -> None:
        for name, model in self.context.get(Parameters).models():
            for unit, wrapper in wrappers_in(model):
                if getattr(vars(unit).get("training_state"), "name", "") == "SUMMON_FULL_PARAMS":
                    continue
                for parameters, sharded, _, is_flat in wrapper.managed(unit):
                    shards = sharded.size() if is_flat and sharded is not None else 1
                    if shards > 1 and not clipped.isdisjoint(map(id, parameters)):
                        self.recorder.write(ev.ClippedShard(self.recorder.here(), name, shards))
                        self._calls = _CHECKED_CALLS
                        return
