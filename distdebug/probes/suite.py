"""All of a rank's probes, wired together."""

from typing import Any

from distdebug.probes.board import Board
from distdebug.probes.collectives import Collectives
from distdebug.probes.deaths import Deaths
from distdebug.probes.devices import Devices
from distdebug.probes.flights import Flights
from distdebug.probes.fsdp import Fsdp
from distdebug.probes.groups import Groups
from distdebug.probes.models import Models
from distdebug.probes.modules import Modules
from distdebug.probes.parameters import Parameters
from distdebug.probes.patches import Patches
from distdebug.probes.pauses import Pauses
from distdebug.probes.progress import Progress
from distdebug.probes.recorder import Recorder
from distdebug.probes.silent import Silent
from distdebug.probes.waits import Waits
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder


class Probes:
    in_this_process = False
    """Whether some are installed."""

    def __init__(
        self, recorder: Recorder, folder: Folder, board: Board | None, nproc: int, epoch: int, silent_checks: str
    ) -> None:
        """With no board they only observe: no rank is held or paused, and nothing of the job is changed."""
        observing, board = board is None, board or Board(None, 0, 1)
        self.recorder = recorder
        self.flights = Flights(recorder, board)
        self.models = Models(recorder.files)
        self.pauses = Pauses(recorder)
        self.groups = Groups(recorder, self.flights, nproc, epoch, observing=observing)
        self.collectives = Collectives(recorder, self.flights, self.groups, self.models, self.pauses)
        self.waits = Waits(recorder, self.flights)
        self.devices = Devices(recorder, self.models, self.pauses)
        self.fsdp = Fsdp(recorder, self.models, self.pauses, board, observing=observing)
        self.progress = Progress(recorder, self.flights, self.collectives, self.models)
        self.progress.on_forward += [self.fsdp.before_forward, self.devices.before_forward]
        self.progress.on_recompute.append(self.fsdp.recomputing)
        self.progress.on_optimizer += [self.devices.after_optimizer, self.pauses.after_optimizer]
        self.modules = Modules(recorder)
        self.deaths = Deaths(recorder, folder)
        parameters, every_step = Parameters(recorder, self.models, self.groups), silent_checks == "every-step"
        self.silent = Silent(recorder, self.progress, self.collectives, parameters, self.devices.optimizers, every_step)
        self._all: list[Any] = [self.deaths, self.groups, self.collectives, self.waits, self.devices]
        self._all += [] if observing else [self.pauses]
        self._all += [self.fsdp, self.progress, *([] if silent_checks == "off" else [self.silent])]

    def install(self) -> Patches:
        """Closing the result uninstalls them."""
        installed = Patches()
        installed.replace(Probes, "in_this_process", True)
        for probe in self._all:
            try:
                with Patches() as patches:
                    probe.install(patches)
                    installed.enter_context(patches.pop_all())
            except (AttributeError, RuntimeError) as error:
                name = type(probe).__name__.lower()
                self.recorder.write(ev.Notice(f"The {name} probe does not fit this torch and is off: {error}"))
        return installed
