"""The messages between the launcher and a rank. A request is (id, command), and its reply (id, value).

A rank sends `News` unasked, with None for the id.
"""

import os
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal

from distdebug.options import Options
from distdebug.rank.sharing import Handles
from distdebug.recording.events import Event, Failed, Finished, Order, Recipe, Stack
from distdebug.recording.folder import Folder
from distdebug.recording.sources import SourceFiles
from distdebug.recording.traces import Plan
from distdebug.text.words import printable

THREAD_PREFIX = "distdebug "
"""Begins the names of our threads in a rank, which are left out of its stacks."""
Bundle = dict[str, Any]
"""One displayable thing, by MIME type."""


@dataclass(frozen=True)
class Setup:
    rank: int
    options: Options
    folder: Folder
    env: dict[str, str]
    port: int
    epoch: int
    output: tuple[Connection, Connection]
    """The reading and the writing end of the pipe for the rank's output."""


@dataclass(frozen=True)
class Admission:
    """The answer to a watched process's claim to be a rank."""

    setup: Setup
    control: Connection
    run: int
    root: str
    """The folder that file names are relative to."""
    launcher: int
    """The id of the job's own process."""
    pipes: list[tuple[int, int] | None]
    """The identities of the pipes that lead to the job's other logs."""
    signatures: str
    store: str
    """These two are files that the ranks share."""


@dataclass(frozen=True)
class ChildExited:
    """From the parent of a watched rank."""

    pid: int
    code: int


@dataclass(frozen=True)
class Shipment:
    """Objects from the notebook, with the source of the cells that define them."""

    data: bytes
    cells: dict[str, tuple[str, str]]
    """File name -> (label, text)."""
    handles: Handles
    tokens: tuple[int, ...] = ()
    """Of the notebook's functions and classes that it holds."""


@dataclass(frozen=True)
class Parcel:
    """A value on its way back."""

    text: str
    data: bytes | None = None
    checksum: int = 0
    """Of a tensor's elements, most of which its repr leaves out."""
    failed: bool = False
    """There is no value, and `text` says why."""
    borrowed: tuple[tuple[str, str], ...] = ()
    """Each variable that an expression read from a caller's frame, with that caller's name."""
    remembered: tuple[tuple[str, str], ...] = ()
    """Likewise, those from a function that has returned."""


@dataclass(frozen=True)
class Script:
    path: str
    args: tuple[str, ...]
    is_module: bool = False
    plan: Plan | None = None
    """Set under `verify`."""

    def recipe(self) -> Recipe:
        name = self.path if self.is_module else SourceFiles(os.getcwd()).label(os.path.abspath(self.path))
        return Recipe("module" if self.is_module else "script", name, tuple(map(printable, self.args)))


@dataclass(frozen=True)
class Function:
    call: Shipment
    """Of (function, args, kwargs)."""
    recipe: Recipe
    spawned: bool = False
    """Call it as `torch.multiprocessing.spawn` does: with the rank first, and with no process group."""
    file: str = ""
    """The file name that the function was compiled under."""
    plan: Plan | None = None


@dataclass(frozen=True)
class Cell:
    label: str
    source: str
    ipython: bool = False
    """Whether it is a `%%ranks` cell, which IPython's shell runs. Its value is displayed, and not sent back."""


Target = Script | Function | Cell


def is_spawned(target: Target | None) -> bool:
    return isinstance(target, Function) and target.spawned


@dataclass(frozen=True)
class Run:
    run: int
    target: Target
    last: bool
    """End as a program ends: wait for its threads and call its exit handlers."""
    pause_on: frozenset[str]
    autoreload: bool = False
    """Whether the notebook is under `%autoreload 2`."""
    redefined: dict[int, str] = field(default_factory=dict)
    """The names of the definitions that were sent earlier and that the notebook has changed since, by token."""


@dataclass(frozen=True)
class Outcome:
    """The reply to `Run`."""

    has_group: bool
    ending: Finished | Failed | None = None
    """Also in the recording, unless the disk is full."""
    result: Parcel | None = None


@dataclass(frozen=True)
class Shown:
    """A cell has displayed something."""

    offset: int
    """How long the rank's log was, which places the display among the printed lines."""
    bundle: Bundle
    metadata: dict[str, Any]
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Cleared:
    """A cell has called `clear_output`."""

    offset: int
    wait: bool


@dataclass(frozen=True)
class Claimed:
    """The rank counts these paths as the user's code, although they may look like a library's."""

    paths: tuple[str, ...]


News = Shown | Cleared | Claimed | Event
"""An event is sent only if the rank cannot write it."""


@dataclass(frozen=True)
class Push:
    names: Shipment


@dataclass(frozen=True)
class Evaluate:
    expression: str
    seconds: float
    depth: int
    """How many of the user's frames to go up."""
    digest_budget: int = 0
    """Unless 0, the reply is not the value but a `Digest` of each tensor in it, with so many elements in all."""
    finished: tuple[int, ...] = ()
    """The ranks whose code has returned before the user could look at it."""


@dataclass(frozen=True)
class Digest:
    kind: str
    """A tensor's dtype and shape, or another value's repr."""
    checksum: int = 0
    sample: bytes = b""
    """Evenly spaced elements, as float64."""
    whole: bool = True
    part: tuple[int, ...] = ()
    """Equal on the ranks that hold the same shard. Empty for a tensor that is whole."""
    skipped: Literal["", "sharded", "partial", "unreadable"] = ""


@dataclass(frozen=True)
class Look:
    """Asks for each thread's stack."""


@dataclass(frozen=True)
class Survey:
    """Asks the rank to record where its tensors are."""


@dataclass(frozen=True)
class Go:
    order: Order


@dataclass(frozen=True)
class BreakAt:
    """Replaces the lines that the current run stops at."""

    places: frozenset[str]


@dataclass(frozen=True)
class ListShards:
    pattern: str


@dataclass(frozen=True)
class LocalShard:
    model: str
    name: str
    full_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    dtype: str
    has_gradient: bool
    first_values: list[float]
    local: Parcel | None


@dataclass(frozen=True)
class ThreadStack:
    name: str
    stack: Stack


@dataclass(frozen=True)
class SendNothing:
    group: str
    destination: int
    tag: int


@dataclass(frozen=True)
class Unwind:
    seconds: float


@dataclass(frozen=True)
class Signal:
    """The first step of `Unwind` alone: raise KeyboardInterrupt as soon as Python runs again."""


@dataclass(frozen=True)
class Holdings:
    """The reply to `Unwind` from a rank that came free."""

    groups: dict[str, tuple[int, ...]]
    created: int
    generation: int


@dataclass(frozen=True)
class CleaningUp:
    """The reply to `Unwind` from a rank whose code has stopped, while its objects are still being freed."""


@dataclass(frozen=True)
class Rebuild:
    epoch: int
    keep: frozenset[str]
    created: int
    generation: int


@dataclass(frozen=True)
class Exit:
    pass


@dataclass(frozen=True)
class Refusal:
    """The reply to a command that raised."""

    reason: str


Command = (
    Run | Push | Evaluate | Look | Survey | Go | BreakAt | ListShards | SendNothing | Signal | Unwind | Rebuild | Exit
)
