"""What a repro needs: the job's environment, its code and the user's notes."""

from typing import Literal

from msgspec import Struct, field

from distdebug.recording.events.values import Event, Retention


class Imported(Event):
    modules: dict[str, str]
    """The user's own modules, each with the file of its `Source`."""
    versions: dict[str, str]
    """The versions of the installed packages that were imported."""


class Secret(Struct, frozen=True):
    """Enough to find an environment variable's value in a text, without holding it. It is never exported."""

    name: str
    lead: str
    length: int
    head: str
    whole: str
    """Salted hashes of the value's first characters, and of the whole value."""


class Configured(Event):
    retention = Retention.NEEDED
    options: dict[str, str | int | float]
    env: dict[str, str]
    """Only variables on the allowlist."""
    given: tuple[str, ...]
    """The names in `env=`, allowed or not."""
    machine: dict[str, str]
    salt: str = ""
    secrets: tuple[Secret, ...] = ()
    assigned: dict[str, str] = field(default_factory=dict)
    """The variables that the user's cells set, with a stand-in for each secret."""


class Excerpt(Struct, frozen=True, omit_defaults=True):
    """Statements from one of the user's cells or files, each on the line that it had there."""

    file: str
    line: int
    """The number of the first line."""
    code: str


class Recipe(Struct, frozen=True, omit_defaults=True):
    """How to run something again."""

    kind: Literal["script", "module", "function", "spawn", "cell", "push", "command"]
    name: str = ""
    """The script's file as `Source` calls it, the module, the cell's label, or the expression for the function."""
    args: tuple[str, ...] = ()
    """A script's arguments or a command's words; or the expressions for a function's, or for pushed values."""
    kwargs: dict[str, str] = {}
    code: str = ""
    """A cell, or the code to run between the excerpts and the expressions."""
    caveats: tuple[str, ...] = ()
    excerpts: tuple[Excerpt, ...] = ()
    """The user's statements that the expressions depend on, in the order in which they ran."""
    modules: dict[str, str] = {}
    """The text of the user's modules that the excerpts import, by relative path."""


class RecipeAdded(Event):
    """Code that ran without a `RunStarted`: a push, or the script that another launcher started."""

    recipe: Recipe


class Noted(Event):
    """The user's annotation."""

    text: str
    rank: int | None = None
    finding: str = ""
    """The summary of the finding that the note is about."""
    moment: float | None = None
    """Seconds on the timeline."""
