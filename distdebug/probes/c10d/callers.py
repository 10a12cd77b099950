"""What the frames of an op say about it: who issued it, for which FSDP unit or module, and for which key of a loop."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from distdebug.probes.base import Context
from distdebug.probes.frames import outwards, source_of, variables
from distdebug.probes.recorder import CallSite
from distdebug.recording.events import Issuer
from distdebug.recording.issuers import Caller, identify
from distdebug.recording.sources import OWN_CODE
from distdebug.text.syntax import loop_key
from distdebug.text.words import printable, shorten

_DISPATCH = ("torch/_ops.py", "torch/_compile.py", "_dynamo/eval_frame.py")  # on the way through a dispatch mode

_MODULE_CALL = ("nn/modules/module.py", "_call_impl")
_DTENSOR_BACKWARDS = [("tensor/_api.py", "backward"), ("tensor/_redistribute.py", "backward")]

MADE_BY = "_distdebug_module"
"""The attribute in which one of DTensor's autograd nodes keeps the module that made it."""

FindUnit = Callable[[dict[str, Any]], Any]
"""Gets an FSDP unit's module from a frame's variables."""


class Request(NamedTuple):
    """The user's call that asked a framework for an op, which the framework issues later from frames of its own."""

    site: CallSite
    caller: Caller


FindRequest = Callable[[dict[str, Any]], Request | None]


@dataclass(frozen=True)
class Issuance:
    """What is the same for every op from one site. Depths index the site's frames, innermost first."""

    caller: Caller
    unit_at: tuple[int, FindUnit] | None = None
    key_at: tuple[int, str] | None = None
    module_at: int | None = None
    request_at: tuple[int, FindRequest] | None = None

    def request(self, frames: list[FrameType]) -> Request | None:
        return self.request_at and self.request_at[1](variables(frames[self.request_at[0]]))

    def loop_key(self, frames: list[FrameType]) -> str:
        if self.key_at is None:
            return ""
        depth, name = self.key_at
        value = variables(frames[depth]).get(name)
        return printable(f"{name}={shorten(value, 60)!r}") if type(value) is str else ""


class Callers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_site: dict[CallSite, Issuance] = {}
        self.unit_frames: dict[str, FindUnit] = {}
        """The frames that know an op's FSDP unit, by a pattern for their "file:function". FSDP's probes add these."""
        self.request_frames: dict[str, FindRequest] = {}
        """In the same way, the frames that know which earlier call an op was asked for by."""

    def of(self, site: CallSite, frames: list[FrameType]) -> Issuance:
        return self._by_site.get(site) or self._by_site.setdefault(site, self._read(frames))

    def unit(self, issuance: Issuance, frames: list[FrameType]) -> str:
        """Return the path of the FSDP unit that an op serves, if any."""
        if issuance.unit_at is None:
            return ""
        depth, find_unit = issuance.unit_at
        try:
            return self._context.models.place_of(find_unit(variables(frames[depth])))[1]
        except (KeyError, AttributeError):  # another version's internals
            return ""

    def module(self, frame: FrameType) -> str:
        """Return the module that a frame calls or runs the backward of, as `model.layers.0`."""
        names = variables(frame)
        if (module := names.get("self")) is None:
            return getattr(names.get("ctx"), MADE_BY, "")
        return self._context.models.full_name(module)

    def running_module(self, frame: FrameType) -> str:
        return next((self.module(each) for each in outwards(frame) if _is_in(each, _MODULE_CALL)), "")

    def _read(self, frames: list[FrameType]) -> Issuance:
        users = [depth for depth, frame in enumerate(frames) if self._context.recorder.files.is_users_frame(frame)]
        codes = enumerate(frame.f_code for frame in frames[: users[0] if users else None])
        places = {
            depth: f"{code.co_filename}:{code.co_name}"
            for depth, code in codes
            if not code.co_filename.startswith(OWN_CODE) and not code.co_filename.endswith(_DISPATCH)
        }
        caller = identify(list(places.values()), [each for probe in self._context.probes for each in probe.callers])
        for pattern, find_unit in self.unit_frames.items() if caller.issuer is not Issuer.DDP else ():
            for depth in (depth for depth, place in places.items() if re.search(pattern, place)):
                return Issuance(caller, unit_at=(depth, find_unit))
        callers = (depth for depth, it in enumerate(frames) if _is_in(it, _MODULE_CALL, *_DTENSOR_BACKWARDS))
        module_at = next(callers, None) if caller.issuer in (Issuer.USER, Issuer.DTENSOR) else None
        for pattern, find_request in self.request_frames.items():
            for depth in (depth for depth, place in places.items() if re.search(pattern, place)):
                return Issuance(caller, request_at=(depth, find_request))
        for depth in users[:2] if caller.issuer is Issuer.USER else ():
            if name := loop_key(source_of(frames[depth].f_code.co_filename), frames[depth].f_lineno):
                return Issuance(caller, key_at=(depth, name), module_at=module_at)
        return Issuance(caller, module_at=module_at)


def _is_in(frame: FrameType, *functions: tuple[str, str]) -> bool:
    return any(frame.f_code.co_name == name and frame.f_code.co_filename.endswith(file) for file, name in functions)
