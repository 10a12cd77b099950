"""What a rank records of its process and its code. Ids count within a process, and start again after `Started`."""

from typing import Literal

from distdebug.recording.events.launcher import GpuReading
from distdebug.recording.events.values import Error, Event, Retention, Stack


class Started(Event):
    retention = Retention.NEEDED
    pid: int
    torch: str
    node: str = ""
    """A hash of the host's name. Empty for ranks that distdebug launched, which are all on one node."""
    root: str = ""
    """The folder that file names are relative to."""
    local_rank: int | None = None


class RunBegan(Event):
    """The rank took up a run. It separates the counts of two runs, since one that is interrupted records no end."""


class Alive(Event):
    """A sign of life from a rank under `record`, with its CPU use in percent of a core, and resident bytes."""

    retention = Retention.SAMPLED
    cpu: float
    memory: int
    gpus: "tuple[GpuReading, ...]" = ()
    """What NVML says of the rank's GPUs. The first rank of a node reports all of them."""


class Stopped(Event):
    """A signal from outside ended the rank, through no fault of its own."""

    signal: str
    stack: Stack = ()
    handled: bool = False
    """Whether the program handled the signal, and then ended by itself."""


class RendezvousBegan(Event):
    """A rank of a watched command called init_process_group, with these arguments or variables."""

    site: int
    method: str
    """The scheme of `init_method`, such as "env", "tcp" or "file"; or "store" if the program made the store."""
    address: str
    """The host, or the file's path."""
    port: int
    rank: int
    world_size: int

    @property
    def is_local(self) -> bool:
        """Whether only this machine's processes can take part."""
        return self.address in ("localhost", "::1") or self.address.startswith(("127.", "/tmp/"))


class RendezvousEnded(Event):
    """init_process_group returned or raised."""


class ChildIsRank(Event):
    """A process that a launched rank had started called init_process_group. That process writes this, and stops."""

    stack: Stack


class Source(Event):
    retention = Retention.NEEDED
    file: str
    text: str


class Site(Event):
    retention = Retention.NEEDED
    id: int
    stack: Stack


class Raised(Event):
    """An exception left a model, a backward, a DataLoader or a thread. The program may have caught it."""

    where: Literal["forward", "backward", "DataLoader", "thread"]
    error: Error


class Exiting(Event):
    """`os._exit` was called."""

    stack: Stack
    code: int = 0
    raised: bool = False
    """Instead, a watched program ended by `raise SystemExit`, whose code only its parent is told."""


class Finished(Event):
    retention = Retention.NEEDED
    run: int
    result: str = ""
    """The repr of what was returned."""
    exit_stack: Stack = ()
    """Where `sys.exit(0)` was called, if it was."""


class Failed(Event):
    retention = Retention.NEEDED
    run: int
    error: Error


class Notice(Event):
    text: str
    replaces: str = ""
    """The text of an earlier notice from the same writer, which no longer holds."""
