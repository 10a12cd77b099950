"""Lightning reduces a logged metric when the epoch ends. That op is recorded at the `self.log` that asked for it."""

import sys
from typing import Any

from distdebug.probes.base import Observation, Probe
from distdebug.probes.c10d.callers import Callers, Request
from distdebug.probes.weak import WeakIdMap
from distdebug.recording.events import Issuer, Role
from distdebug.recording.issuers import Caller
from distdebug.text.words import printable, shorten


class Lightning(Probe):
    name = "Lightning"
    module = "lightning.pytorch.trainer.connectors.logger_connector.result"

    def install(self) -> None:
        self._requests = WeakIdMap[Request]()
        # A metric is made by the first `self.log` of its name, so later calls cost nothing.
        self.observe(sys.modules[self.module]._ResultMetric, "__init__", self._made)
        pattern = rf"(^|/){self.module.replace('.', '/')}\.py:(compute|update)$"
        self.context.get(Callers).request_frames[pattern] = lambda names: self._requests.get(names.get("self"))

    def _made(self, metric: Any, metadata: Any, *_args: Any, **_kwargs: Any) -> Observation:
        via = printable(f"Lightning's sync of the metric {shorten(str(metadata.name), 60)!r}")
        site = self.recorder.site(self.recorder.frames(sys._getframe(1)))
        self._requests[metric] = Request(site, Caller("", Issuer.LIBRARY, Role.METRIC, via))
        yield None


class PyTorchLightning(Lightning):
    module = "pytorch_lightning.trainer.connectors.logger_connector.result"
