"""Finds a `load_state_dict(strict=False)` that skipped a checkpoint's weights without a word."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.wrappers import hidden_attributes
from distdebug.recording import events as ev

_MOST_PENDING = 16


class Loads(Probe):
    name = "load_state_dict"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.on_run_start(0)

    def install(self) -> None:
        self.observe(nn.Module, "load_state_dict", self._load)

    def on_run_start(self, run: int) -> None:
        self._pending: list[tuple[weakref.ref[Any], ev.SkippedLoad]] = []
        """They are written at the next forward, since the program may notice and load again."""
        self._matching_sites: set[int] = set()

    def _load(self, module: Any, state_dict: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
        result, error = yield None
        if error is not None:
            return
        missing, unexpected = result.missing_keys, result.unexpected_keys
        site, matched = self.recorder.here(), max(len(state_dict) - len(unexpected), 0)
        pairs = _wrapped_pairs(unexpected, missing)
        if matched and not pairs:
            # The files of a sharded checkpoint are loaded in a loop, and not each of them has to fit.
            self._matching_sites.add(site)
            self._pending = [
                (other, event)
                for other, event in self._pending
                if not (_overlap(module, other()) or (event.site == site and not event.alike))
            ]
            return
        pairs = pairs or _prefixed_pairs(unexpected, missing)
        if not missing or len(self._pending) >= _MOST_PENDING or (site in self._matching_sites and not pairs):
            return
        frames = self.recorder.frames(sys._getframe(1))
        if not (state_dict or _is_called_by_user(self.context, frames)):  # libraries give some ranks an empty one
            return
        given, wanted = pairs[0] if pairs else (unexpected[0] if unexpected else "", missing[0])
        name = self.context.models.name_of(module, frames)
        event = ev.SkippedLoad(site, name, len(state_dict), matched, len(pairs), str(given), wanted)
        self._pending.append((weakref.ref(module), event))

    def on_forward(self, forward: Forward) -> None:
        if self._pending:
            self.on_run_end()

    def on_run_end(self) -> None:
        for _, event in self._pending:
            self.recorder.write(event)
        self._pending = []


def _is_called_by_user(context: Context, frames: list[Any]) -> bool:
    callers = (frame for frame in frames if not frame.f_globals.get("__name__", "").startswith("distdebug."))
    return context.recorder.files.is_users_frame(next(callers))


def _overlap(module: Any, other: Any) -> bool:
    return other is not None and (module in other.modules() or other in module.modules())


def _wrapped_pairs(unexpected: Sequence[str], missing: Sequence[str]) -> list[tuple[str, str]]:
    """Pair the keys that differ only in what wrappers such as DDP and torch.compile put into them."""
    inserted = hidden_attributes() | {"module"}

    def bare(key: str) -> tuple[str, ...]:
        return tuple(part for part in key.split(".") if part not in inserted)

    wanted = {bare(key): key for key in missing} if unexpected else {}
    return [(key, wanted[bare(key)]) for key in unexpected if bare(key) in wanted]


def _prefixed_pairs(unexpected: Sequence[str], missing: Sequence[str]) -> list[tuple[str, str]]:
    """Pair the keys of which one is the other with a prefix."""

    def endings(keys: Sequence[str], among: set[str]) -> list[tuple[str, str]]:
        tails = ((key, key.split(".", depth)[-1]) for key in keys for depth in range(1, key.count(".") + 1))
        return list({key: tail for key, tail in tails if tail in among}.items())

    return endings(unexpected, set(missing)) or [(tail, key) for key, tail in endings(missing, set(unexpected))]
