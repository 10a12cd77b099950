"""Notices saves with safetensors, so that the steps after them get fingerprints."""

import sys
from typing import Any

from distdebug.probes.base import Observation, Probe
from distdebug.probes.training.resumes import Resumes


class Safetensors(Probe):
    name = "safetensors"
    module = "safetensors.torch"
    is_silent_check = True

    def install(self) -> None:
        self.observe(sys.modules[self.module], "save_file", self._saved)

    def _saved(self, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is None:
            self.context.get(Resumes).saved()
